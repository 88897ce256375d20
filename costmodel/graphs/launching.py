"""Runs built programs on torch tensors, without the checks that a user's call gets."""

import time
from collections.abc import Callable, Sequence
from functools import lru_cache

import torch

from collectors.builder import Executable
from collectors.cpu.launcher import CpuLauncher
from collectors.device import Target
from collectors.program import Scratch

KEPT_BINDINGS = 16  # allocators hand out the same addresses again and again
GPU_LAUNCHES = 20  # in one timing

Launch = Callable[..., None]  # of the buffers' addresses


class Workspace:
    """Scratch for programs that run one after another, on one stream."""

    def __init__(self, target: Target, place: torch.device, programs: Sequence[Executable]) -> None:
        self._target, self._place, sizes = target, place, dict[tuple[str, bool], int]()
        for need in (need for program in programs for _, launch in program.steps for need in launch.scratch):
            sizes[need.name, need.zeroed] = max(need.size_bytes, sizes.get((need.name, need.zeroed), 0))
        self._memory = {key: torch.zeros(size, dtype=torch.uint8, device=place) for key, size in sizes.items()}

    def launcher(self, program: Executable) -> Launch:
        bind = lru_cache(KEPT_BINDINGS)((self._on_cpu if self._target.device.kind == "cpu" else self._on_gpu)(program))

        def launch(*addresses: int) -> None:
            for function, *arguments in bind(*addresses):
                function(*arguments)

        return launch

    def _address(self, need: Scratch) -> int:
        return self._memory[need.name, need.zeroed].data_ptr()

    def _on_cpu(self, program: Executable) -> Callable[..., list]:
        steps = [CpuLauncher(binary, launch) for binary, launch in program.steps]
        return lambda *addresses: [(step.entry, step.pack(addresses, self._address)) for step in steps]

    def _on_gpu(self, program: Executable) -> Callable[..., list]:
        import cupy as cp

        from collectors.cuda.launcher import CudaLauncher

        with cp.cuda.Device(self._target.ordinal):
            steps = [CudaLauncher(binary, launch, self._target) for binary, launch in program.steps]
        stream = cp.cuda.ExternalStream(current_stream(self._place), self._target.ordinal)
        return lambda *addresses: [(step.bind(addresses, self._address, stream),) for step in steps]


def current_stream(place: torch.device) -> int:
    return torch.cuda.current_stream(place).cuda_stream if place.type == "cuda" else 0


def time_us(call: Callable[[], object], place: torch.device) -> float:
    """Only to choose between kernels while compiling. It is never stored as a record."""
    launches = GPU_LAUNCHES if place.type == "cuda" else 1
    wait = torch.cuda.synchronize if place.type == "cuda" else lambda _: None
    wait(place)
    start = time.perf_counter()
    for _ in range(launches):
        call()
    wait(place)
    return 1e6 * (time.perf_counter() - start) / launches
