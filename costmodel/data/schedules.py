"""A record's schedule as knobs, whichever tool wrote it."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import orjson

from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs.tvm_replay.trace import parse_trace


@lru_cache(maxsize=1 << 14)
def recorded_schedule(family: str, text: str) -> Schedule:
    """A list of steps gives the decisions in it. Knobs that hold lists give a knob for each entry."""
    program = orjson.loads(text)
    if isinstance(program, list):
        try:
            return parse_trace(family, program)
        except (ValueError, TypeError, LookupError):  # steps that are not TVM's are known by their numbers alone
            program = {"step": orjson.loads(text)}
    return Schedule.of(family, **{name: value for knob in program.items() for name, value in _flattened(*knob)})


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Knob]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}.{index}", item)
    else:
        yield name, value if isinstance(value, int | float | str) else json.dumps(value)
