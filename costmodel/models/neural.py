"""The MLP, and through it what all the neural models share: encoding, training, prediction and storage."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
import safetensors.torch
import torch

from collectors.files import replacing
from collectors.progress import Progress, silent
from costmodel.data.groups import Group
from costmodel.models.analytic import Analytic
from costmodel.models.examples import Examples, batch_of, infer
from costmodel.models.features import Lowered, feature_vocabulary
from costmodel.models.interface import ModelError, Provenance, Run, require_positive
from costmodel.models.layers import Encoder, Network
from costmodel.models.structure import Arrays, concatenate
from costmodel.models.trainer import Recipe, optimise, steps_in_epoch
from costmodel.models.validation import Intervals, calibrate, folds

WEIGHTS_FILE = "weights.safetensors"
CALIBRATION_ROWS = 50_000
SETTING_FEATURES = ("task.", "device.", "family.")


@dataclass(eq=False)
class Mlp(Analytic):
    kind = "mlp"
    provenance = Provenance()
    epochs: int = 16
    learning_rate: float = 0.01
    width: int = 64
    depth: int = 3
    plan_features: bool = True  # off, only the tokens or the graph describe a program

    def __post_init__(self) -> None:
        require_positive(**{name: value for name, value in asdict(self).items() if name != "plan_features"})
        self._names: list[str] = []
        self._kinds: list[str] = []  # of tokens or nodes
        self.network: Network

    def _encoder(self) -> Encoder:
        return Encoder()

    def _find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return []

    def _encode(self, lowered: Lowered) -> Arrays:
        return {"features": lowered.features(self._names)}

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        model, examples = replace(self).widened(groups, run)
        self._names, self._kinds, self.network = model._names, model._kinds, model.network
        torch.nn.init.constant_(self.network.head.bias, float(np.median(examples.log_latency - examples.log_estimate)))
        plan = folds(groups)
        recipe = Recipe(
            epochs=self.epochs,
            steps=steps_in_epoch(examples),
            learning_rate=self.learning_rate,
            validate=plan.by == "task",
        )
        kept = optimise(self.network, examples, recipe, run)
        length = (
            f"Kept epoch {kept} of {self.epochs}, chosen on the validation tasks."
            if recipe.validate
            else f"Trained for a fixed {self.epochs} epochs, with no validation tasks."
        )
        return Provenance().after(groups, run.seed, f"{length} {plan.note}", self.calibrated(groups, examples))

    def widened(self, groups: Sequence[Group], run: Run) -> tuple[Self, Examples]:
        """A copy that has inputs for all that these groups show, and the groups as it sees them."""
        lowered, model = _lower(groups, run.progress), replace(self)
        names = [
            name for name in feature_vocabulary(lowered) if self.plan_features or name.startswith(SETTING_FEATURES)
        ]
        model._names = list(dict.fromkeys([*self._names, *names]))
        model._kinds = list(dict.fromkeys([*self._kinds, *self._find_kinds(lowered)]))
        examples = model.examples(groups, lowered)
        model.network = model._new_network(run.seed)
        sample = np.random.default_rng(run.seed).permutation(len(examples.fold))[:CALIBRATION_ROWS]
        model.network.calibrate(batch_of(examples.arrays, sample))
        if self._names:
            model.network.inherit(self.network)
        return model, examples

    def examples(self, groups: Sequence[Group], lowered: Sequence[Lowered] = ()) -> Examples:
        lowered = lowered or _lower(groups)
        return Examples(
            arrays=concatenate([self._encode(programs) for programs in lowered]),
            log_estimate=np.log(np.concatenate([programs.estimate_us() for programs in lowered])),
            log_latency=np.log(np.concatenate([group.latency_us for group in groups])),
            fold=np.concatenate(folds(groups).of_rows),
            bounds=np.cumsum([0, *(programs.count for programs in lowered)]),
        )

    def calibrated(self, groups: Sequence[Group], examples: Examples) -> Intervals:
        """From each program's prediction by the member that has not learned from it."""
        if examples.fold[0] < 0:
            return {}
        unseen = np.take_along_axis(infer(self.network, examples.arrays), examples.fold[None], 0)[0]
        return calibrate(groups, [np.exp(unseen + examples.log_estimate)])

    def _new_network(self, seed: int = 0) -> Network:
        with torch.random.fork_rng([]):  # a model must not move the caller's random numbers
            torch.default_generator.manual_seed(seed)
            return Network(len(self._names), self._encoder(), self.width, self.depth)

    def _correction(self, lowered: Lowered) -> np.ndarray:
        if not self._names:
            raise ModelError(f"this {self.kind} model has not been trained")
        return infer(self.network, self._encode(lowered)).mean(0)

    def save_weights(self, folder: Path) -> dict[str, Any]:
        with replacing(folder / WEIGHTS_FILE) as temporary:
            temporary.write_bytes(safetensors.torch.save(self.network.state_dict()))
        return {"settings": asdict(self), "features": self._names, "kinds": self._kinds}

    @classmethod
    def load_weights(cls, folder: Path, state: dict[str, Any]) -> "Mlp":
        model = cls(**state["settings"])
        model._names, model._kinds = state["features"], state["kinds"]
        model.network = model._new_network()
        try:
            model.network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS_FILE))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise ModelError(f"{WEIGHTS_FILE} is damaged, or of another model: {error}") from None
        return model


def _lower(groups: Sequence[Group], progress: Progress = silent) -> list[Lowered]:
    lowered = []
    for group in groups:
        lowered.append(Lowered.of(group.task, group.device, group.schedules))
        progress("Planning", len(lowered), len(groups))
    return lowered
