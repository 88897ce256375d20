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
    """Rebuilds a schedule from a record's `family` and `schedule`.

    The knobs of a list of TVM's steps are the decisions in it. A knob that holds a list becomes one for each entry.
    """
    program = orjson.loads(text)
    if isinstance(program, list):
        try:
            return parse_trace(family, program)
        except (ValueError, TypeError, LookupError):
            # Steps that are not TVM's are known by their values alone. Parsing has changed the list, so read it again.
            program = {"step": orjson.loads(text)}
    knobs: dict[str, Knob] = {}
    for name, value in program.items():
        knobs.update(_flattened(name, value))
    return Schedule.of(family, **knobs)


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Knob]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}.{index}", item)
    elif isinstance(value, int | float | str):
        yield name, value
    else:
        yield name, json.dumps(value)
