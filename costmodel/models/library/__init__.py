"""The model of vendor libraries' kernels, such as cuBLAS's and PyTorch's own, on any GPU of the catalogue."""
