"""The programs that costmodel generates for an operator."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from collectors.check_data import CheckData, dtype_of
from collectors.device import Device
from collectors.program import Program
from costmodel.backends.registry import FAMILIES
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.parameters import Parameter
from costmodel.kernels.plan import Plan
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.programs import chain
from costmodel.programs.check_data import operator_check_data
from costmodel.programs.spaces import stage_space
from costmodel.programs.versions import code_version
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator


@dataclass(frozen=True)
class OperatorPrograms:
    task: Operator

    def space(self, device: Device) -> list[Schedule]:
        schedules: list[Schedule] = []
        for number, stages in enumerate(fusions(self.task)):
            if len(stages) == 1:
                schedules += stage_space(stages[0], device)
            else:
                schedules += chain.space(self.task, number, device)
        if not schedules:
            raise TaskError(f"no kernel family can run {self.task.name} in {self.task.dtype} on {device.name}")
        return schedules

    def program(self, schedule: Schedule, device: Device) -> Program:
        return chain.program(self.task, schedule, device)

    def version(self, schedules: Sequence[Schedule]) -> int:
        return code_version(self.task, schedules)

    def check_data(self, device: Device) -> CheckData:
        return operator_check_data(self.task, device)

    def parameters(self) -> list[Parameter]:
        dtype = dtype_of(self.task.dtype)
        inputs = [
            Parameter(name, "input", dtype, shape, frozen=position in self.task.frozen)
            for position, (name, shape) in enumerate(self.task.input_shapes.items())
        ]
        return [*inputs, Parameter("y", "output", dtype, self.task.output_shape)]

    def plans(self, example: Schedule, knobs: Knobs, device: Device) -> Iterator[tuple[str, np.ndarray | slice, Plan]]:
        """Plans schedules of the example's form. Each plan comes with its family and the schedules that it covers."""
        if example.family != chain.NAME:
            ((stage, _),) = chain.parts(self.task, example)
            yield example.family, slice(None), FAMILIES[example.family].plan(stage, knobs, device)
            return
        for number in np.unique(knobs["fusion"]):
            members = knobs["fusion"] == number
            family, plan = chain.plan(self.task, {name: column[members] for name, column in knobs.items()}, device)
            yield family, members, plan
