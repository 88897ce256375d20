"""The tuning database: all that tuning remembers between runs, in the cache folder.

Each entry is one JSON file, which appears by an atomic rename. So readers take no lock, and many processes can share
the database on a network file system, where SQLite is not safe. A damaged entry is a miss.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from collectors.cache import mark_used, trim_cache, warn_unwritable
from collectors.device import Device
from collectors.files import cache_folder, digest, locked, write_text
from collectors.measurement import CacheMode, Measurement, Status
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.programs import catalog
from costmodel.search.loop import Trial
from costmodel.tasks.operators import Task

FORMAT = 1
LAUNCHES_FIELD = "launches"  # in the key of a search of a user's kernel
DAMAGE = (OSError, ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError)

Key = Any  # any JSON value
Entry = TypeVar("Entry")


@dataclass(frozen=True)
class SearchRecord:
    """A finished search. It answers any budget up to `trials` or up to `seconds`."""

    history: list[Trial]
    winner: Trial
    trials: int
    seconds: float


@dataclass(frozen=True)
class Winner:
    """The checked and measured result of some search of a task."""

    trial: Trial
    cache: CacheMode
    trials: int  # the budget of that search


@dataclass(frozen=True)
class ShapeRecord:
    """The timings of another tool's kernel at one shape."""

    sizes: Mapping[str, Knob]
    units: int
    blocks: Mapping[Schedule, int]  # each measured schedule, with the size of its grid
    latencies_us: list[float | None]  # in the same order


class TuningDatabase:
    """Has six tables, each a folder.

    - `results`: finished searches, by all of their settings, to answer or continue the same search.
    - `winners`: the searches' winners, by task and device alone, for torch.compile to run.
    - `choices`: what torch.compile chose for a task that no search has tuned.
    - `comparisons`: whether such a kernel was fast enough beside PyTorch's.
    - `shapes`: the plug-ins' timings, by kernel and shape.
    - `devices`: the measured features of this host's devices.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder or cache_folder()

    def find_search(self, key: Key) -> SearchRecord | None:
        return _read(self._path("results", digest(key)), _parse_search)

    def adopt_released_search(self, key: Key) -> None:
        """Moves a search that the first release stored for a user's kernel to its key of today, which says more."""
        if LAUNCHES_FIELD in key and self.find_search(key) is None:
            released_key = {name: value for name, value in key.items() if name != LAUNCHES_FIELD}
            with suppress(OSError):
                self._path("results", digest(released_key)).rename(self._path("results", digest(key)))

    def add_search(self, key: Key, record: SearchRecord) -> None:
        """Of searches that end together, the longer one stays."""
        path = self._path("results", digest(key))
        entry = {
            "format": FORMAT,
            "key": key,
            "seconds": record.seconds,
            "trials": record.trials,
            "winner": trial_to_json(record.winner),
            "history": [trial_to_json(trial) for trial in record.history],
        }
        with self._writing(), locked(path.with_name(".lock")):
            rival = self.find_search(key)
            if rival is None or rival.trials <= record.trials:
                self._write(path, entry)

    def remove_search(self, key: Key) -> None:
        _remove([self._path("results", digest(key))])

    def find_winners(self, task: Task, device: Device) -> list[Winner]:
        """Those whose code is still today's, the best first. Cold timings lead, as a network's weights are cold."""
        winners = _read_all(self._winners_folder(task, device), lambda entry: _parse_winner(entry, task))
        return sorted(winners, key=lambda winner: (winner.cache is not CacheMode.COLD, winner.trial.latency_us))

    def add_winner(self, task: Task, device: Device, trial: Trial, cache: CacheMode, trials: int) -> None:
        entry = {
            "format": FORMAT,
            "task": task.name,
            "winner": trial_to_json(trial),
            "cache": cache.value,
            "trials": trials,
            "family_version": catalog.program_id(task, trial.schedule).family_version,
        }
        name = f"{digest(str(trial.schedule))}-{cache.value}-{trials}.json"
        self._write(self._winners_folder(task, device) / name, entry)

    def remove_winner(self, task: Task, device: Device, schedule: Schedule) -> None:
        _remove(_list(self._winners_folder(task, device), f"{digest(str(schedule))}-*.json"))

    def find_choice(self, key: Key) -> Schedule | None:
        return _read(self._path("choices", digest(key)), lambda entry: _parse_schedule(entry[0], json.loads(entry[1])))

    def add_choice(self, key: Key, schedule: Schedule) -> None:
        self._write(self._path("choices", digest(key)), [schedule.family, schedule.json])

    def find_comparison(self, key: Key) -> bool | None:
        return _read(self._path("comparisons", digest(key)), bool)

    def add_comparison(self, key: Key, ours_wins: bool) -> None:
        self._write(self._path("comparisons", digest(key)), ours_wins)

    def find_shapes(self, kernel: Key) -> list[ShapeRecord]:
        return _read_all(self._table("shapes") / digest(kernel), _parse_shape)

    def add_shape(self, kernel: Key, record: ShapeRecord) -> None:
        trials = [
            [schedule.family, dict(schedule), blocks, latency_us]
            for (schedule, blocks), latency_us in zip(record.blocks.items(), record.latencies_us, strict=True)
        ]
        entry = {"format": FORMAT, "sizes": record.sizes, "units": record.units, "trials": trials}
        self._write(self._table("shapes") / digest(kernel) / f"{digest(record.sizes)}.json", entry)

    def find_device_features(self, device: Device) -> dict[str, float] | None:
        return _read(self._path("devices", device.name), _parse_features)

    def add_device_features(self, device: Device, features: Mapping[str, float]) -> None:
        self._write(self._path("devices", device.name), features)

    def _write(self, path: Path, entry: Any) -> None:
        trim_cache(self._folder)
        with self._writing():
            write_text(path, json.dumps(entry))

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """A search that cannot be stored still has its result."""
        try:
            yield
        except OSError as error:
            warn_unwritable(self._folder, error, "what tuning finds is not kept for later runs or for torch.compile")

    def _table(self, table: str) -> Path:
        return self._folder / table / f"v{FORMAT}"

    def _path(self, table: str, name: str) -> Path:
        return self._table(table) / f"{name}.json"

    def _winners_folder(self, task: Task, device: Device) -> Path:
        return self._table("winners") / digest([task.name, task.dtype, device.name])


