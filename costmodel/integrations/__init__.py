"""Our search inside other tuners. Each module needs its own extra, and names its public surface in `__all__`."""
