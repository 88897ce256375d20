"""Folds within the training data, and the prediction intervals that errors on them give."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from costmodel.data.groups import Group
from costmodel.data.identity import task_identity

FOLDS = 4
NO_FOLD = -1
MIN_TASKS = 8  # for folds of whole tasks
MIN_PROGRAMS = 40  # for any folds, and for an interval of a family's own
COVERAGE = 0.9  # the share of validation errors that an interval holds
ANY_FAMILY = ""  # the key of the interval over all families

Intervals = dict[str, list[float]]  # for each family, the factors from a prediction to its low and its high end


@dataclass(frozen=True)
class Folds:
    by: Literal["task", "program", None]  # what is dealt into folds; None if there is too little data
    of_programs: list[np.ndarray]  # for each group, the fold of each program

    @property
    def note(self) -> str:
        """Tells the user what the intervals are worth."""
        if self.by == "task":
            return "Its intervals come from errors on validation tasks."
        if self.by == "program":
            return f"With under {MIN_TASKS} tasks, its intervals hold only for other programs of these tasks."
        return f"With under {MIN_PROGRAMS} programs, it has no intervals."


def assign_folds(groups: Sequence[Group]) -> Folds:
    """Deals whole tasks into folds, or single programs if there are too few tasks. It depends on no seed."""
    counts = [len(group.schedules) for group in groups]
    if sum(counts) < MIN_PROGRAMS:
        return Folds(None, [np.full(count, NO_FOLD) for count in counts])

    own_folds = [group.own_folds % FOLDS for group in groups if group.own_folds is not None]
    if own_folds:
        return Folds("task", own_folds)

    identities = [task_identity(group.task.name) for group in groups]
    tasks = sorted(set(identities), key=lambda name: (zlib.crc32(name.encode()), name))
    if len(tasks) < MIN_TASKS:
        shuffled = np.random.default_rng(0).permutation(sum(counts)) % FOLDS
        return Folds("program", np.split(shuffled, np.cumsum(counts)[:-1]))

    fold_of = {name: position % FOLDS for position, name in enumerate(tasks)}
    return Folds("task", [np.full(count, fold_of[name]) for name, count in zip(identities, counts, strict=True)])


def validation_split(groups: Sequence[Group], folds: Folds) -> tuple[list[Group], list[Group]]:
    """Returns the programs to train on, and those of the first fold, which are held out."""
    training: list[Group] = []
    held_out: list[Group] = []
    for group, fold in zip(groups, folds.of_programs, strict=True):
        for side, chosen in ((training, fold != 0), (held_out, fold == 0)):
            if chosen.any():
                side.append(group if chosen.all() else group.only(np.flatnonzero(chosen)))
    return training, held_out


def fit_intervals(groups: Sequence[Group], predicted_us: np.ndarray) -> Intervals:
    """Intervals from a prediction for each program of the groups, made by a predictor that had not seen it."""
    measured_us = np.concatenate([group.latency_us for group in groups])
    log_errors = np.abs(np.log(measured_us / predicted_us))
    families = np.array([schedule.family for group in groups for schedule in group.schedules])
    intervals: Intervals = {}
    for family, count in zip(*np.unique(families, return_counts=True), strict=True):
        if count >= MIN_PROGRAMS:
            intervals[str(family)] = _interval(log_errors[families == family])
    intervals[ANY_FAMILY] = _interval(log_errors)
    return intervals


def _interval(log_errors: np.ndarray) -> list[float]:
    # Centred on the prediction, since the bias on a few validation tasks says little about the next task.
    half_width = np.quantile(log_errors, COVERAGE)
    return [float(np.exp(-half_width)), float(np.exp(half_width))]
