"""Made-up tensors for timing a network's kernels while it compiles."""

import itertools
import math

import numpy as np
import torch

from collectors.builder import Executable
from collectors.device import Target
from costmodel.backends.timing import Call
from costmodel.graphs.host_memory import huge_pages
from costmodel.graphs.launching import Workspace
from costmodel.kernels.frozen_steps import split
from costmodel.programs import catalog
from costmodel.tasks.operators import Task

ALIGNMENT_BYTES = 1024
# Small and positive, so that no formula overflows or takes the root of a negative number. They vary, since a GPU draws
# less power on constant data, and may then clock higher than it would in use.
VALUE_RANGE = (0.005, 0.015)
DISTINCT_VALUES = 4099
MAX_RING_BYTES = 128 << 20


class ScratchInputs:
    """All programs read from one tensor, which grows to the largest need.

    With `weight_bytes`, each call finds its frozen operands at the next place in a ring of that size. So they are as
    far from the processor as they will be in a network that has so many bytes of weights.
    """

    def __init__(self, target: Target, device: torch.device, weight_bytes: int = 0) -> None:
        self._ring_bytes = min(weight_bytes, MAX_RING_BYTES)
        self._ring_offset = 0
        self._target = target
        self._device = device
        self._values = torch.empty(0)

    def bind(self, task: Task, program: Executable) -> Call:
        """Returns a call of the steps that run on every inference. Those that pack frozen inputs are left out."""
        _, (parameters, steps) = split(catalog.parameters(task), program)
        sizes = [_aligned(math.prod(parameter.shape) * parameter.dtype.itemsize) for parameter in parameters]
        own_count = len(catalog.parameters(task))  # the packed operands follow the task's own parameters
        is_weight = [parameter.frozen or index >= own_count for index, parameter in enumerate(parameters)]
        weight_bytes = sum(itertools.compress(sizes, is_weight))
        inputs = self._filled(sum(sizes) + self._ring_bytes, getattr(torch, str(task.dtype)))
        # The weights come last, so that the ring follows them.
        order = sorted(range(len(sizes)), key=is_weight.__getitem__)
        starts = itertools.accumulate((sizes[index] for index in order[:-1]), initial=inputs.data_ptr())
        addresses = [address for _, address in sorted(zip(order, starts, strict=True))]
        output_index = next(index for index, parameter in enumerate(parameters) if parameter.written)
        output = self._memory(sizes[output_index]).zero_()
        addresses[output_index] = output.data_ptr()
        launch = Workspace(self._target, self._device, [steps]).launcher(steps)

        def call() -> object:
            offset = self._next_offset(weight_bytes)
            launch(*(address + offset * moves for address, moves in zip(addresses, is_weight, strict=True)))
            return inputs, output  # named here so that they live as long as the call does

        return call

    def _next_offset(self, size_bytes: int) -> int:
        self._ring_offset = self._ring_offset + size_bytes if self._ring_offset + size_bytes <= self._ring_bytes else 0
        return self._ring_offset

    def _filled(self, size_bytes: int, dtype: torch.dtype) -> torch.Tensor:
        if self._values.nbytes < size_bytes or self._values.dtype != dtype:
            # NumPy draws them, so that the user's PyTorch generator is left alone.
            block = torch.from_numpy(np.random.default_rng(0).uniform(*VALUE_RANGE, DISTINCT_VALUES))
            repeats = math.ceil(size_bytes / dtype.itemsize / DISTINCT_VALUES)
            self._values = self._memory(repeats * DISTINCT_VALUES * dtype.itemsize).view(dtype)
            self._values.view(repeats, DISTINCT_VALUES).copy_(block.to(self._device, dtype))
        return self._values

    def _memory(self, size_bytes: int) -> torch.Tensor:
        """Of the kind that the network will run in."""
        if self._device.type == "cpu":
            return huge_pages(size_bytes)
        return torch.empty(size_bytes, dtype=torch.uint8, device=self._device)


def _aligned(size_bytes: int) -> int:
    return math.ceil(size_bytes / ALIGNMENT_BYTES) * ALIGNMENT_BYTES
