"""Parts a logged list of steps into its decisions, and the skeleton that they fill."""

from typing import Any

import orjson

from costmodel.kernels.schedule import Knob, Schedule

UNROLL_PRAGMA = "auto_unroll_max_step$"


def parse_trace(family: str, program: list[Any]) -> Schedule:
    """A schedule whose knobs are the program's decisions, and whose skeleton has a knob's name in the place of each.

    Programs that share a skeleton are replayed together, as arrays. The steps in `program` are changed in place.
    """
    if family == "ansor":
        steps = program
        samples = {}
    else:
        steps = program[0]
        samples = dict(program[1])  # MetaSchedule keeps what it sampled apart, by the number of the step
    knobs: dict[str, Knob] = {}

    def as_knobs(step_number: int, values: list[Any]) -> list[Any]:
        """Makes a knob of each whole number among the values, and puts the knob's name in its place."""
        replaced = list(values)
        for position, value in enumerate(values):
            if isinstance(value, int):
                name = f"step{step_number}.{position}"
                knobs[name] = value
                replaced[position] = name
        return replaced

    for number, step in enumerate(steps):
        match step:
            # Ansor's steps are [kind, stage, *arguments].
            case ["SP", _, _, extent, factors, *_]:
                step[3], *step[4] = as_knobs(number, [extent, *factors])
            case ["PR", _, _, str(pragma)] if pragma.startswith(UNROLL_PRAGMA):
                step[3:] = as_knobs(number, [int(pragma.removeprefix(UNROLL_PRAGMA))])
            case ["CA", _, _, loop_position]:
                step[3:] = as_knobs(number, [loop_position])
            # MetaSchedule's are [kind, inputs, attributes, outputs]. A sample takes the place of the attributes.
            case ["Split" | "Annotate", inputs, *_]:
                step[1] = as_knobs(number, inputs)
            case ["SampleCategorical", _, [candidates, *_], _] if number in samples:
                step[2] = as_knobs(number, [candidates[samples[number]]])
            case _ if number in samples:
                sample = samples[number]
                step[2] = as_knobs(number, sample if isinstance(sample, list) else [sample])
    return Schedule(family, tuple(knobs.items()), skeleton=orjson.dumps(steps))
