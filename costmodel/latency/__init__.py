"""Predicts how long a module takes on a device, in eager PyTorch or with our kernels, without that device."""

RUNTIMES = ("costmodel", "pytorch")  # whose kernels run: ours, or those of eager PyTorch
