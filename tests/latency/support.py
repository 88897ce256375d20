import torch

from costmodel.latency.tracing import trace_eager


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


def trace_function(function, *args, autocast=None, **keywords):
    return trace_eager(Function(function), args, keywords, autocast=autocast)
