"""Runs built programs on torch tensors, without the checks that a user's call gets."""

from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from collectors.builder import Executable
from collectors.device import Target
from collectors.program import Scratch
from costmodel.backends.registry import backend_of
from costmodel.graphs.streams import current_stream

MAX_BINDINGS = 16  # allocators hand out the same addresses again and again

Launch = Callable[..., None]  # of the buffers' addresses


class Workspace:
    """Scratch for programs that run one after another, never two at once."""

    def __init__(self, target: Target, device: torch.device, programs: Sequence[Executable]) -> None:
        self._target = target
        self._device = device
        sizes: dict[tuple[str, bool], int] = {}
        for program in programs:
            for need in program.scratch:
                key = need.name, need.zeroed
                sizes[key] = max(need.size_bytes, sizes.get(key, 0))
        self._memory = {key: torch.zeros(size, dtype=torch.uint8, device=device) for key, size in sizes.items()}

    def launcher(self, program: Executable) -> Launch:
        """It launches on the stream that is PyTorch's current one when it is called."""
        launchers = backend_of(self._target.device).bind(program, self._target)

        @lru_cache(MAX_BINDINGS)
        def bound(stream: int, addresses: tuple[int, ...]) -> list[Callable[[], object]]:
            return [launcher.bind(addresses, self._address, stream) for launcher in launchers]

        def launch(*addresses: int) -> None:
            for step in bound(current_stream(self._device), addresses):
                step()

        return launch

    def memory(self, need: Scratch) -> torch.Tensor:
        return self._memory[need.name, need.zeroed]

    def _address(self, need: Scratch) -> int:
        return self.memory(need).data_ptr()
