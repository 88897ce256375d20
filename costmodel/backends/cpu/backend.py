"""The CPU back end: generated C with OpenMP."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from collectors.builder import Executable
from collectors.cpu.launcher import CpuLauncher
from collectors.device import Target
from collectors.program import Launcher, Source
from costmodel.backends.cpu.caller import CpuCaller
from costmodel.backends.cpu.dot import Dot
from costmodel.backends.cpu.gemv import Gemv
from costmodel.backends.cpu.nest import CpuNest
from costmodel.backends.cpu.outer import Outer
from costmodel.backends.cpu.rows import CpuRows
from costmodel.backends.cpu.rules import RULES
from costmodel.backends.cpu.window import Window
from costmodel.backends.cpu.winograd import Winograd
from costmodel.backends.interface import Backend, Caller, HostCosts, ReplaySizing, TaskSizing
from costmodel.backends.timing import HostTimer, Timer
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Column, Plan
from costmodel.tasks.operators import GemmOperator

# From benchmarks/call_overhead.py, on Zen 3.
CALL_US: Mapping[str, tuple[float, float]] = {"overhead": (90, 500), "model": (1, 1), "roofline": (60, 140)}


class CpuBackend(Backend):
    kind = "cpu"
    language = "c"
    source_suffix = "c"
    dtypes = ("float32", "bfloat16")
    families = (Outer(), Dot(), Gemv(), Winograd(), CpuRows(), CpuNest(), Window())
    gemm_tiers = (("outer", "dot", "gemv", "winograd"),)
    row_family = "rows"
    nest_family = "nest"
    other_sweep_families = ("window",)
    space_rules = RULES
    shipped_models = "cpu"
    default_models = ("blend",)
    analytic_families = frozenset({"gemv"})  # a uniform sample has too few of its programs to learn from
    # PyTorch's bare GEMM must win by a margin, since choosing it also costs the fusion and the layout.
    library_time_ratio = 1.25
    compares_every_operator = False
    min_compared_us = 20
    calls_per_timing = 1
    replay_sizing = ReplaySizing(target_flops=2e8, min_launches=1, flops_per_weight=20, custom_kernel_bytes=8 << 20)
    task_sizing = TaskSizing(
        adapt_max_flops=6e8, probe_gemm_side=512, probe_stream_values=1 << 24, demo_programs={128: 80, 1024: 12}
    )
    host_costs = HostCosts(library_bytes_per_cycle=4, library_flops_per_cycle=20, call_us=CALL_US)

    def gemm_facts(self, task: GemmOperator, plan: Plan) -> dict[str, Column]:
        fills = {loop.name: loop.fill for loop in plan.loops}
        return {"fill": fills["row_tiles"] * fills["column_tiles"]}

    def target_name(self, target: Target) -> str:
        return f"cpu:{target.device.units}"

    def array_device(self, target: Target) -> str:
        return "cpu"

    def bind(self, executable: Executable, target: Target) -> list[Launcher]:
        return [CpuLauncher(binary, launch) for binary, launch in executable.steps]

    def caller(self, executable: Executable, parameters: Sequence[Parameter], target: Target) -> Caller:
        return CpuCaller(executable, parameters).run

    def standalone_files(self, sources: Mapping[str, Source], steps: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
        return {"launcher.py": Path(__file__).with_name("standalone.py").read_bytes()}

    def timer(self, target: Target) -> Timer:
        return HostTimer()

    def synchronize(self) -> None:
        """A call on a CPU is done when it returns."""
