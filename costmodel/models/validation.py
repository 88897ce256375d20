"""Folds within the training data, and the intervals that errors on them give."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from costmodel.data.groups import Group
from costmodel.data.identity import task_identity

FOLDS = 4
FEWEST_TASKS = 8
FEWEST_ROWS = 40
COVERAGE = 0.9
ANY_FAMILY = ""

Intervals = dict[str, list[float]]  # by family: what a prediction is multiplied by to give each end


@dataclass(frozen=True)
class Folds:
    by: Literal["task", "program", None]
    of_rows: list[np.ndarray]  # for each group; -1 is no fold

    @property
    def note(self) -> str:
        return {
            "task": "Its intervals come from errors on validation tasks.",
            "program": f"With under {FEWEST_TASKS} tasks, its intervals hold only for other programs of these tasks.",
            None: f"With under {FEWEST_ROWS} programs, it has no intervals.",
        }[self.by]


def folds(groups: Sequence[Group]) -> Folds:
    tasks = sorted(
        {task_identity(group.task.name) for group in groups}, key=lambda name: (zlib.crc32(name.encode()), name)
    )
    counts = [len(group.schedules) for group in groups]
    if sum(counts) < FEWEST_ROWS:
        return Folds(None, [np.full(count, -1) for count in counts])
    if len(tasks) < FEWEST_TASKS:
        shuffled = np.random.default_rng(0).permutation(sum(counts)) % FOLDS
        return Folds("program", np.split(shuffled, np.cumsum(counts)[:-1]))
    fold_of = {name: position % FOLDS for position, name in enumerate(tasks)}
    return Folds("task", [np.full(len(group.schedules), fold_of[task_identity(group.task.name)]) for group in groups])


def validation_split(groups: Sequence[Group], plan: Folds) -> tuple[list[Group], list[Group]]:
    """The first fold apart from the others."""
    pairs = list(zip(groups, plan.of_rows, strict=True))
    return (
        [group.only(np.flatnonzero(fold != 0)) for group, fold in pairs if (fold != 0).any()],
        [group.only(np.flatnonzero(fold == 0)) for group, fold in pairs if (fold == 0).any()],
    )


def calibrate(groups: Sequence[Group], predicted_us: Sequence[np.ndarray]) -> Intervals:
    """From predictions of programs that the predictor has not seen."""
    ratios = np.concatenate([group.latency_us for group in groups]) / np.concatenate(predicted_us)
    families = np.array([schedule.family for group in groups for schedule in group.schedules])
    samples = {str(name): ratios[families == name] for name in np.unique(families)}
    samples = {name: sample for name, sample in samples.items() if len(sample) >= FEWEST_ROWS} | {ANY_FAMILY: ratios}
    # Centred on the prediction, since the lean of a few validation tasks says little about the next.
    widths = {name: np.quantile(np.abs(np.log(sample)), COVERAGE) for name, sample in samples.items()}
    return {name: [float(np.exp(-width)), float(np.exp(width))] for name, width in widths.items()}
