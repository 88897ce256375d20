"""Trains the model of library kernels."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.library.groups import KernelGroup, generation_of
from costmodel.models.library.model import GENERAL, SPECIFIC, LibraryModel, learned_from

MIN_GENERATIONS = 2  # of a maker, without which nothing tells how its timings carry over to a new GPU
MAX_GENERAL_KERNELS = 3000  # of a group, so that every GPU counts about alike


def train_library_model(
    groups: Sequence[KernelGroup], general: CostModel | None, specific: CostModel | None, run: Run
) -> LibraryModel:
    """Trains the given untrained models in place, as the parts of a model of library kernels.

    Args:
        groups: The timings.
        general: Will answer for GPUs without timings. It is validated on generations of GPUs that it has not seen.
        specific: Will answer for the GPUs among the timings. It is validated on shapes that it has not seen.
        run: The seed, and where progress is reported.
    """
    parts = {}
    learned = []
    comparable = _comparable(groups)
    if general and comparable:
        sample = [group.sample(MAX_GENERAL_KERNELS, run.seed) for group in comparable]
        parts[GENERAL] = fit_model(general, _anonymous(sample), run)
        learned += learned_from(GENERAL, sample)
    if specific:
        parts[SPECIFIC] = fit_model(specific, groups, run)
        learned += learned_from(SPECIFIC, groups)
    return LibraryModel(parts, learned)


def _comparable(groups: Sequence[KernelGroup]) -> list[KernelGroup]:
    """The groups whose family was timed on several generations of their maker's GPUs."""
    timed = {(group.family, group.gpu.maker, generation_of(group.gpu)) for group in groups}
    kinds = [(family, maker) for family, maker, _ in timed]
    return [group for group in groups if kinds.count((group.family, group.gpu.maker)) >= MIN_GENERATIONS]


def _anonymous(groups: Sequence[KernelGroup]) -> list[KernelGroup]:
    """Hides the sources, and deals whole generations into folds. The largest fall into different ones."""
    counts: Counter[str] = Counter()
    for group in groups:
        counts[generation_of(group.gpu)] += len(group.kernels)
    generations = [generation for generation, _ in counts.most_common()]
    return [replace(group.timed_by(None), fold=generations.index(generation_of(group.gpu))) for group in groups]
