"""Adapts a trained neural model to another device, from a few records of that device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from costmodel.data.groups import Group
from costmodel.models.blend import Blend
from costmodel.models.curves import CurvePoint
from costmodel.models.errors import ModelError, require_counts, require_positive
from costmodel.models.examples import Examples
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.metrics import Scored
from costmodel.models.network import Network, batch_of
from costmodel.models.neural import NeuralModel
from costmodel.models.trainer import Recipe, on_training_device, optimise, steps_in_epoch
from costmodel.models.validation import assign_folds

METHODS = ("finetune", "moses", "joint", "scratch", "frozen")
PHASES = 10  # the epochs of a transfer; Moses chooses its tickets anew in each
TARGET_SHARE = 0.5  # of the lists in joint training
MAX_SOURCE_PROGRAMS = 200  # of each source task, which is enough to keep what was learned from it
ADVERSARY_PROGRAMS = 64  # of each side, in a step
ADVERSARY_LEARNING_RATE = 0.1
# A transfer is kept if its rank error is at most this share of a new model's. Validation flatters it, since it knows
# the tasks from its own device, and a sample hardly shows the wrong favourites that it brings from there.
MAX_ERROR_SHARE = 0.9
MIN_PROGRAMS_TO_JUDGE = 200  # with fewer, the transfer is kept
MIN_RANKED_PROGRAMS = 3  # of a task whose order is judged


@dataclass(frozen=True, kw_only=True)
class Transfer:
    """A method of transfer and its settings. docs/transfer.md describes the methods."""

    method: str = "finetune"
    steps: int | None = None  # in all; by default a pass over the records in each phase
    learning_rate: float = 0.003
    ratio: float = 0.5  # Moses: the share of the weights that take gradient steps
    decay: float = 0.05  # Moses: the share that each of the others loses
    adversarial: float = 0.0  # Moses: the weight of the term that hides the device

    def __post_init__(self) -> None:
        if self.method not in METHODS:
            raise ModelError(f"unknown method {self.method!r}; the methods are {', '.join(METHODS)}")
        require_positive(learning_rate=self.learning_rate)
        if self.steps is not None:
            require_counts(steps=self.steps)
        if not (0 < self.ratio <= 1 and 0 <= self.decay < 1 and self.adversarial >= 0):
            raise ModelError("ratio must be above 0 and up to 1, decay from 0 to under 1, and adversarial 0 or more")

    @property
    def needs_source(self) -> bool:
        """Whether the method also trains on records that the model has already learned from."""
        return self.method == "joint" or (self.method == "moses" and self.adversarial > 0)

    def apply(
        self, model: CostModel, target: Sequence[Group], source: Sequence[Group] = (), run: Run | None = None
    ) -> CostModel:
        """Returns an adapted model, and leaves `model` as it is.

        Args:
            model: A trained neural model.
            target: The records of the new device.
            source: Records that `model` was trained on, if the method needs them.
            run: The seed, and where progress is reported.
        """
        run = run or Run()
        if self.method == "frozen":
            return model
        neural = require_neural(model)
        if self.method == "scratch":
            return fit_model(neural.untrained_copy(), target, run)
        if not target:
            raise ModelError(f"{self.method} has no records of the new device")
        if self.needs_source and not source:
            raise ModelError(f"{self.method} has no records of the source device")

        source = _sampled(source, run.seed) if self.needs_source else []
        if self.method == "joint":
            adapted, target_examples = self._train_jointly(neural, target, source, run)
        else:
            adapted, target_examples = self._fine_tune(neural, target, source, run)
        note = f"Adapted by {self.method}. {adapted.note_on_intervals(target)}"
        intervals = adapted.held_out_intervals(target, target_examples, run.progress)
        adapted.provenance = model.provenance.after([*target, *source], run.seed, note, intervals)
        return adapted

    def apply_unless_it_harms(
        self, model: CostModel, target: Sequence[Group], source: Sequence[Group] = (), run: Run | None = None
    ) -> CostModel:
        """As `apply`, but returns a model trained from scratch unless the transfer clearly ranks the target better."""
        run = run or Run()
        adapted = self.apply(model, target, source, run)
        if sum(len(group.schedules) for group in target) < MIN_PROGRAMS_TO_JUDGE:
            return adapted
        points: list[CurvePoint] = []
        fresh = replace(self, method="scratch").apply(model, target, run=replace(run, watch=points.append))
        adapted_error, fresh_error = (_held_out_rank_error(require_neural(each), target) for each in (adapted, fresh))
        if np.isnan(fresh_error) or adapted_error <= MAX_ERROR_SHARE * fresh_error:
            return adapted
        if run.watch:  # the curves are to be those of the model that is kept
            for point in points:
                run.watch(point)
        note = (
            f"Trained from scratch, since {self.method} ranked held-out programs hardly better, or worse: a rank "
            f"correlation of {1 - adapted_error:.2f} against {1 - fresh_error:.2f}. {fresh.provenance.note}"
        )
        fresh.provenance = replace(fresh.provenance, note=note)
        return fresh

    def recipe(self, phases: int, steps: int) -> Recipe:
        """The recipe for so many phases of so many steps."""
        recipe = Recipe(epochs=phases, steps=steps, learning_rate=self.learning_rate)
        if self.method == "moses":
            return replace(recipe, ticket_share=self.ratio, decay=self.decay)
        return recipe

    def _train_jointly(
        self, model: NeuralModel, target: Sequence[Group], source: Sequence[Group], run: Run
    ) -> tuple[NeuralModel, Examples]:
        """Returns a copy that is trained on both devices' records, and the target's examples."""
        adapted, examples = model.widened([*target, *source], run)
        target_examples = adapted.examples(target)
        target_weights = np.full(len(target), TARGET_SHARE / len(target))
        source_weights = np.full(len(source), (1 - TARGET_SHARE) / len(source))
        examples = replace(
            examples,
            group_weights=np.concatenate([target_weights, source_weights]),
            # The intervals come from the target's own folds, so training must hold out the same programs.
            fold=np.concatenate([target_examples.fold, examples.fold[len(target_examples) :]]),
        )
        recipe = self._recipe_for(target_examples)
        with on_training_device(adapted.network, recipe):
            optimise(adapted.network, examples, recipe, run)
        return adapted, target_examples

    def _fine_tune(
        self, model: NeuralModel, target: Sequence[Group], source: Sequence[Group], run: Run
    ) -> tuple[NeuralModel, Examples]:
        """Returns a copy that is trained on the target's records, and their examples."""
        adapted, examples = model.widened(target, run)
        recipe = replace(self._recipe_for(examples), validate=assign_folds(target).by == "task")
        adversary = Adversary(adapted.examples(source), examples, self.adversarial) if source else None
        with on_training_device(adapted.network, recipe):
            recentre(adapted.network, examples)
            optimise(adapted.network, examples, recipe, run, adversary)
        return adapted, examples

    def _recipe_for(self, target_examples: Examples) -> Recipe:
        if self.steps is None:
            return self.recipe(PHASES, steps_in_epoch(target_examples))
        return self.recipe(PHASES, max(1, self.steps // PHASES))


def require_neural(model: CostModel) -> NeuralModel:
    if isinstance(model, Blend):
        return model.neural_member()
    if not isinstance(model, NeuralModel):
        raise ModelError(f"only the mlp, the transformer and the gnn can be adapted, not the {model.kind} model")
    return model


def recentre(network: Network, examples: Examples) -> None:
    """Shifts the network's output so that its median error is 0.

    A device that is slower throughout needs only this one number changed, and no step should be spent on that.
    """
    errors = examples.log_latency - examples.log_estimate - network.infer(examples.arrays).mean(0)
    network.shift(float(np.median(errors)))


def _held_out_rank_error(model: NeuralModel, target: Sequence[Group]) -> float:
    """1 less the tasks' mean rank correlation, each by the member that has not learned from it. NaN if none has one."""
    examples = model.examples(target)
    predictions = np.split(np.exp(model.held_out_log_times(examples)), examples.bounds[1:-1])
    correlations = [
        Scored(group, predicted_us).rank_correlation()
        for group, predicted_us in zip(target, predictions, strict=True)
        if len(predicted_us) >= MIN_RANKED_PROGRAMS
    ]
    return 1 - float(pd.Series(correlations, dtype=float).mean())


def _sampled(source: Sequence[Group], seed: int) -> list[Group]:
    random = np.random.default_rng(seed)
    return [group.only(random.permutation(len(group.schedules))[:MAX_SOURCE_PROGRAMS]) for group in source]


class Adversary:
    """Moses's adversarial term.

    For each member, a logistic classifier learns to tell the two devices from the last hidden states. The term is
    least where the classifier cannot tell.
    """

    def __init__(self, source: Examples, target: Examples, weight: float) -> None:
        self._source = source
        self._target = target
        self._weight = weight
        self._classifier: Tensor | None = None  # `[member, width + 1, 1]`, made once the states' shape is known

    def __call__(self, network: Network, random: np.random.Generator) -> Tensor:
        states = torch.cat([_hidden_states(network, side, random) for side in (self._source, self._target)], 1)
        states = nn.functional.layer_norm(states, states.shape[-1:])
        states = nn.functional.pad(states, (0, 1), value=1)  # for the classifier's bias
        if self._classifier is None:
            self._classifier = states.new_zeros(len(states), states.shape[-1], 1)

        with torch.no_grad():  # a step of logistic regression
            is_target = torch.arange(2 * ADVERSARY_PROGRAMS, device=network.device) >= ADVERSARY_PROGRAMS
            residuals = (states @ self._classifier).sigmoid() - is_target.float()[:, None]
            self._classifier -= ADVERSARY_LEARNING_RATE * states.mT @ residuals / ADVERSARY_PROGRAMS
        logits = states @ self._classifier
        return self._weight * nn.functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, 0.5))


def _hidden_states(network: Network, examples: Examples, random: np.random.Generator) -> Tensor:
    rows = random.integers(len(examples), size=ADVERSARY_PROGRAMS)
    return network.hidden(batch_of(examples.arrays, rows, network.device))
