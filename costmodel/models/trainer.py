"""The training loop of the neural models, and its checkpoints."""

import json
import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from collectors.files import replacing
from costmodel.models.examples import LIST_LENGTH, Examples
from costmodel.models.interface import FORMAT, ModelError, Run
from costmodel.models.layers import Network, one_thread
from costmodel.models.muon import Optimiser

LISTS = 16  # in a batch
FEWEST_STEPS = 20  # in an epoch, however small the dataset
WARM_UP = 0.05
VALIDATION_BATCHES = 24

Penalty = Callable[[Network, np.random.Generator], Tensor]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    epochs: int
    steps: int  # in each
    learning_rate: float
    validate: bool = False  # keep the epoch whose members do best on their folds
    ticket_share: float = 1.0  # of the weights, chosen anew in each epoch
    decay: float = 0.0  # of the others, over the whole run


def steps_in_epoch(examples: Examples) -> int:
    return max(FEWEST_STEPS, len(examples.log_latency) // (LISTS * LIST_LENGTH))


@one_thread()
def optimise(network: Network, examples: Examples, recipe: Recipe, run: Run, penalty: Penalty | None = None) -> int:
    """Leaves the network on the CPU with the weights of its best epoch, or of its last, and returns that epoch."""
    network.to("cuda" if torch.cuda.is_available() else "cpu")
    optimiser, total = Optimiser(network), recipe.epochs * recipe.steps
    weights = network.state_dict()
    best = {name: weight.clone() for name, weight in weights.items()}
    marks = torch.tensor([0, 0, np.inf], dtype=torch.float64)  # epochs done, the best of them, and its loss
    state = {"marks": marks, **optimiser.state, **_prefixed("now", weights), **_prefixed("best", best)}
    if run.checkpoint:
        shapes = {name: list(tensor.shape) for name, tensor in weights.items()}
        identity = json.dumps([FORMAT, asdict(recipe), run.seed, shapes, examples.digest()])
        _resume(run.checkpoint, identity, state)
    for epoch in range(int(marks[0]), recipe.epochs):
        random = np.random.default_rng([run.seed, epoch])  # so that a checkpoint needs no generator's state
        for number in range(epoch * recipe.steps + 1, (epoch + 1) * recipe.steps + 1):
            error = examples.error(network, examples.lists(LISTS, random))
            network.zero_grad()
            (error + penalty(network, random) if penalty else error).backward()
            if recipe.ticket_share < 1 and (number - 1) % recipe.steps == 0:
                optimiser.choose_tickets(recipe.ticket_share)
            pace = min(number / (WARM_UP * total), (1 - (number - 1) / total) / (1 - WARM_UP))
            optimiser.step(number, pace * recipe.learning_rate, 2 * pace * recipe.decay / total)
            run.progress("Training", number, total)
        if not error.isfinite():
            raise ModelError(f"training diverged in epoch {epoch + 1}; lower learning_rate from {recipe.learning_rate}")
        marks[0], score = epoch + 1, _validation_loss(network, examples) if recipe.validate else 0.0
        if score <= marks[2]:
            marks[1], marks[2] = epoch + 1, score
            for name, weight in weights.items():
                best[name].copy_(weight)
        if run.checkpoint:
            with replacing(run.checkpoint) as temporary:
                temporary.write_bytes(safetensors.torch.save(state, {"identity": identity}))
    network.load_state_dict(best)
    network.cpu()
    return int(marks[1])


def _prefixed(prefix: str, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    return {f"{prefix}.{name}": tensor for name, tensor in tensors.items()}


def _resume(path: Path, identity: str, state: dict[str, Tensor]) -> None:
    if not path.exists():
        return
    try:
        with safetensors.safe_open(path, "pt") as file:
            if (file.metadata() or {}).get("identity") != identity:
                raise ModelError("it is of other data, settings or seed")
            saved = {name: file.get_tensor(name) for name in state}
    except (safetensors.SafetensorError, ModelError) as error:
        warnings.warn(f"training starts afresh, since {path} cannot be resumed: {error}", stacklevel=2)
        return
    for name, tensor in state.items():
        tensor.copy_(saved[name])


@torch.no_grad()
def _validation_loss(network: Network, examples: Examples) -> float:
    random = np.random.default_rng(0)
    batches = (examples.lists(2 * LISTS, random) for _ in range(VALIDATION_BATCHES))
    return sum(float(examples.error(network, rows, held_out=True)) for rows in batches)
