"""A record's schedule as knobs, whichever tool wrote it."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from costmodel.kernels.schedule import Knob, Schedule


@lru_cache(maxsize=1 << 14)
def recorded_schedule(family: str, text: str) -> Schedule:
    """A list of steps gives the decisions in it. Knobs that hold lists give a knob for each entry."""
    program = json.loads(text)
    if isinstance(program, list):
        program = (
            _ansor_decisions(program) if family == "ansor" else {f"sample{i}": d for i, (_, d) in enumerate(program[1])}
        )
    return Schedule.of(family, **{name: value for knob in program.items() for name, value in _flattened(*knob)})


def _ansor_decisions(steps: list[Any]) -> dict[str, Any]:
    splits = [[step[3], *step[4]] for step in steps if step[0] == "SP"]  # the extent, then the inner factors
    unrolling = [int(step[3].partition("$")[2]) for step in steps if step[0] == "PR" and "$" in step[3]]
    positions = [step[3] for step in steps if step[0] == "CA"]
    return {"steps": len(steps), "split": splits, "unroll": unrolling, "compute_at": positions}


def _flattened(name: str, value: Any) -> Iterator[tuple[str, Knob]]:
    if isinstance(value, list):
        for index, item in enumerate(value):
            yield from _flattened(f"{name}.{index}", item)
    else:
        yield name, value if isinstance(value, int | float | str) else json.dumps(value)
