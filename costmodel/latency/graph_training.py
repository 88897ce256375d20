"""Trains the graph model through the sum: only a whole network's time is known, and no launch's."""

import math
import uuid
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from collectors.errors import DatasetError
from collectors.progress import Progress, silent
from costmodel.latency.graph_model import MEMBERS, GraphModel, GraphSettings, gpu_word
from costmodel.latency.graph_network import UNKNOWN_WORD, GraphNetwork, Nodes
from costmodel.latency.timed.networks import TimedNetwork
from costmodel.models.network import one_thread, seeded
from costmodel.models.provenance import Provenance
from costmodel.models.trainer import Recipe
from costmodel.models.validation import COVERAGE

NETWORKS_PER_STEP = 24
MIN_ARCHITECTURES = 2  # that have a word, or it would only name one of them
HIDDEN_GPU_SHARE = 0.3  # of the networks of a step, so that it learns what to say of a GPU that it has not seen
QUADRATIC_ERROR = 0.03  # the loss is linear in a larger logarithmic error, since the tables have outliers
WEIGHT_DECAY = 0.05


@one_thread()
def train_graph_model(
    networks: Sequence[TimedNetwork], settings: GraphSettings, seed: int = 0, progress: Progress = silent
) -> GraphModel:
    """Each member leaves out a share of the architectures, and its errors on those set the interval."""
    architectures = sorted({network.timing.architecture for network in networks})
    if len(architectures) < MEMBERS:
        raise DatasetError(f"the graph model needs networks of {MEMBERS} architectures, and has {len(architectures)}")
    with seeded(seed):
        model = GraphModel(settings, _vocabulary(networks))
        fold_of = dict(zip(architectures, (torch.randperm(len(architectures)) % MEMBERS).tolist(), strict=True))
        folds = np.array([fold_of[network.timing.architecture] for network in networks])
        graphs = [model.nodes(network.planned) for network in networks]
        times_us = torch.tensor([(network.timing.measured_us, network.idle_us) for network in networks]).float()
        errors = []
        for number, member in enumerate(model.members):
            assert isinstance(member, GraphNetwork)
            own, left_out = np.flatnonzero(folds != number), np.flatnonzero(folds == number)

            def report(epoch: int, number: int = number) -> None:
                progress("Epochs", number * settings.epochs + epoch, MEMBERS * settings.epochs)

            _fit(member, [graphs[row] for row in own], times_us[own], settings, report)
            with torch.no_grad():
                nodes = Nodes.joined([graphs[row] for row in left_out])
                errors.append(_log_errors(nodes, member(nodes), times_us[left_out]))
    model.spread = math.exp(torch.cat(errors).abs().quantile(COVERAGE))
    model.new_gpu_shift = _new_gpu_shift(model, networks)
    devices = {network.timing.gpu.name: network.timing.gpu.device.json for network in networks}
    model.provenance = Provenance(
        id=uuid.uuid4().hex, tasks=architectures, devices=devices, programs=len(networks), seed=seed
    )
    return model


def _new_gpu_shift(model: GraphModel, networks: Sequence[TimedNetwork]) -> float:
    """The shift that takes the timed GPUs' overall speed out of the corrections.

    A card that boosts beyond its specifications, or is held back by its power limit, says nothing of the next one.
    So a new GPU gets only what sets one launch apart from another, and a typical network keeps its planned total.
    """
    log_ratios = defaultdict(list)
    for network in networks:
        planned = network.planned
        corrected_us = model.times_us(replace(planned, gpu=replace(planned.gpu, name="unseen")))[0]
        counts = planned.graph.counts
        log_ratios[planned.gpu.name].append(math.log(counts @ planned.times.estimate_us / (counts @ corrected_us)))
    return float(np.mean([np.median(own) for own in log_ratios.values()]))


def _vocabulary(networks: Sequence[TimedNetwork]) -> list[str]:
    architectures = defaultdict(set)
    for network in networks:
        for word in {gpu_word(network.timing.gpu)}.union(*network.planned.graph.words):
            architectures[word].add(network.timing.architecture)
    return sorted(word for word, having in architectures.items() if len(having) >= MIN_ARCHITECTURES)


def _fit(
    member: GraphNetwork, graphs: list[Nodes], times_us: Tensor, settings: GraphSettings, report: Callable[[int], None]
) -> None:
    member.standardise.calibrate(torch.cat([graph.values for graph in graphs]))
    optimiser = torch.optim.AdamW(member.parameters(), settings.learning_rate, weight_decay=WEIGHT_DECAY, fused=True)
    steps = math.ceil(len(graphs) / NETWORKS_PER_STEP)
    recipe = Recipe(epochs=settings.epochs, steps=steps, learning_rate=settings.learning_rate)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimiser, lambda done: recipe.rate_share(done + 1))
    for epoch in range(settings.epochs):
        for rows in torch.randperm(len(graphs)).split(NETWORKS_PER_STEP):
            nodes = Nodes.joined([graphs[row] for row in rows.tolist()])
            hidden = torch.rand(len(rows)) < HIDDEN_GPU_SHARE
            nodes.words[hidden[nodes.network], -1] = UNKNOWN_WORD
            log_factors = member(nodes)
            errors = _log_errors(nodes, log_factors, times_us[rows])
            loss = torch.nn.functional.smooth_l1_loss(errors, torch.zeros_like(errors), beta=QUADRATIC_ERROR)
            # A launch that is too short to show in any total keeps its estimate.
            loss = loss + settings.shrinkage * log_factors.square().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
        report(epoch + 1)


def _log_errors(nodes: Nodes, log_factors: Tensor, times_us: Tensor) -> Tensor:
    measured_us, idle_us = times_us.T
    total_us = idle_us.index_add(0, nodes.network, nodes.counts * nodes.scaled_us(log_factors))
    return (total_us / measured_us).log()
