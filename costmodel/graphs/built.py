"""A graph whose programs are built: what an execution is made from."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import torch

from collectors.builder import Executable
from collectors.device import Target
from collectors.program import Pointer, Scratch
from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode
from costmodel.kernels.frozen_steps import Half
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.operators import Operator
from costmodel.tasks.symbols import Point, Scope


@dataclass(frozen=True, eq=False, kw_only=True)
class Version:
    """One program of a task. If the task has symbolic sizes, it serves every shape at which its guards hold."""

    schedule: Schedule
    layout: Hashable  # of what `packing` writes. Versions with one layout read the same packed operands
    packing: Half  # the steps that read frozen weights alone
    computing: Executable  # the steps of each call. They take the inputs, the output and the packed operands
    scope: Scope | None = None
    work: int = 1  # at the shape for which the cost model chose it

    @property
    def packed_count(self) -> int:
        parameters, _ = self.packing
        return sum(parameter.written for parameter in parameters)

    def reads(self, position: int) -> bool:
        """Whether each call needs this input. One that has been packed is often not read again."""
        return Pointer(position) in self._memory

    @cached_property
    def _memory(self) -> set[Pointer | Scratch]:
        return {place for _, launch in self.computing.steps for place in launch.memory}


@dataclass(eq=False)
class TaskVersions:
    """The programs that have been built for a task."""

    task: Operator
    work: int  # a rough measure of its time, in terms of the graph's symbols
    versions: list[Version] = field(default_factory=list)

    @property
    def layout(self) -> Hashable:
        """In which its frozen inputs are packed. None if no version packs them."""
        return next((version.layout for version in self.versions if version.layout), None)

    def nearest(self, point: Point) -> Version | None:
        """Of the versions that hold for these sizes, the one that was chosen for the most similar ones."""
        work = max(1, point(self.work))
        by_distance = sorted(self.versions, key=lambda version: abs(math.log(version.work / work)))
        return next((version for version in by_distance if not version.scope or point.satisfies(version.scope)), None)


@dataclass(frozen=True)
class BuiltKernel:
    programs: TaskVersions  # the nodes that have one task share them
    inputs: list[Buffer]  # of the task, in order


@dataclass(frozen=True)
class BuiltRoutine:
    buffers: Sequence[Buffer]
    program: Executable


@dataclass(frozen=True, kw_only=True)
class BuiltGraph:
    graph: Graph
    kernels: Mapping[KernelNode, BuiltKernel]
    routines: Mapping[LibraryNode, BuiltRoutine]
    target: Target
    device: torch.device
    add_version: Callable[[TaskVersions, Point], Version]  # for sizes that none of a task's versions holds for


def operand_keys(node: KernelNode, kernel: BuiltKernel, version: Version) -> list[Hashable]:
    """The keys in `Values` of what a version's `computing` takes. The output stands in for an unread input."""
    inputs = (buffer if version.reads(position) else node.output for position, buffer in enumerate(kernel.inputs))
    return [*inputs, node.output, *packed_keys(node, version)]


def packed_keys(node: KernelNode, version: Version) -> list[Hashable]:
    return [(node, version.layout, position) for position in range(version.packed_count)]
