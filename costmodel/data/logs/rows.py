"""What the readers of all formats have in common: the row that they make, and the context that they make it in."""

import json
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import orjson
from dateutil import parser

from collectors.device import slug
from collectors.measurement import Status
from collectors.schema import UNKNOWN
from costmodel.devices.catalog import named_device

# What indexing and unpacking raise when valid JSON is not shaped like a record.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)
MAX_LATENCY_US = 1e14  # TVM's stand-ins for a failure, 1e9 and 1e10 seconds, lie above this
LATEST_DATE_S = 1e10

Row = dict[str, Any]


class Unsupported(Exception):
    """A record is of a version whose meaning we would have to guess."""


@dataclass
class ImportReport:
    statuses: Counter[str] = field(default_factory=Counter)
    unsupported: Counter[str] = field(default_factory=Counter)  # lines, by format and version
    problems: list[str] = field(default_factory=list)  # torn tails and other damage, each with its position
    passed_over: list[str] = field(default_factory=list)  # files that are no logs
    made_up_devices: set[str] = field(default_factory=set)
    rows_in_dataset: int = 0

    def complain(self, place: object, problem: str) -> None:
        self.problems.append(f"{place} {problem}")


@dataclass(frozen=True)
class Naming:
    """What the user says of logs that do not say it themselves."""

    device: str | None
    task: str | None
    container: str
    report: ImportReport

    def device_columns(self, model: str | None, target: str = "", *, gpu: bool = True) -> Row:
        """Logs without a device's name are never pooled across folders or archives: equal targets prove nothing."""
        name = slug(self.device or model or f"{target} {self.container}") or UNKNOWN
        if not (self.device or model):
            self.report.made_up_devices.add(name)
        return {"device": name, "device_spec": _described(name, gpu)}


@lru_cache(maxsize=256)
def _described(name: str, gpu: bool) -> str:
    return named_device(name, gpu).json


def outcome(status: Status, latency_us: float, runs_us: Sequence[float], message: str | None = None) -> Row:
    """A time that cannot be one is a failure of its own, whatever the tool said."""
    if status is Status.OK and not (
        0 < latency_us + sum(runs_us) < MAX_LATENCY_US and min(latency_us, *runs_us, 1) > 0
    ):
        status, message = Status.INVALID_TIME, f"the log gives {latency_us:g} µs, from {list(runs_us)[:3]}"
    if status is Status.OK:
        return {"status": "ok", "latency_us": latency_us, "runs_us": runs_us}
    return {"status": status.value, "runs_us": (), "message": message}


def scaled(time: Any, unit_us: float) -> float:
    """Strict JSON writers turn a NaN into null."""
    return math.nan if time is None else unit_us * float(time)


def canonical(value: Any) -> str:
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def sizes_json(arguments: Any) -> str:
    """The whole numbers among a task's arguments, named by position, since their meaning is the tool's own."""
    return json.dumps({f"size{index}": size for index, size in enumerate(_whole_numbers(arguments))})


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for item in value:
            yield from _whole_numbers(item)
    elif isinstance(value, int):
        yield int(value)


def seconds(values: Sequence[Any], unit_s: float) -> float | None:
    """The sum of the costs that the log gives. If it gives none, that is not zero."""
    given = [value for value in values if isinstance(value, int | float) and math.isfinite(value)]
    return sum(given) * unit_s if given else None


def moment_ms(stamp: Any) -> int | None:
    """From seconds since 1970, or text in UTC unless it says otherwise. A date that cannot be read costs no row."""
    try:
        if isinstance(stamp, str):
            # Only KTT's dates, which lack their leading zeros, need the slow parser.
            when = parser.parse(stamp) if stamp.endswith("UTC") else datetime.fromisoformat(stamp)
            stamp = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        return int(1000 * stamp) if 0 < stamp < LATEST_DATE_S else None
    except MALFORMED:
        return None
