"""Runs a built graph on a GPU's streams, by launching its kernels one by one."""

import threading
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from costmodel.graphs.built import BuiltGraph, operand_keys
from costmodel.graphs.graph import KernelNode
from costmodel.graphs.launching import Workspace
from costmodel.graphs.memory import ArenaSlots
from costmodel.graphs.observing import current_observer
from costmodel.graphs.outputs import Outputs
from costmodel.graphs.preparation import Binding, Bindings, Preparation
from costmodel.graphs.steps import Step, Values, kernel_step, last_reads, library_step
from costmodel.graphs.streams import current_stream, is_capturing
from costmodel.tasks.symbols import Point


@dataclass(eq=False)
class Lane:
    """The memory that the calls on one stream share. Calls on different streams may overlap, so each has its own."""

    arena: Values
    steps: list[Step]
    bindings: Bindings = field(default_factory=OrderedDict)
    lock: threading.Lock = field(default_factory=threading.Lock)  # threads on one stream take turns


class Execution:
    """Call it with the traced function's arguments, to get its flattened outputs. Its graph has no symbols."""

    def __init__(self, built: BuiltGraph) -> None:
        self.graph = built.graph
        self.device = built.device
        self.outputs = Outputs(built.graph)
        self._built = built
        self._preparation = Preparation(built)
        self._nodes = built.graph.call_nodes
        self._lanes: dict[int, Lane] = {}

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        with torch.no_grad(), torch._C._DisableAutocast():
            if is_capturing(self.device):
                # The caller's graph may replay at any time, on any stream, or never. So it shares nothing with other
                # calls: it allocates its own arena, zeroes its own counters and packs the weights at each replay.
                values = self.run(self._new_lane(), self._preparation.prepared(arguments), arguments)
            else:
                lane = self.lane()
                with lane.lock:
                    values = self.run(lane, self.binding(lane, arguments).values, arguments)
            return self.outputs(values, arguments)

    def lane(self) -> Lane:
        """The current stream's lane."""
        stream = current_stream(self.device)
        if stream not in self._lanes:
            self._lanes.setdefault(stream, self._new_lane())
        return self._lanes[stream]

    def binding(self, lane: Lane, arguments: Sequence[Any]) -> Binding:
        return self._preparation.binding(lane.bindings, arguments)

    def run(self, lane: Lane, prepared: Values, arguments: Sequence[Any]) -> Values:
        """Queues one call's steps on the current stream, and returns the tensors that are left."""
        values = self._preparation.inputs(arguments)
        values.update(lane.arena)
        values.update(prepared)
        if observer := current_observer():
            for node, step in zip(self._nodes, lane.steps, strict=True):
                with observer(node):
                    step(values)
        else:
            for step in lane.steps:
                step(values)
        self.outputs.unshare(values)
        return values

    def _new_lane(self) -> Lane:
        built = self._built
        versions = {node: kernel.programs.versions[0] for node, kernel in built.kernels.items()}
        workspace = Workspace(built.target, self.device, [version.computing for version in versions.values()])
        arena = self._new_arena() if self.graph.reuses_buffers else Values()
        steps = []
        for node, dead in zip(self._nodes, last_reads(self._nodes, self.graph.returned), strict=True):
            if isinstance(node, KernelNode):
                version = versions[node]
                keys = operand_keys(node, built.kernels[node], version)
                allocated = None if node.output in arena else node.output
                steps.append(kernel_step(workspace.launcher(version.computing), keys, allocated, dead))
            else:
                steps.append(library_step(self.graph, node, dead))
        return Lane(arena, steps)

    def _new_arena(self) -> Values:
        slots = ArenaSlots(self.graph, self._built.kernels)
        *starts, size_bytes = slots.starts(Point(()))
        memory = torch.empty(size_bytes, dtype=torch.uint8, device=self.device)
        return Values({buffer: slots.tensor(buffer, memory, starts, Point(())) for buffer in slots.slot_of})
