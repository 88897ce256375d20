"""The CUDA kernel families."""
