"""What costmodel needs from each kind of device. `registry.py` lists the back ends that provide it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from collectors.builder import Executable
from collectors.device import Target
from collectors.program import Launcher, Source
from costmodel.backends.rules import Rule
from costmodel.backends.timing import Timer
from costmodel.kernels.family import Family
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Column, Plan
from costmodel.tasks.operators import GemmOperator

Caller = Callable[[Sequence[Any]], list[Any]]  # from the arrays that a user passes to the arrays that are written


@dataclass(frozen=True, kw_only=True)
class ReplaySizing:
    """Decides how many launches one timed replay has: enough to dwarf the timer's own cost, and no more."""

    target_flops: float
    min_launches: int
    flops_per_weight: float  # the FLOPs that take as long as reading one weight
    custom_kernel_bytes: int  # a user's kernel has no known FLOPs, so its replay touches about this much memory


@dataclass(frozen=True, kw_only=True)
class TaskSizing:
    """The sizes of the tasks that costmodel picks by itself on this kind of device."""

    adapt_max_flops: float  # of a task that `adapt` measures, so that a minute covers many tasks
    probe_gemm_side: int  # of the square GEMM that measures the arithmetic rate
    probe_stream_values: int  # read by the kernel that measures the memory bandwidth
    demo_programs: Mapping[int, int]  # for each number of tokens, the programs that the demo collects


@dataclass(frozen=True, kw_only=True)
class HostCosts:
    """What `predict_latency` adds to a network's kernels, and assumes of the operators that stay with PyTorch."""

    library_bytes_per_cycle: float  # of one SM or thread
    library_flops_per_cycle: float
    # For each source of a row, the microseconds around it: with the interpreter in cache, and once it is evicted.
    call_us: Mapping[str, tuple[float, float]]


class Backend(Protocol):
    kind: str  # as in `Device.kind`, and as PyTorch names the device type
    language: str  # as in `Source.language`
    source_suffix: str
    dtypes: tuple[str, ...]  # the default one comes first
    families: tuple[Family, ...]
    gemm_tiers: tuple[tuple[str, ...], ...]  # the first tier of families that can run a GEMM gives its space
    row_family: str  # sweeps rows that have reductions
    nest_family: str  # runs any loop nest
    other_sweep_families: tuple[str, ...] = ()  # for loop nests of special forms
    space_rules: tuple[Rule, ...]  # for the constrained space of a GEMM
    shipped_models: str  # their folder in datasets/models
    # The models in that folder that answer by default. The first that has seen a task's families and dtype does.
    default_models: tuple[str, ...]
    # The analytic estimate ranks a space that has one of these, in place of those models.
    analytic_families: frozenset[str] = frozenset()
    # A network's GEMM stays with PyTorch unless ours takes at most this many times as long.
    library_time_ratio: float
    # Whether every operator of a network is timed against PyTorch's, and not the GEMMs alone.
    compares_every_operator: bool
    min_compared_us: float  # a kernel of ours that is quicker stays ours: a call into PyTorch would cost as much
    calls_per_timing: int  # when a kernel is timed in this process
    replay_sizing: ReplaySizing
    task_sizing: TaskSizing
    host_costs: HostCosts

    def gemm_facts(self, task: GemmOperator, plan: Plan) -> dict[str, Column]:
        """What `space_rules` read besides the plan itself, such as `fill`: the share of a tile that is not padding."""

    def target_name(self, target: Target) -> str:
        """The name under which `find_targets` gives this target again, such as `cpu:2` or `cuda:0`."""

    def array_device(self, target: Target) -> str:
        """Where PyTorch keeps this target's tensors, such as `cpu` or `cuda:0`."""

    def bind(self, executable: Executable, target: Target) -> list[Launcher]:
        """Loads a built program in this process, and returns a launcher for each of its steps."""

    def caller(self, executable: Executable, parameters: Sequence[Parameter], target: Target) -> Caller:
        """Runs a built program on a user's arrays, whose shapes and dtypes have been checked."""

    def standalone_files(self, sources: Mapping[str, Source], steps: Sequence[Mapping[str, Any]]) -> dict[str, bytes]:
        """What an exported kernel needs beside its sources, by file name. `steps` are those of its kernel.json."""

    def timer(self, target: Target) -> Timer:
        """Times calls made in this process. On a GPU they must queue their work on PyTorch's current stream."""

    def synchronize(self) -> None:
        """Waits until the work that this process has queued on the device is done."""
