"""The tests of the model of library kernels, on aiconfigurator's bfloat16 tables of NVIDIA's GPUs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from collectors.errors import DatasetError
from costmodel.models.interface import CostModel, Run
from costmodel.models.library.adaptation import adapt_library_model, representative_rows
from costmodel.models.library.groups import KernelGroup, generation_of
from costmodel.models.library.model import LibraryModel
from costmodel.models.library.prediction import predict_group
from costmodel.models.library.training import train_library_model
from costmodel.models.transfer import Transfer

TEST_DTYPE = "bfloat16"
TEST_LIBRARY = "trtllm"
GEMM = "gemm tensor"
SHAPE_FAMILIES = (GEMM, "prefill tensor", "decoding tensor")
SHAPE_FOLDS = 5  # the shapes of the first are the test
MEASUREMENTS = 100
ROOFLINE_EFFICIENCY = 0.8
ROOFLINE_LAUNCH_US = 3

Score = dict[str, str | float]  # a `family`, a `gpu`, a `method`, the mean relative `error`, and the `coverage`


@dataclass(frozen=True)
class Adaptation:
    """What is done with a GPU's few measurements."""

    transfer: Transfer
    chosen: bool = False  # whether the kernels to measure are chosen, or drawn at random


@dataclass(frozen=True)
class KernelBoards:
    groups: Sequence[KernelGroup]
    max_kernels: int  # of a group that is trained on

    def tested(self, *families: str) -> list[KernelGroup]:
        tested = [
            group
            for group in self.groups
            if group.family in families and group.dtype == TEST_DTYPE and str(group.source).startswith(TEST_LIBRARY)
        ]
        if not tested:
            raise DatasetError(f"the tables have no {TEST_DTYPE} {families[0]} kernels of {TEST_LIBRARY}")
        return tested

    def left_out_splits(self) -> Iterator[tuple[list[KernelGroup], list[KernelGroup]]]:
        """Yields the groups to train on and the GEMMs to score. Every GPU of one generation is left out."""
        tested = self.tested(GEMM)
        for generation in sorted({generation_of(group.gpu) for group in tested}):
            training = [group for group in self.groups if generation_of(group.gpu) != generation]
            yield training, [group for group in tested if generation_of(group.gpu) == generation]

    @cached_property
    def shape_split(self) -> tuple[list[KernelGroup], list[KernelGroup]]:
        """The groups to train on and those to score. No GPU and no dtype trains on a test shape."""
        training = [group.only(np.flatnonzero(group.shape_hashes % SHAPE_FOLDS)) for group in self.groups]
        tested = self.tested(*SHAPE_FAMILIES)
        test = [group.only(np.flatnonzero(group.shape_hashes % SHAPE_FOLDS == 0)) for group in tested]
        return [group for group in training if group.kernels], [group for group in test if group.kernels]

    def score_left_out(
        self, new_model: Callable[[], CostModel], adaptations: Mapping[str, Adaptation], run: Run
    ) -> list[Score]:
        """Scores a model on each GPU that it has not seen, and then after each adaptation to it."""
        scores = []
        for training, test in self.left_out_splits():
            model = train_library_model(training, new_model(), None, run)
            for group in test:
                scores.append(_score(model, group))
                for name, adaptation in adaptations.items():
                    measured, others = _measured_and_others(group, adaptation.chosen, run.seed)
                    adapted = adapt_library_model(model, [measured], adaptation.transfer, training, run)
                    scores.append(_score(adapted, others) | {"method": name})
        return scores

    def score_unseen_shapes(self, new_model: Callable[[], CostModel], run: Run) -> list[Score]:
        training, test = self.shape_split
        sample = [group.sample(self.max_kernels, run.seed) for group in training]
        model = train_library_model(sample, None, new_model(), run)
        return [_score(model, group) for group in test]


def roofline_scores(groups: Sequence[KernelGroup]) -> list[Score]:
    return [
        _described(group, group.of_plans("roofline_us") / ROOFLINE_EFFICIENCY + ROOFLINE_LAUNCH_US) for group in groups
    ]


def _measured_and_others(group: KernelGroup, chosen: bool, seed: int) -> tuple[KernelGroup, KernelGroup]:
    count = len(group.kernels)
    if count <= MEASUREMENTS:
        raise DatasetError(f"{group.source} has only {count} GEMMs, which leaves none after {MEASUREMENTS}")
    if chosen:
        rows = representative_rows(group, MEASUREMENTS, seed)
    else:
        rows = np.random.default_rng(seed).choice(count, MEASUREMENTS, replace=False)
    return group.only(rows), group.only(np.setdiff1d(np.arange(count), rows))


def _score(model: LibraryModel, group: KernelGroup) -> Score:
    predictions = predict_group(group, model)
    time_us, low_us, high_us = np.array([(each.time_us, each.low_us, each.high_us) for each in predictions]).T
    inside = (low_us <= group.latency_us) & (group.latency_us <= high_us)
    return _described(group, time_us) | {"coverage": float(inside.mean())}


def _described(group: KernelGroup, predicted_us: np.ndarray) -> Score:
    error = float(np.abs(predicted_us / group.latency_us - 1).mean())
    return {"family": group.family, "gpu": group.gpu.name, "method": "", "error": error}
