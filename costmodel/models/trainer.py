"""The training loop of the neural models."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass

import numpy as np
import torch
from torch import Tensor

from costmodel.models.checkpoint import TrainingState
from costmodel.models.curves import CurvePoint, mean_top_1
from costmodel.models.errors import ModelError
from costmodel.models.examples import LIST_LENGTH, Examples
from costmodel.models.interface import Run
from costmodel.models.muon import Muon
from costmodel.models.network import Network, one_thread, seeded
from costmodel.models.objective import Objective
from costmodel.models.storage import FORMAT

DEFAULT_BATCH_SIZE = 256  # programs in a step
MIN_GPU_PROGRAMS = 250_000  # drawn over a whole run; a shorter one takes a CPU seconds, and leaves the GPU alone
MIN_STEPS = 20  # in an epoch, however small the dataset
WARM_UP_SHARE = 0.05  # of all steps
VALIDATION_BATCHES = 24
VALIDATION_LISTS = 32  # in each of those
VALIDATION_PROGRAMS = 20_000  # about as many are ranked for the curve of top-1

Penalty = Callable[[Network, np.random.Generator], Tensor]  # a term that is added to each step's loss


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How long and how fast a network is trained."""

    epochs: int
    steps: int  # in each epoch
    learning_rate: float  # at its peak
    batch_size: int = DEFAULT_BATCH_SIZE
    validate: bool = False  # keep the epoch whose members do best on their folds, and not the last
    ticket_share: float = 1.0  # Moses: the share of the weights that take steps, chosen anew in each epoch
    decay: float = 0.0  # Moses: the share that each of the other weights loses over the whole run

    @property
    def total_steps(self) -> int:
        return self.epochs * self.steps

    def rate_share(self, step: int) -> float:
        """The share of the peak learning rate at a step, which counts from 1. It rises and then falls linearly."""
        rising = step / (WARM_UP_SHARE * self.total_steps)
        falling = (1 - (step - 1) / self.total_steps) / (1 - WARM_UP_SHARE)
        return min(rising, falling)

    def decay_at(self, step: int) -> float:
        """A step's part of `decay`. It follows the learning rate, whose mean share is a half."""
        return 2 * self.rate_share(step) * self.decay / self.total_steps


def steps_in_epoch(examples: Examples, batch_size: int = DEFAULT_BATCH_SIZE) -> int:
    """As many as draw about each program once."""
    return max(MIN_STEPS, len(examples) // batch_size)


@contextmanager
def on_training_device(network: Network, recipe: Recipe) -> Iterator[None]:
    """Moves the network to the GPU for the block, if there is one and the recipe is long enough to gain from it."""
    if recipe.total_steps * recipe.batch_size >= MIN_GPU_PROGRAMS and torch.cuda.is_available():
        network.cuda()
    try:
        yield
    finally:
        network.cpu()


@one_thread()
def optimise(network: Network, examples: Examples, recipe: Recipe, run: Run, penalty: Penalty | None = None) -> int:
    """Trains the network on the device that it is on. Returns the epoch whose weights it keeps: its best or last."""
    objective = Objective(network, examples)
    optimiser = Muon(network)
    state = TrainingState(network, optimiser)
    identity = _identity(network, examples, recipe, run.seed) if run.checkpoint else ""
    if run.checkpoint and run.checkpoint.exists():
        state.resume(run.checkpoint, identity)

    for epoch in range(state.epochs_done, recipe.epochs):
        # Each epoch has generators of its own, so that a checkpoint needs no generator's state.
        random = np.random.default_rng([run.seed, epoch])
        first_step = epoch * recipe.steps + 1
        losses = []
        with _training_mode(network), seeded(hash((run.seed, epoch))):
            for step in range(first_step, first_step + recipe.steps):
                loss = objective(examples.draw_lists(recipe.batch_size // LIST_LENGTH, random))
                if penalty:
                    loss = loss + penalty(network, random)
                network.zero_grad()
                loss.backward()
                if recipe.ticket_share < 1 and step == first_step:
                    optimiser.choose_tickets(recipe.ticket_share)
                optimiser.step(step, recipe.rate_share(step) * recipe.learning_rate, recipe.decay_at(step))
                losses.append(loss.detach())
                run.progress("Training", step, recipe.total_steps)
        if not loss.isfinite():
            raise ModelError(f"training diverged in epoch {epoch + 1}; lower learning_rate from {recipe.learning_rate}")
        validation_loss = _validation_loss(objective, examples) if recipe.validate else None
        state.finish_epoch(validation_loss or 0.0)
        if run.watch:
            point = CurvePoint(
                unit="epoch",
                done=epoch + 1,
                total=recipe.epochs,
                loss=float(torch.stack(losses).mean()),
                validation_loss=validation_loss and validation_loss / VALIDATION_BATCHES,
                validation_top_1=_validation_top_1(network, examples) if recipe.validate and examples.ranked else None,
            )
            run.watch(point)
        if run.checkpoint:
            state.save(run.checkpoint, identity)

    network.load_state_dict(state.best_weights)
    return state.best_epoch


@contextmanager
def _training_mode(network: Network) -> Iterator[None]:
    """Only within the block does a user's module drop out, or update its running statistics."""
    network.train()
    try:
        yield
    finally:
        network.eval()


def _identity(network: Network, examples: Examples, recipe: Recipe, seed: int) -> str:
    """All that must be the same for a checkpoint to be resumed."""
    shapes = {name: list(tensor.shape) for name, tensor in network.state_dict().items()}
    return json.dumps([FORMAT, asdict(recipe), seed, shapes, examples.digest(), *network.identity])


@torch.no_grad()
def _validation_loss(objective: Objective, examples: Examples) -> float:
    random = np.random.default_rng(0)  # every epoch is scored on the same lists
    batches = (examples.draw_lists(VALIDATION_LISTS, random) for _ in range(VALIDATION_BATCHES))
    return sum(float(objective(lists, held_out=True)) for lists in batches)


def _validation_top_1(network: Network, examples: Examples) -> float:
    """Over a fixed sample of whole groups, each ranked by the member that has not learned from it."""
    sizes = np.diff(examples.bounds)
    shuffled = np.random.default_rng(0).permutation(len(sizes))
    groups = shuffled[: 1 + np.searchsorted(sizes[shuffled].cumsum(), VALIDATION_PROGRAMS)]
    rows = np.concatenate([np.arange(examples.bounds[group], examples.bounds[group + 1]) for group in groups])
    outputs = network.infer({name: array[rows] for name, array in examples.arrays.items()})
    log_predicted = outputs[examples.fold[rows], np.arange(len(rows))] + examples.log_estimate[rows]
    return mean_top_1(log_predicted, examples.log_latency[rows], np.cumsum([0, *sizes[groups]]))
