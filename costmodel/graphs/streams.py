"""What a network's execution needs to know of PyTorch's CUDA streams. A CPU counts as one stream."""

import torch


def current_stream(device: torch.device) -> int:
    """The handle of the stream on which PyTorch now queues this device's work."""
    if device.type != "cuda":
        return 0
    # `torch.cuda.current_stream` builds a Python object, which costs microseconds at each call.
    return torch._C._cuda_getCurrentRawStream(device.index)


def is_capturing(device: torch.device) -> bool:
    """Whether that stream is being captured in a CUDA graph, so that work queued on it does not run now."""
    if device.type != "cuda":
        return False
    with torch.cuda.device(device.index):
        return torch.cuda.is_current_stream_capturing()