def trial_to_json(trial: Trial) -> dict[str, Any]:
    return {
        "family": trial.schedule.family,
        "schedule": dict(trial.schedule),
        "status": trial.status.value,
        "latency_us": trial.latency_us,
        "runs_us": trial.measurement.runs_us,
    }


def _read(path: Path, parse: Callable[[Any], Entry]) -> Entry | None:
    try:
        entry = parse(json.loads(path.read_bytes()))
    except DAMAGE:
        return None
    mark_used(path)
    return entry


def _read_all(folder: Path, parse: Callable[[Any], Entry]) -> list[Entry]:
    entries = (_read(path, parse) for path in _list(folder, "*.json"))
    return [entry for entry in entries if entry is not None]


def _list(folder: Path, pattern: str) -> list[Path]:
    """Nothing, if the folder cannot be read."""
    try:
        return sorted(folder.glob(pattern))
    except OSError:
        return []


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with suppress(OSError):
            path.unlink()


def _parse_search(entry: Any) -> SearchRecord:
    history = [_parse_trial(trial) for trial in entry["history"]]
    winner = _parse_successful_trial(entry["winner"])
    seconds = float(entry["seconds"])
    if not history or not math.isfinite(seconds):
        raise ValueError("a finished search has made trials, in a finite time")
    return SearchRecord(history, winner, int(entry["trials"]), seconds)


def _parse_winner(entry: Any, task: Task) -> Winner:
    trial = _parse_successful_trial(entry["winner"])
    if entry["family_version"] != catalog.program_id(task, trial.schedule).family_version:
        raise ValueError("it was timed with other code")
    return Winner(trial, CacheMode(entry["cache"]), int(entry["trials"]))


def _parse_shape(entry: Any) -> ShapeRecord:
    blocks = {_parse_schedule(family, knobs): int(_positive(size)) for family, knobs, size, _ in entry["trials"]}
    latencies_us = [None if latency_us is None else _positive(latency_us) for *_, latency_us in entry["trials"]]
    if not any(latencies_us) or len(latencies_us) != len(blocks):
        raise ValueError("it has no timing, or repeats a schedule")
    return ShapeRecord(_parse_knobs(entry["sizes"]), int(entry["units"]), blocks, latencies_us)


def _parse_features(entry: Any) -> dict[str, float]:
    if not entry:
        raise ValueError("it is empty")
    return {name: _positive(value) for name, value in entry.items()}


def _parse_successful_trial(entry: Any) -> Trial:
    trial = _parse_trial(entry)
    if trial.status is not Status.OK:
        raise ValueError("a winner has worked")
    return trial


def _parse_trial(entry: Any) -> Trial:
    status = Status(entry["status"])
    runs_us = tuple(map(_positive, entry["runs_us"]))
    if bool(runs_us) != (status is Status.OK):
        raise ValueError("a trial has timings exactly if it worked")
    return Trial(_parse_schedule(entry["family"], entry["schedule"]), Measurement(status=status, runs_us=runs_us))


def _parse_schedule(family: Any, knobs: Any) -> Schedule:
    return Schedule.of(str(family), **_parse_knobs(knobs))


def _parse_knobs(knobs: Any) -> dict[str, Knob]:
    if not all(isinstance(value, str) or math.isfinite(value) for value in knobs.values()):
        raise ValueError("a knob is a word or a finite number")
    return knobs


def _positive(value: Any) -> float:
    number = float(value)
    if not 0 < number < math.inf:
        raise ValueError(f"{value} is not a positive number")
    return number
