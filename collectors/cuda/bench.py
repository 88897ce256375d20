"""Checks and times CUDA programs."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import cupy as cp
import numpy as np

from collectors.bench import REPLAYS, LaunchError, Replay
from collectors.builder import Binary, Executable
from collectors.check_data import POISON_BYTE, Buffer, CheckData
from collectors.cuda.launcher import CUDA_ERRORS, CudaLauncher
from collectors.cuda.memory import ScratchPool, fill, pointer_to, upload
from collectors.cuda.nvml import ClockReader
from collectors.cuda.timer import BLOCKS_PER_SM, CudaTimer, Enqueue
from collectors.device import Target
from collectors.measurement import CacheMode, Clocks
from collectors.program import Scratch

PROBE_THREADS = 128
PROBE_FACTOR = np.float32(0.5)
COMPARISON_THREADS = 256
COMPARISON = {"f": "f", "V": "bf", "i": "i", "u": "i"}  # the harness's kernel, by NumPy's kind of dtype
NOT_PROBED = Replay(0, stalled=True)


@dataclass(kw_only=True)
class BoundProgram:
    """A program whose launches are bound to the loaded data."""

    program: Executable
    scratch: dict[Scratch, Any]
    checked_launches: list[Enqueue]
    timed_launches: list[Enqueue]
    resident_blocks: int
    graph: Enqueue | None = None  # of the timed launches


NO_PROGRAM = BoundProgram(program=Executable(()), scratch={}, checked_launches=[], timed_launches=[], resident_blocks=0)


class CudaBench:
    """It makes the target's GPU and its own stream current in the thread that creates it."""

    faults: tuple[type[Exception], ...] = CUDA_ERRORS

    def __init__(self, target: Target, harness: Binary) -> None:
        cp.cuda.Device(target.ordinal).use()
        self._target = target
        self._timer = CudaTimer(target, harness)
        self._stream = self._timer.stream
        self._stream.use()
        self._clocks = ClockReader(target.hardware)
        probe = self._timer.harness_launch(
            "probe", target.device.units, PROBE_THREADS, PROBE_FACTOR.tobytes(), pointer_to(self._timer.word)
        )
        self._probe = self._timer.capture([probe])
        self._last_probe = NOT_PROBED
        self._upcoming: BoundProgram | None = None

    def load(self, data: CheckData, cache: CacheMode) -> None:
        self._free_memory(to_driver=not data.buffers)
        self._buffers = data.buffers
        self._cold = cache is CacheMode.COLD
        for buffer in data.buffers:
            if buffer.initial is not None:
                self._initial[buffer] = upload(buffer.initial, self._stream)
            if buffer.expected is not None:
                self._expected[buffer] = upload(buffer.expected, self._stream)
        self._copies = data.copies(cache, lambda buffer: self._reset(cp.empty(buffer.size_bytes, np.uint8), buffer))
        self._addresses = [[memory.data.ptr for memory in copy] for copy in self._copies]
        self._comparisons = [
            (buffer, memory, self._comparison(buffer, memory))
            for buffer, memory in zip(data.buffers, self._copies[0], strict=True)
            if buffer.expected is not None
        ]
        self._stream.synchronize()

    def prepare(self, program: Executable) -> None:
        with suppress(LaunchError, *CUDA_ERRORS):  # `select` or `launch_once` meets it again, and reports it
            self._upcoming = self._bind(program)
            self._upcoming.graph = self._timer.capture(self._upcoming.timed_launches)

    def select(self, program: Executable) -> int:
        upcoming = self._upcoming
        self._selected = upcoming if upcoming and upcoming.program is program else self._bind(program)
        self._upcoming = None
        self._is_warm = False
        for need, memory in self._selected.scratch.items():
            # So that what an earlier program left there cannot make a wrong one look right.
            if need.size_bytes and not need.zeroed:
                memory.data.memset_async(POISON_BYTE["f"], need.size_bytes, self._stream)
        return self._selected.resident_blocks

    def launch_once(self) -> None:
        try:
            for launch in self._selected.checked_launches:
                launch()
        except CUDA_ERRORS as error:
            raise LaunchError(str(error)) from None

    def take_error(self) -> float:
        errors = []
        for buffer, memory, compare in self._comparisons:
            worst = fill(self._timer.word, 0, self._stream)
            compare()
            self._reset(memory, buffer)
            errors.append(float(worst.get().view(np.float32)[0]) / buffer.scale)
        return max(errors)

    def replay(self, count: int, meanwhile: Callable[[], None]) -> list[Replay]:
        selected = self._selected
        if selected.graph is None:
            selected.graph = self._timer.capture(selected.timed_launches)
        if not self._cold and not self._is_warm:
            selected.graph()
            self._is_warm = True
        for _ in range(count):
            self._restore_updated_buffers()
            self._timer.queue(selected.graph, len(self._copies), "evict" if self._cold else "hold")
        self._timer.queue(self._probe, 1, "earlier work")  # which spares it a wait of its own
        meanwhile()
        *replays, self._last_probe = self._timer.collect()
        return replays

    def probe_us(self) -> float:
        probe = self._last_probe
        self._last_probe = NOT_PROBED
        for _ in range(REPLAYS):
            if probe.stalled:
                self._timer.queue(self._probe, 1, "hold")
                (probe,) = self._timer.collect()
        return probe.launch_us

    def clocks(self, *, fresh: bool = False) -> Clocks | None:
        return self._clocks.read(fresh=fresh)

    def _free_memory(self, *, to_driver: bool) -> None:
        """CuPy's pool keeps what is freed, which makes the next load quick but leaves nothing for other processes."""
        self._initial: dict[Buffer, Any] = {}
        self._expected: dict[Buffer, Any] = {}
        self._copies = []
        self._comparisons = []
        self._upcoming = None
        self._selected = NO_PROGRAM
        self._scratch = ScratchPool(self._stream)
        if to_driver:
            cp.get_default_memory_pool().free_all_blocks()

    def _bind(self, program: Executable) -> BoundProgram:
        launchers = [CudaLauncher(binary, launch, self._target) for binary, launch in program.steps]
        timed = [launcher for launcher, (_, launch) in zip(launchers, program.steps, strict=True) if not launch.once]
        scratch = self._scratch.reserve(program.scratch)

        def bind(launcher: CudaLauncher, addresses: list[int]) -> Enqueue:
            return launcher.bind(addresses, lambda need: scratch[need].data.ptr, self._stream.ptr)

        return BoundProgram(
            program=program,
            scratch=scratch,
            checked_launches=[bind(launcher, self._addresses[0]) for launcher in launchers],
            timed_launches=[bind(launcher, addresses) for addresses in self._addresses for launcher in timed],
            resident_blocks=launchers[-1].resident_blocks,
        )

    def _comparison(self, buffer: Buffer, memory: Any) -> Enqueue:
        return self._timer.harness_launch(
            f"compare_{COMPARISON[buffer.dtype.kind]}{buffer.dtype.itemsize}",
            BLOCKS_PER_SM * self._target.device.units,
            COMPARISON_THREADS,
            pointer_to(memory),
            pointer_to(self._expected[buffer]),
            np.uint64(buffer.size).tobytes(),
            pointer_to(self._timer.word),
        )

    def _restore_updated_buffers(self) -> None:
        for index, buffer in enumerate(self._buffers):
            if buffer.updated:
                for copy in self._copies:
                    self._reset(copy[index], buffer)

    def _reset(self, memory: Any, buffer: Buffer) -> Any:
        """Gives a buffer its initial values, or poisons it if it has none."""
        if buffer not in self._initial:
            return fill(memory, POISON_BYTE[buffer.dtype.kind], self._stream)
        memory.data.copy_from_device_async(self._initial[buffer].data, memory.nbytes, self._stream)
        return memory
