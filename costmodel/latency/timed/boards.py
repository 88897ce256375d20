"""The boards of whole networks. Each is a table with a row for each model and test network."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.data.splits import fold_of
from costmodel.latency.graph_model import GraphSettings
from costmodel.latency.graph_training import train_graph_model
from costmodel.latency.timed.baselines import roofline_us, trees_us
from costmodel.latency.timed.networks import TimedNetwork, Timing, plan_networks, predict_nodes
from costmodel.latency.timed.neusight_runs import neusight_timings, published_us
from costmodel.models.analytic import Analytic
from costmodel.models.errors import ModelError
from costmodel.models.library.model import LibraryModelLike, load_library_model

NEUSIGHT_UNSEEN = ("h100", "h200", "l4")  # with their editions, such as h100-pcie
FOLDS = 5  # of timm's architectures
TEST_FOLD = 0
GRAPH_MODELS = {"mlp": GraphSettings(rounds=0), "gnn": GraphSettings()}


class Prediction(NamedTuple):
    model: str
    network: str
    gpu: str
    measured_us: float
    predicted_us: float
    low_us: float
    high_us: float


def neusight_boards(folder: Path, kernel_models: Mapping[str, LibraryModelLike]) -> dict[str, pd.DataFrame]:
    """Nothing is trained on whole networks here: they are in float32, which the graph model leaves alone."""
    for model in kernel_models.values():
        _require_unseen(model)
    timings = neusight_timings(folder)
    published = published_us(folder, timings)
    rows = [*_untrained(plan_networks(timings))]
    rows += [_prediction("NeuSight", each, us) for each, us in zip(timings, published, strict=True)]
    for name, model in kernel_models.items():
        rows += _kernel_sums(name, timings, model)
    table = pd.DataFrame(rows)
    return {"all GPUs": table, "the unseen H100 and L4": table[table["gpu"].map(_is_unseen)]}


def timm_boards(timings: Sequence[Timing], seed: int, progress: Progress = silent) -> dict[str, pd.DataFrame]:
    """Both boards test the same rows. On the second, a row is predicted from the other GPU's timings alone."""
    networks = plan_networks(timings)
    training = [each for each in networks if fold(each) != TEST_FOLD]
    test = [each for each in networks if fold(each) == TEST_FOLD]
    if not test:
        raise DatasetError("none of the traced networks is of a test architecture; trace more")
    left_out = list(_untrained(test))
    # The shipped model of kernels has seen another edition of the RTX PRO 6000, so it is not on the second board.
    known = [*left_out, *_kernel_sums("shipped kernel model", [each.timing for each in test], None)]
    known += _trained(training, test, seed, progress)
    for others, own in gpu_splits(training, test):
        left_out += _trained(others, own, seed, progress)
    return {
        "unseen architectures": pd.DataFrame(known),
        "unseen architectures, with the GPU left out too": pd.DataFrame(left_out),
    }


def fold(network: TimedNetwork) -> int:
    return fold_of(network.timing.architecture, FOLDS)


def gpu_splits(
    training: Sequence[TimedNetwork], test: Sequence[TimedNetwork]
) -> Iterator[tuple[list[TimedNetwork], list[TimedNetwork]]]:
    """For each GPU, the training networks of the others, and its own test networks."""
    for gpu in sorted({each.timing.gpu.name for each in test}):
        others = [each for each in training if each.timing.gpu.name != gpu]
        if not others:
            raise DatasetError(f"the tables time only {gpu}, so it cannot be left out")
        yield others, [each for each in test if each.timing.gpu.name == gpu]


def _is_unseen(gpu: str) -> bool:
    return gpu.partition("-")[0] in NEUSIGHT_UNSEEN


def _require_unseen(model: LibraryModelLike) -> None:
    if seen := sorted({each.gpu for each in load_library_model(model).learned if _is_unseen(each.gpu)}):
        raise ModelError(f"this board needs a model of kernels that has not seen {', '.join(seen)}; train one without")


def _untrained(networks: Sequence[TimedNetwork]) -> Iterator[Prediction]:
    yield from (_prediction("roofline", each.timing, roofline_us(each)) for each in networks)
    yield from _kernel_sums(Analytic.kind, [each.timing for each in networks], Analytic.kind)


def _kernel_sums(name: str, timings: Sequence[Timing], model: LibraryModelLike) -> Iterator[Prediction]:
    for timing, node_us in zip(timings, predict_nodes(timings, model), strict=True):
        yield _prediction(name, timing, *timing.totals_us(node_us))


def _trained(
    training: Sequence[TimedNetwork], test: Sequence[TimedNetwork], seed: int, progress: Progress
) -> Iterator[Prediction]:
    for each, us in zip(test, trees_us(training, test, seed), strict=True):
        yield _prediction("trees", each.timing, us)
    for name, settings in GRAPH_MODELS.items():
        model = train_graph_model(training, settings, seed, progress)
        for each in test:
            yield _prediction(name, each.timing, *each.timing.totals_us(model.times_us(each.planned)))


def _prediction(model: str, timing: Timing, us: float, low_us: float = np.nan, high_us: float = np.nan) -> Prediction:
    return Prediction(model, timing.name, timing.gpu.name, timing.measured_us, us, low_us, high_us)
