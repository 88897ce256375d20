"""Predicts how long eager PyTorch takes for a module on a GPU, without that GPU."""

RUNTIMES = ("costmodel", "pytorch")  # whose kernels run: ours, or those of eager PyTorch
