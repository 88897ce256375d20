"""Builds the columns of a row from the values that logs hold. Every format uses these."""

import json
import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

import orjson
from dateutil import parser

from collectors.measurement import Status
from costmodel.data.logs.log_file import printable

# What indexing and unpacking raise when valid JSON is not shaped like a record.
MALFORMED = (ValueError, TypeError, KeyError, IndexError, AttributeError, OverflowError, RecursionError)
MIN_LATENCY_US = 1e-37  # float32, in which latencies are stored, holds little less
MAX_LATENCY_US = 1e14  # TVM's stand-ins for a failure, 1e9 and 1e10 seconds, lie above this
MAX_TIMESTAMP_S = 1e10  # in the year 2286
US_PER_S = 1e6
US_PER_MS = 1e3

Row = dict[str, Any]  # some of the columns of collectors/schema.py


class Unsupported(Exception):
    """A record is of a version whose meaning we would have to guess. The message names the version."""


def success_columns(latency_us: float, runs_us: Sequence[float]) -> Row:
    """Returns the outcome of a run that the tool calls a success. With an impossible time, it is a failure."""
    plausible = latency_us + sum(runs_us) < MAX_LATENCY_US and min([latency_us, *runs_us]) > MIN_LATENCY_US
    if not plausible:
        return failure_columns(Status.INVALID_TIME, f"the log gives {latency_us:g} µs, from {list(runs_us)[:3]}")
    return {"status": Status.OK.value, "latency_us": latency_us, "runs_us": runs_us}


def failure_columns(status: Status, message: str | None = None) -> Row:
    """Returns the outcome of a run that failed."""
    return {"status": status.value, "runs_us": (), "message": message and printable(message)}


def microseconds(time: Any, unit_us: float) -> float:
    """Converts a logged time. A null is NaN, since that is how strict JSON writers spell one."""
    return math.nan if time is None else unit_us * float(time)


def total_seconds(costs: Sequence[Any], unit_us: float) -> float | None:
    """Adds up the costs that the log gives. If it gives none, the total is unknown, and not zero."""
    given = [cost for cost in costs if isinstance(cost, int | float) and math.isfinite(cost)]
    return sum(given) * (unit_us / US_PER_S) if given else None


def timestamp_ms(stamp: Any) -> int | None:
    """Converts seconds since 1970, or a date in text, which is in UTC unless it says otherwise.

    A date that cannot be read gives None, so that it costs no row.
    """
    try:
        if isinstance(stamp, str):
            # Only KTT's dates, which lack their leading zeros, need the slow parser.
            when = parser.parse(stamp) if stamp.endswith("UTC") else datetime.fromisoformat(stamp)
            stamp = when.replace(tzinfo=when.tzinfo or UTC).timestamp()
        return int(1000 * stamp) if 0 < stamp < MAX_TIMESTAMP_S else None
    except (*MALFORMED, ArithmeticError):
        return None


def canonical(value: Any) -> str:
    """Returns JSON in which equal values have equal text."""
    return orjson.dumps(value, option=orjson.OPT_SORT_KEYS).decode()


def sizes_json(arguments: Any) -> str:
    """Returns the whole numbers among a task's arguments, named by position, as only the tool knows what they are."""
    return json.dumps({f"size{index}": size for index, size in enumerate(_whole_numbers(arguments))})


def _whole_numbers(value: Any) -> Iterator[int]:
    if isinstance(value, list):
        for item in value:
            yield from _whole_numbers(item)
    elif isinstance(value, int):
        yield int(value)
