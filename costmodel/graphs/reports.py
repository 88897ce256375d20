"""How much of each compiled graph runs on our kernels."""

import logging
import warnings
from collections import deque
from dataclasses import asdict, dataclass, fields

import pandas as pd

from costmodel.graphs.compiling import CompiledGraph
from costmodel.graphs.graph import LibraryNode
from costmodel.programs.errors import TuningError
from costmodel.tasks.symbols import hint

MAX_REPORTS = 4096
MIN_SHARE = 0.5  # of a graph's work. With less on our kernels, the user is told

log = logging.getLogger("costmodel")


@dataclass
class CompileReport:
    """A row of `compile_summary`."""

    graph: int
    shapes: str
    calls: int = 0
    operations: int = 0
    ours: int = 0
    flops_share: float = 0.0
    kernels: int = 0
    compile_s: float = 0.0
    passes: tuple[str, ...] = ()
    pytorch: str = ""  # what stays there, and why
    replays: int = 0  # the calls that were one CUDA graph launch
    frozen_share: float = 0.0  # of the weights' bytes

    def describe(self, compiled: CompiledGraph) -> None:
        graph = compiled.graph
        kernels = graph.kernels
        routines = compiled.built.routines
        calls = [node for node in graph.call_nodes if isinstance(node, LibraryNode)]
        library = [node for node in calls if node.operations and node not in routines]
        self.kernels = len(kernels) + len(routines)
        self.passes = compiled.passes
        self.ours = sum(len(node.origins) for node in kernels) + sum(node.operations for node in routines)
        self.operations = self.ours + len(library)
        if flops := sum(node.flops for node in graph.call_nodes):
            self.flops_share = (sum(node.flops for node in kernels) + sum(node.flops for node in routines)) / flops
        else:
            self.flops_share = self.ours / max(1, self.operations)
        weights = [graph.inputs[position] for position in graph.weights.positions]
        if weight_bytes := sum(hint(buffer.size_bytes) for buffer in weights):
            self.frozen_share = sum(buffer.size_bytes for buffer in weights if buffer.static) / weight_bytes
        self.pytorch = ", ".join(sorted({node.label for node in library}))
        if compiled.slower:
            self.pytorch += f" ({len(compiled.slower)} kinds of call measured faster there)"

    @property
    def complaint(self) -> str | None:
        if self.flops_share >= MIN_SHARE or not self.pytorch or self.pytorch == f"all: {NO_WORK}":
            return None
        return f"most of a graph stays with PyTorch ({self.pytorch})"


NO_WORK = "it has nothing for a kernel to do"

_reports: deque[CompileReport] = deque(maxlen=MAX_REPORTS)
_complaints: set[str] = set()  # those that have been made


def compile_summary(clear: bool = False) -> pd.DataFrame:
    """A row for each graph that this process has compiled: how much of it runs on our kernels.

    Args:
        clear: whether to forget these rows afterwards.

    Example:
        >>> compile_summary()[["shapes", "flops_share", "pytorch"]]
    """
    table = pd.DataFrame(map(asdict, list(_reports)), columns=[field.name for field in fields(CompileReport)])
    if clear:
        _reports.clear()
        _complaints.clear()
    return table


def publish(report: CompileReport) -> None:
    _reports.append(report)
    log.info("%s", report)


def complain(report: CompileReport, strict: bool) -> None:
    """Warns once for each cause, or else raises, if most of a graph stays with PyTorch."""
    complaint = report.complaint
    if complaint and strict:
        raise TuningError(f"{complaint}, and the option strict is set")
    if complaint and complaint not in _complaints:
        _complaints.add(complaint)
        warnings.warn(f"costmodel: {complaint}; see costmodel.compile_summary()", stacklevel=2)
