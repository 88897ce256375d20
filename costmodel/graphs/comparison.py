"""Times our kernels against the PyTorch operations that they replace."""

import math
from collections.abc import Sequence
from functools import partial

import torch

from collectors.builder import Executable
from costmodel.backends.registry import backend_of
from costmodel.backends.timing import time_in_turns
from costmodel.graphs.built import TaskVersions
from costmodel.graphs.graph import KernelNode, LibraryNode
from costmodel.graphs.tracing import Trace
from costmodel.graphs.translation import call_key
from costmodel.search.database import TuningDatabase
from costmodel.search.in_process import InProcessRunner
from costmodel.tasks.operators import Operator

MAX_ROUNDS = 4


class LibraryComparison:
    def __init__(self, trace: Trace, runner: InProcessRunner) -> None:
        self._trace = trace
        self._runner = runner
        self._backend = backend_of(runner.device)
        self._database = TuningDatabase()
        self._ours_wins: dict[tuple[Operator, tuple[str, ...]], bool] = {}  # layers that repeat are timed once

    def faster_in_library(self, node: KernelNode, programs: TaskVersions) -> Sequence[LibraryNode]:
        """The operations of this node that should go back to PyTorch: none, if our program is fast enough.

        A GEMM that loses goes back without its epilogue, which may then still win as a kernel of its own.
        """
        gemms = [origin for origin in node.origins if origin.flops]
        rivals = node.origins if self._backend.compares_every_operator else gemms
        if not rivals:
            return ()
        task = programs.task
        schedule = programs.versions[0].schedule
        key = (task, tuple(map(call_key, rivals)))
        if key not in self._ours_wins:
            # The answer is kept, so that a warm cache gives the same kernels every time.
            stored_key = [task.name, task.dtype, self._runner.device.name, str(schedule), key[1], torch.__version__]
            wins = self._database.find_comparison(stored_key)
            if wins is None:
                (program,) = self._runner.build([(task, schedule)])
                assert isinstance(program, Executable)
                wins = self._is_fast_enough(task, program, rivals)
                self._database.add_comparison(stored_key, wins)
            self._ours_wins[key] = wins
        if self._ours_wins[key]:
            return ()
        return gemms or rivals

    def _is_fast_enough(self, task: Operator, program: Executable, rivals: Sequence[LibraryNode]) -> bool:
        """Compares the best times so far. One round settles most, and a loss is timed again before it counts."""
        calls = []
        for rival in rivals:
            arguments, keywords = self._trace.given[rival]
            calls.append(partial(rival.function, *arguments, **keywords))
        samplers = {
            "ours": self._runner.program_sampler(task, program),
            "library": self._runner.call_sampler(lambda: [call() for call in calls]),
        }
        ours_us = math.inf
        library_us = math.inf
        for _ in range(MAX_ROUNDS):
            runs_us = time_in_turns(samplers, rounds=1)
            ours_us = min(ours_us, *runs_us["ours"])
            library_us = min(library_us, *runs_us["library"])
            if ours_us < max(self._backend.min_compared_us, self._backend.library_time_ratio * library_us):
                return True
        return False
