"""Models trained and scored alike, over several seeds. Results are kept, so a run can be resumed or extended."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from collectors.errors import DatasetError
from collectors.files import digest, locked, write_text
from collectors.progress import Progress, silent
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.identity import twins
from costmodel.data.reading import Dataset
from costmodel.data.splits import fold_of, held_out_tasks
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.metrics import Scored, summarise


@dataclass(frozen=True, kw_only=True)
class Board:
    dataset: Dataset
    test: Sequence[str] | None = None
    folds: int = 0  # if set, each fold of the tasks is tested once, in place of `test`
    fewest_programs: int = 1  # of a task that is scored

    @cached_property
    def groups(self) -> list[Group]:
        return load_groups(self.dataset)

    def splits(self) -> Iterator[tuple[list[Group], list[Group]]]:
        tasks = {group.task.name for group in self.groups}
        tests = [[task for task in tasks if fold_of(task, self.folds) == fold] for fold in range(self.folds)]
        for test in tests or [held_out_tasks(task_index(self.dataset), self.test)]:
            kept_out = set(twins(test, tasks))
            yield (
                [group for group in self.groups if group.task.name not in kept_out],
                [g for g in self.groups if g.task.name in test and len(g.schedules) >= self.fewest_programs],
            )

    def score(self, make: Callable[[], CostModel], seed: int, progress: Progress = silent) -> dict[str, Any]:
        scored = []
        for train, test in self.splits():
            if test:
                model = fit_model(make(), train, Run(seed, progress))
                scored += [Scored.of(model, group) for group in test]
        if not scored:
            raise DatasetError(f"{self.dataset} has no test task; name some with the board's test=")
        return summarise(scored)

    def identity(self) -> list[Any]:
        labels = hashlib.sha256(b"".join(group.latency_us.tobytes() for group in self.groups))
        return [labels.hexdigest(), self.test, self.folds, self.fewest_programs]


def kept_score(folder: Path, key: Any, score: Callable[[], dict[str, Any]], *, wait: bool) -> dict[str, Any] | None:
    """None if another process is working on it, and `wait` is off."""
    path = folder / f"{digest(key)}.json"
    with locked(folder / ".locks" / path.stem, wait=wait) as held:
        if held and not path.exists():
            write_text(path, json.dumps({"key": key, "score": score()}, indent=1))
    return json.loads(path.read_bytes())["score"] if held else None
