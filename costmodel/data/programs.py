"""Programs from a user's table: a task, a family, and knob columns or a `schedule`."""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError
from costmodel.backends.cpu.isas import ISAS
from costmodel.backends.registry import FAMILIES, backend_of
from costmodel.data.groups import recorded_task
from costmodel.data.program_files import LINE_INDEX
from costmodel.data.schedules import recorded_schedule
from costmodel.devices.log_names import platform_of
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs import catalog, chain
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Task
from costmodel.tasks.tables import whole_number

PROGRAM_COLUMNS = ("task", "family", "dtype", "sizes", "schedule")
MAX_KNOB_VALUE = 1 << 16
# The least value of the knobs for which that is not 1.
MIN_KNOB_VALUES = {"tma_store": 0, "swap": 0, "pack": 0, "axis": 0, "keep": 0, "items": 0, "stages": 2}
TRUTH_VALUES = {"true": "1", "false": "0"}  # as a spreadsheet writes a switch
MAX_CACHED_SPACES = 16
MAX_SHOWN_CHARACTERS = 40

Programs = dict[Task, tuple[list[int], list[Schedule]]]  # the positions of each task's rows, and their schedules


def programs_by_task(table: pd.DataFrame, device: Device) -> Programs:
    """Reads a program from each row."""
    tasks: dict[tuple[Any, ...], Task] = {}
    programs: Programs = defaultdict(lambda: ([], []))
    for position, row in enumerate(_rows(table)):
        key = (row["task"], row.get("dtype"), row.get("sizes"))
        try:
            for name in ("task", "family"):
                if row[name] is None:
                    raise ValueError(f"it has no {name}")
            if key not in tasks:
                tasks[key] = catalog.on_device(_task(*key), device)
            schedule = _schedule(row, tasks[key], device)
        except (TaskError, ValueError, TypeError) as error:
            raise DatasetError(f"{place_of(table, position)}: {error}") from None
        positions, schedules = programs[tasks[key]]
        positions.append(position)
        schedules.append(schedule)
    return programs


def place_of(table: pd.DataFrame, position: int) -> str:
    """How a message names a row."""
    return f"line {table.index[position]}" if table.index.name == LINE_INDEX else f"row {position}"


def _rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Returns the cells that describe programs, under tidied column names, with None for a missing value."""
    table = table.rename(columns=lambda name: re.sub(r"[\s-]+", "_", str(name).strip().lower()))
    if table.columns.has_duplicates:
        raise DatasetError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}")
    for name in ("task", "family"):
        if name not in table:
            raise DatasetError(f"the programs need a column {name!r}; they have {', '.join(table.columns)}")
    knobs = {knob for family in FAMILIES.values() for knob in family.knobs}
    table = table[[name for name in table if name in knobs or name in PROGRAM_COLUMNS]]
    return table.astype(object).where(table.notna(), None).to_dict("records")


def _task(name: str, dtype: str | None, sizes: str | None) -> Task:
    if sizes:
        return recorded_task(name, dtype or "float32", sizes)
    return names.task(name, dtype)


def _schedule(row: dict[str, Any], task: Task, device: Device) -> Schedule:
    if not isinstance(task, Operator):
        return recorded_schedule(row["family"], _schedule_text(row, "", "[{"))
    if platform_of(device) == "rocm":
        raise ValueError(f"{device.name} is an AMD GPU, on which no kernel family runs {task.name}")
    family = str(row["family"]).strip().lower()
    stored = Schedule.from_json(family, _schedule_text(row, "{}", "{"))
    if family == chain.NAME:
        if stored not in _space(task, device):
            raise ValueError(f"a chain needs a `schedule` from the space of {task.name}, as records have")
        return stored
    chain.parts(task, Schedule.of(family))  # raises if the task needs a chain of kernels
    offered = [each.name for each in backend_of(device).families]
    if family not in offered:
        raise ValueError(f"{device.name} has no kernel family {row['family']!r}, only {', '.join(offered)}")
    # Knob columns win, since those are what a user edits in a table that has both.
    given = {**stored, **row}
    return Schedule.of(family, **{knob: _knob(family, knob, given.get(knob)) for knob in FAMILIES[family].knobs})


def _schedule_text(row: dict[str, Any], default: str, openings: str) -> str:
    """The row's `schedule`, which must be JSON that starts with one of the `openings`."""
    text = row.get("schedule") or default
    with suppress(ValueError, AttributeError, RecursionError):
        if text.lstrip()[:1] in openings and json.loads(text) is not None:
            return text
    raise ValueError(f"schedule is {str(text)[:MAX_SHOWN_CHARACTERS]!r}, but must be JSON, as records have it")


@lru_cache(maxsize=MAX_CACHED_SPACES)
def _space(task: Task, device: Device) -> frozenset[Schedule]:
    return frozenset(catalog.space(task, device))


def _knob(family: str, knob: str, value: Any) -> Knob:
    if value is None:
        raise ValueError(f"a {family} program needs a value for {knob}")
    if knob == "isa":
        value = str(value).strip().lower()
        if value not in ISAS:
            raise ValueError(f"isa is {value!r}, but must be one of {', '.join(ISAS)}")
        return value
    minimum = MIN_KNOB_VALUES.get(knob, 1)
    if isinstance(value, str):
        value = TRUTH_VALUES.get(value.strip().lower()) or whole_number(value.strip(), knob)
    number = float(value)
    if not (number.is_integer() and minimum <= number <= MAX_KNOB_VALUE):
        raise ValueError(f"{knob} is {value}, but must be a whole number from {minimum} to {MAX_KNOB_VALUE}")
    return int(number)
