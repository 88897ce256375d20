"""Programs from a user's table: a task, a family, and knob columns or a `schedule`."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError
from costmodel.backends.cpu.isas import ISAS
from costmodel.backends.registry import FAMILIES, backend_of
from costmodel.data.groups import recorded_task
from costmodel.data.schedules import recorded_schedule
from costmodel.devices.log_names import platform_of
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs import catalog, chain
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Task

PROGRAM_COLUMNS = ("task", "family", "dtype", "sizes", "schedule")
MAX_KNOB_VALUE = 1 << 16
# The least value of the knobs for which that is not 1.
MIN_KNOB_VALUES = {"tma_store": 0, "swap": 0, "pack": 0, "axis": 0, "keep": 0, "items": 0, "stages": 2}
MAX_CACHED_SPACES = 16


def programs_by_task(table: pd.DataFrame, device: Device) -> dict[Task, tuple[list[int], list[Schedule]]]:
    """Reads a program from each row. Returns, for each task, the positions of its rows and their schedules."""
    tasks: dict[tuple[Any, ...], Task] = {}
    programs: dict[Task, tuple[list[int], list[Schedule]]] = defaultdict(lambda: ([], []))
    for position, row in enumerate(_rows(table)):
        key = (row["task"], row.get("dtype"), row.get("sizes"))
        try:
            if key not in tasks:
                tasks[key] = catalog.on_device(_task(*key), device)
            schedule = _schedule(row, tasks[key], device)
        except (TaskError, ValueError, TypeError) as error:
            raise DatasetError(f"row {position}: {error}") from None
        positions, schedules = programs[tasks[key]]
        positions.append(position)
        schedules.append(schedule)
    return programs


def _rows(table: pd.DataFrame) -> list[dict[str, Any]]:
    """Returns the cells that describe programs, under tidied column names, with None for a missing value."""
    table = table.rename(columns=lambda name: str(name).strip().lower())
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
        return recorded_schedule(row["family"], row.get("schedule"))
    if platform_of(device) == "rocm":
        raise ValueError(f"{device.name} is an AMD GPU, on which no kernel family runs {task.name}")
    family = str(row["family"]).strip().lower()
    stored = Schedule.from_json(family, row.get("schedule") or "{}")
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


@lru_cache(maxsize=MAX_CACHED_SPACES)
def _space(task: Task, device: Device) -> frozenset[Schedule]:
    return frozenset(catalog.space(task, device))


def _knob(family: str, knob: str, value: Any) -> Knob:
    if value is None:
        raise ValueError(f"a {family} program needs a value for {knob}")
    if knob == "isa":
        if value not in ISAS:
            raise ValueError(f"isa is {value!r}, but must be one of {', '.join(ISAS)}")
        return str(value)
    minimum = MIN_KNOB_VALUES.get(knob, 1)
    number = float(value)
    if not (number.is_integer() and minimum <= number <= MAX_KNOB_VALUE):
        raise ValueError(f"{knob} is {value!r}, but must be a whole number from {minimum} to {MAX_KNOB_VALUE}")
    return int(number)
