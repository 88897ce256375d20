"""A list of steps, parted into its decisions and the skeleton that they fill."""

from dataclasses import dataclass
from typing import Any

import orjson

from costmodel.kernels.schedule import Knob, Schedule

UNROLL_PRAGMA = "auto_unroll_max_step$"


@dataclass(frozen=True)
class Trace(Schedule):
    """Its knobs are the decisions. Programs that share a skeleton are replayed together, as arrays."""

    skeleton: bytes  # the steps as JSON, with a knob's name in the place of each decision

    @property
    def form(self) -> tuple[Any, ...]:
        return self.family, self.skeleton


def parse_trace(family: str, program: list[Any]) -> Trace:
    knobs: dict[str, Knob] = {}

    def decided(step: int, values: list[Any]) -> list[Any]:
        named = {f"step{step}.{at}": value for at, value in enumerate(values) if isinstance(value, int)}
        knobs.update(named)
        return [f"step{step}.{at}" if isinstance(value, int) else value for at, value in enumerate(values)]

    steps = program if family == "ansor" else program[0]
    choices = {} if family == "ansor" else dict(program[1])
    for at, step in enumerate(steps):
        match step:
            case ["SP", _, _, extent, factors, *_]:
                step[3], *step[4] = decided(at, [extent, *factors])
            case ["PR", _, _, str(pragma)] if pragma.startswith(UNROLL_PRAGMA):
                (step[3],) = decided(at, [int(pragma.removeprefix(UNROLL_PRAGMA))])
            case ["CA", _, _, position]:
                (step[3],) = decided(at, [position])
            case ["Split" | "Annotate", inputs, *_]:
                step[1] = decided(at, inputs)
            case ["SampleCategorical", _, [candidates, *_], _] if at in choices:
                step[2] = decided(at, [candidates[choices[at]]])
            case _ if at in choices:
                step[2] = decided(at, choices[at] if isinstance(choices[at], list) else [choices[at]])
    return Trace(family, tuple(knobs.items()), orjson.dumps(steps))
