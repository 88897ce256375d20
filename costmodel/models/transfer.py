"""From a model of some devices and a few records of another, a model of that one."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from costmodel.data.groups import Group
from costmodel.models.examples import LIST_LENGTH, Examples, batch_of, infer
from costmodel.models.interface import CostModel, ModelError, Run, fit_model, require_positive
from costmodel.models.layers import Network
from costmodel.models.neural import Mlp
from costmodel.models.trainer import LISTS, Recipe, optimise, steps_in_epoch
from costmodel.models.validation import folds

METHODS = ("finetune", "moses", "joint", "scratch", "frozen")
PHASES = 10
TARGET_SHARE = 0.5  # of the lists in joint training
SOURCE_PROGRAMS = 200  # of each source task, which is enough to keep what was learned from it


@dataclass(frozen=True, kw_only=True)
class Transfer:
    method: str = METHODS[0]
    steps: int | None = None  # by default, by the number of records
    learning_rate: float = 0.003
    ratio: float = 0.5  # Moses: the share of the weights that take gradient steps
    decay: float = 0.05  # Moses: the share that each of the others loses
    adversarial: float = 0.0  # Moses: the weight of the term that hides the device

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ModelError(f"unknown method {self.method!r}; the methods are {', '.join(METHODS)}")
        require_positive(learning_rate=self.learning_rate, steps=1 if self.steps is None else self.steps)
        if not (0 < self.ratio <= 1 and 0 <= self.decay < 1 and self.adversarial >= 0):
            raise ModelError("ratio must be above 0 and up to 1, decay from 0 to under 1, and adversarial 0 or more")

    @property
    def needs_source(self) -> bool:
        return self.method == "joint" or (self.method == "moses" and self.adversarial > 0)

    def apply(
        self, model: CostModel, target: Sequence[Group], source: Sequence[Group] = (), run: Run | None = None
    ) -> CostModel:
        """Leaves `model` as it is. `source` holds records that it was trained on."""
        run = run or Run()
        if self.method == "frozen":
            return model
        model = require_neural(model)
        if self.method == "scratch":
            return fit_model(replace(model), target, run)
        if not target or (self.needs_source and not source):
            raise ModelError(f"{self.method} has no records of the {'source' if target else 'new'} device")
        random = np.random.default_rng(run.seed)
        source = [g.only(random.permutation(len(g.schedules))[:SOURCE_PROGRAMS]) for g in source if self.needs_source]
        adapted, examples = model.widened([*target, *source] if self.method == "joint" else target, run)
        own = adapted.examples(target) if self.method == "joint" else examples
        if self.method == "joint":
            examples.chances = np.repeat(
                [TARGET_SHARE / len(target), (1 - TARGET_SHARE) / len(source)], [len(target), len(source)]
            )
            examples.fold[: len(own.fold)] = own.fold
        else:
            recentre(adapted.network, own)
        steps = max(1, self.steps // PHASES) if self.steps else steps_in_epoch(own)
        recipe = replace(self.recipe(PHASES, steps), validate=folds(target).by == "task" and self.method != "joint")
        adversary = (
            Adversary(adapted.examples(source), own, self.adversarial) if source and self.method == "moses" else None
        )
        optimise(adapted.network, examples, recipe, run, adversary)
        note = f"Adapted by {self.method}. {folds(target).note}"
        adapted.provenance = model.provenance.after([*target, *source], run.seed, note, adapted.calibrated(target, own))
        return adapted

    def recipe(self, phases: int, steps: int) -> Recipe:
        recipe = Recipe(epochs=phases, steps=steps, learning_rate=self.learning_rate)
        return replace(recipe, ticket_share=self.ratio, decay=self.decay) if self.method == "moses" else recipe


def require_neural(model: CostModel) -> Mlp:
    if not isinstance(model, Mlp):
        raise ModelError(f"only the mlp, the transformer and the gnn can be adapted, not the {model.kind} model")
    return model


def recentre(network: Network, examples: Examples) -> None:
    """A device that is slower throughout needs one number changed, and no step should be spent on that."""
    errors = examples.log_latency - examples.log_estimate - infer(network, examples.arrays).mean(0)
    with torch.no_grad():
        network.head.bias.add_(float(np.median(errors)))


class Adversary:
    """A classifier learns the device from the last hidden states, and the network is pushed to confuse it."""

    def __init__(self, source: Examples, target: Examples, weight: float) -> None:
        self._sides, self._weight = (source, target), weight
        self._classifier: Tensor | None = None

    def __call__(self, network: Network, random: np.random.Generator) -> Tensor:
        device, count = network.head.bias.device, LISTS * LIST_LENGTH // 4
        batches = (batch_of(side.arrays, random.integers(len(side.fold), size=count), device) for side in self._sides)
        states = torch.cat([network.hidden(batch) for batch in batches], 1)
        states = nn.functional.pad(nn.functional.layer_norm(states, states.shape[-1:]), (0, 1), value=1)
        sides = torch.arange(2 * count, device=device).ge(count).float().expand(states.shape[:2])[..., None]
        if self._classifier is None:
            self._classifier = states.new_zeros(len(states), states.shape[-1], 1)
        with torch.no_grad():  # a step of logistic regression
            self._classifier -= 0.1 * states.mT @ ((states @ self._classifier).sigmoid() - sides) / count
        guesses = states @ self._classifier
        return self._weight * nn.functional.binary_cross_entropy_with_logits(guesses, torch.full_like(guesses, 0.5))
