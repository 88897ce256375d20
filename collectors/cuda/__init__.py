"""Running and timing CUDA programs. CuPy and the CUDA bindings are imported only from here."""
