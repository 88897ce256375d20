"""Finished searches, kept in the cache folder."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from collectors.files import cache_folder, digest, locked, write_text
from collectors.measurement import Measurement, Status
from costmodel.kernels.schedule import Schedule
from costmodel.search.loop import Trial

FORMAT = 1


@dataclass(frozen=True)
class Outcome:
    history: list[Trial]
    winner: Trial
    trials: int  # the budgets that it answers
    seconds: float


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
        history = [_trial(entry) for entry in kept["history"]]
        return Outcome(history, _trial(kept["winner"]), int(kept["trials"]), float(kept["seconds"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def keep(key: dict[str, Any], outcome: Outcome) -> None:
    """Of searches that end together, the longer one stays."""
    entry = {
        "format": FORMAT,
        "key": key,
        "seconds": outcome.seconds,
        "trials": outcome.trials,
        "winner": trial_to_json(outcome.winner),
        "history": [trial_to_json(trial) for trial in outcome.history],
    }
    with locked(_path(key).with_name(".lock")):
        if (rival := recall(key)) is None or rival.trials <= outcome.trials:
            write_text(_path(key), json.dumps(entry))


def forget(key: dict[str, Any]) -> None:
    _path(key).unlink(missing_ok=True)


def _trial(entry: dict[str, Any]) -> Trial:
    measurement = Measurement(status=Status(entry["status"]), runs_us=tuple(map(float, entry["runs_us"])))
    return Trial(Schedule.of(entry["family"], **entry["schedule"]), measurement)


def _path(key: dict[str, Any]) -> Path:
    return cache_folder() / "results" / f"v{FORMAT}" / f"{digest(key)}.json"
