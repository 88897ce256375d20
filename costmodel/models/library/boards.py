"""The tests of the model of library kernels, on aiconfigurator's bfloat16 tables of NVIDIA's GPUs."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from collectors.errors import DatasetError
from costmodel.models.interface import CostModel, Run
from costmodel.models.library.adaptation import adapt_library_model, representative_rows
from costmodel.models.library.groups import KernelGroup, generation_of
from costmodel.models.library.model import LibraryModel
from costmodel.models.library.prediction import predict_group
from costmodel.models.library.training import MAX_GENERAL_KERNELS, train_library_model
from costmodel.models.transfer import Transfer

TEST_DTYPE = "bfloat16"
TEST_LIBRARY = "trtllm"
GEMM = ("gemm tensor",)
ATTENTION = ("prefill+cache tensor", "decoding+cache tensor")
SHAPE_FOLDS = 5  # the shapes of the first are the test
MEASUREMENTS = 100
ROOFLINE_EFFICIENCY = 0.8
ROOFLINE_LAUNCH_US = 3

Families = tuple[str, ...]
Score = dict[str, str | float]  # a `gpu`, a `method`, its `kernels`, their mean relative `error` and `coverage`


@dataclass(frozen=True)
class Adaptation:
    """What is done with a GPU's few measurements."""

    transfer: Transfer
    chosen: bool = False  # whether the kernels to measure are chosen, or drawn at random


@dataclass(frozen=True)
class KernelBoards:
    groups: Sequence[KernelGroup]
    max_kernels: int  # of a group that is trained on for a known GPU
    run: Run = field(default_factory=Run)

    def tested(self, families: Families) -> list[KernelGroup]:
        return [
            group
            for group in self.groups
            if group.family in families and group.dtype == TEST_DTYPE and str(group.source).startswith(TEST_LIBRARY)
        ]

    def left_out_splits(self) -> Iterator[tuple[list[KernelGroup], list[KernelGroup]]]:
        """Yields the groups to train on and the GEMMs to score. Every GPU of one generation is left out."""
        tested = self.tested(GEMM)
        for generation in sorted({generation_of(group.gpu) for group in tested}):
            training = [group for group in self._general_sample if generation_of(group.gpu) != generation]
            yield training, [group for group in tested if generation_of(group.gpu) == generation]

    def unseen_shapes(self, families: Families) -> list[KernelGroup]:
        test = [group.only(np.flatnonzero(group.shape_hashes % SHAPE_FOLDS == 0)) for group in self.tested(families)]
        return [group for group in test if group.kernels]

    def seen_shapes(self, families: Families) -> list[KernelGroup]:
        """These families' timings from every source. No GPU trains on a shape that any is tested on."""
        own = [group for group in self.groups if group.family in families]
        training = [group.only(np.flatnonzero(group.shape_hashes % SHAPE_FOLDS)) for group in own]
        return [group.sample(self.max_kernels, self.run.seed) for group in training if group.kernels]

    def score_left_out(self, new_model: Callable[[], CostModel], adaptations: Mapping[str, Adaptation]) -> list[Score]:
        """Scores a model on each GPU that it has not seen, and then after each adaptation to it."""
        scores = []
        for training, test in self.left_out_splits():
            model = train_library_model(training, new_model(), None, self.run)
            for group in test:
                scores.append(_score(model, group))
                for name, adaptation in adaptations.items():
                    measured, others = _measured_and_others(group, adaptation.chosen, self.run.seed)
                    adapted = adapt_library_model(model, [measured], adaptation.transfer, training, self.run)
                    scores.append(_score(adapted, others) | {"method": name})
        return scores

    def score_known(
        self, new_model: Callable[[], CostModel], training: Sequence[KernelGroup], test: Sequence[KernelGroup]
    ) -> list[Score]:
        """Scores a model on GPUs that it has seen."""
        model = train_library_model(training, None, new_model(), self.run)
        return [_score(model, group) for group in test]

    @cached_property
    def _general_sample(self) -> list[KernelGroup]:
        """What training would draw anew for each model and split."""
        return [group.sample(MAX_GENERAL_KERNELS, self.run.seed) for group in self.groups]


def roofline_baseline_us(at_peak_us: np.ndarray) -> np.ndarray:
    """The `roofline` of every board, from each kernel's time at the published peaks."""
    return at_peak_us / ROOFLINE_EFFICIENCY + ROOFLINE_LAUNCH_US


def roofline_scores(groups: Sequence[KernelGroup]) -> list[Score]:
    return [_described(group, roofline_baseline_us(group.of_plans("roofline_us"))) for group in groups]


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
    return {"gpu": group.gpu.name, "method": "", "kernels": len(group.kernels), "error": error}
