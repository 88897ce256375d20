"""Another tuner's configurations as schedules."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

from costmodel.kernels.schedule import Schedule, as_knob

TWIN_KNOB = "#twin"  # no parameter can have this name


def distinct_schedules(family: str, configs: Iterable[Mapping[str, Any]]) -> list[Schedule]:
    """A schedule for each configuration. Those that look alike as knobs, as None and "None" do, are numbered."""
    seen: Counter[Schedule] = Counter()
    schedules = []
    for config in configs:
        plain = Schedule.of(family, **{name: as_knob(value) for name, value in config.items()})
        schedules.append(Schedule.of(family, **plain, **{TWIN_KNOB: seen[plain]}) if seen[plain] else plain)
        seen[plain] += 1
    return schedules
