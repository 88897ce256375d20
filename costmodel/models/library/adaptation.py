"""Adapts the model of library kernels to a GPU, from a few timings there."""

from collections.abc import Sequence

import numpy as np
from scipy.cluster.vq import kmeans2, vq

from costmodel.models.errors import ModelError
from costmodel.models.interface import Run
from costmodel.models.library.groups import KernelGroup, generation_of
from costmodel.models.library.model import GENERAL, SPECIFIC, LibraryModel, learned_from
from costmodel.models.transfer import Transfer

MAX_CANDIDATES = 5000  # that are clustered


def adapt_library_model(
    model: LibraryModel,
    target: Sequence[KernelGroup],
    transfer: Transfer,
    source: Sequence[KernelGroup] = (),
    run: Run | None = None,
) -> LibraryModel:
    """Returns the model with one more part, which answers for the families that were timed on the target's GPU.

    Args:
        model: A model whose parts are neural.
        target: The timings of one GPU. They replace any that the model was adapted to before on that GPU.
        transfer: The method and its settings.
        source: Timings that the model was trained on, if the method needs them.
        run: The seed, and where progress is reported.
    """
    names = sorted({group.gpu.name for group in target})
    if len(names) != 1:
        raise ModelError(f"a model is adapted to one GPU at a time, but the records are of {', '.join(names)}")
    generation = generation_of(target[0].gpu)
    has_relatives = any((each.part, each.generation) == (SPECIFIC, generation) for each in model.learned)
    if has_relatives or GENERAL not in model.parts:
        base = model.parts[SPECIFIC]
    else:
        base = model.parts[GENERAL]
        source = [group.timed_by(None) for group in source]
    part = f"adapted-{names[0]}"
    kept = [each for each in model.learned if each.part != part]
    adapted = transfer.apply(base, target, source, run)
    return LibraryModel({**model.parts, part: adapted}, [*kept, *learned_from(part, target)])


def representative_rows(group: KernelGroup, count: int, seed: int) -> np.ndarray:
    """Chooses kernels to measure, from their plans alone: the one nearest the centre of each of so many clusters."""
    random = np.random.default_rng(seed)
    features = np.nan_to_num(group.lowered.features(sorted(group.lowered.feature_names())))
    candidates = random.permutation(len(features))[:MAX_CANDIDATES]
    if count >= len(candidates):
        return np.sort(candidates)
    varying = features[candidates][:, np.ptp(features[candidates], axis=0) > 0]
    points = varying / varying.std(0)
    centres, _ = kmeans2(points, points[:count], minit="matrix")
    nearest, _ = vq(centres, points)
    return np.unique(candidates[nearest])
