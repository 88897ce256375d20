"""Programs from a user's table: a task, a family, and knob columns or a `schedule`."""

from collections import defaultdict
from functools import lru_cache
from typing import Any

import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError
from costmodel.backends.cpu.isas import ISAS
from costmodel.backends.registry import FAMILIES
from costmodel.data.groups import recorded_task
from costmodel.data.schedules import recorded_schedule
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs import catalog, chain
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator, Task

SWITCHES = ("tma_store", "swap", "pack", "axis", "keep", "items")  # the knobs that may be 0


def programs_by_task(table: pd.DataFrame, device: Device) -> dict[Task, tuple[list[int], list[Schedule]]]:
    """For each task, the positions of its rows and their schedules."""
    table = table.rename(columns=lambda name: str(name).strip().lower())
    if table.columns.has_duplicates:
        raise DatasetError(f"two columns are called {table.columns[table.columns.duplicated()][0]!r}")
    if missing := [name for name in ("task", "family") if name not in table]:
        raise DatasetError(f"the programs need a column {missing[0]!r}; they have {', '.join(table.columns)}")
    knobs = {knob for family in FAMILIES.values() for knob in family.knobs}
    table = table[[name for name in table if name in knobs | {"task", "family", "dtype", "sizes", "schedule"}]]
    tasks: dict[tuple[Any, ...], Task] = {}
    programs: dict[Task, tuple[list[int], list[Schedule]]] = defaultdict(lambda: ([], []))
    for position, row in enumerate(table.astype(object).where(table.notna(), None).to_dict("records")):
        try:
            if (key := (row["task"], row.get("dtype"), row.get("sizes"))) not in tasks:
                tasks[key] = catalog.on_device(_task(*key), device)
            schedule = _schedule(row, tasks[key], device)
        except (TaskError, ValueError, TypeError) as error:
            raise DatasetError(f"row {position}: {error}") from None
        programs[tasks[key]][0].append(position)
        programs[tasks[key]][1].append(schedule)
    return programs


def _task(name: str, dtype: str | None, sizes: str | None) -> Task:
    return recorded_task(name, dtype or "float32", sizes) if sizes else names.task(name, dtype)


def _schedule(row: dict[str, Any], task: Task, device: Device) -> Schedule:
    if not isinstance(task, Operator):
        return recorded_schedule(row["family"], row.get("schedule"))
    family, offered = str(row["family"]).strip().lower(), [n for n, f in FAMILIES.items() if f.kind == device.kind]
    if family == chain.NAME:
        if (schedule := Schedule.from_json(family, row.get("schedule") or "{}")) not in _space(task, device):
            raise ValueError(f"a chain needs a `schedule` from the space of {task.name}, as records have")
        return schedule
    chain.parts(task, Schedule.of(family))
    if family not in offered:
        raise ValueError(f"{device.name} has no kernel family {row['family']!r}, only {', '.join(offered)}")
    # Knob columns win, since those are what a user edits in a table that has both.
    given = {**(Schedule.from_json(family, row["schedule"]) if row.get("schedule") else {}), **row}
    return Schedule.of(family, **{knob: _knob(family, knob, given.get(knob)) for knob in FAMILIES[family].knobs})


@lru_cache(maxsize=16)
def _space(task: Task, device: Device) -> frozenset[Schedule]:
    return frozenset(catalog.space(task, device))


def _knob(family: str, knob: str, value: Any) -> Knob:
    if value is None:
        raise ValueError(f"a {family} program needs a value for {knob}")
    if knob == "isa":
        if value not in ISAS:
            raise ValueError(f"isa is {value!r}, but must be one of {', '.join(ISAS)}")
        return str(value)
    least = 0 if knob in SWITCHES else 2 if knob == "stages" else 1
    if not least <= float(value) <= 1 << 16 or float(value) % 1:
        raise ValueError(f"{knob} is {value!r}, but must be a whole number from {least} to {1 << 16}")
    return int(float(value))
