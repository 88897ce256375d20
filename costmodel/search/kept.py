"""Finished searches, kept in the cache folder."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collectors.files import cache_folder, write_text
from collectors.measurement import Measurement, Status
from costmodel.kernels.schedule import Schedule
from costmodel.search.loop import Trial

FORMAT = 1


@dataclass(frozen=True)
class Outcome:
    budget: int
    history: list[Trial]
    winner: Trial


def trial_to_json(trial: Trial) -> dict[str, Any]:
    return {
        "family": trial.schedule.family,
        "schedule": dict(trial.schedule),
        "status": trial.status.value,
        "latency_us": trial.latency_us,
        "runs_us": trial.measurement.runs_us,
    }


def recall(key: dict[str, Any]) -> Outcome | None:
    """A damaged entry is a miss."""
    try:
        kept = json.loads(_path(key).read_bytes())
        return Outcome(int(kept["budget"]), [_trial(entry) for entry in kept["history"]], _trial(kept["winner"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def keep(key: dict[str, Any], outcome: Outcome) -> None:
    entry = {
        "format": FORMAT,
        "key": key,
        "budget": outcome.budget,
        "winner": trial_to_json(outcome.winner),
        "history": [trial_to_json(trial) for trial in outcome.history],
    }
    write_text(_path(key), json.dumps(entry))


def _trial(entry: dict[str, Any]) -> Trial:
    measurement = Measurement(status=Status(entry["status"]), runs_us=tuple(map(float, entry["runs_us"])))
    return Trial(Schedule.of(entry["family"], **entry["schedule"]), measurement)


def _path(key: dict[str, Any]) -> Path:
    digest = hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()[:32]
    return cache_folder() / "results" / f"v{FORMAT}" / f"{digest}.json"
