"""A neural cost model: an encoder of a program's structure under an ensemble of gated MLPs."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

import numpy as np

from collectors.device import Device
from collectors.progress import Progress, silent
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.analytic import corrected_estimate_us
from costmodel.models.encoder import Encoder
from costmodel.models.ensemble import Ensemble
from costmodel.models.errors import ModelError, require_counts, require_positive
from costmodel.models.examples import LIST_LENGTH, Examples
from costmodel.models.features import CONTEXT_PREFIXES, Lowered, feature_vocabulary
from costmodel.models.interface import RANKING_NOTE, CostModel, Run, fit_model
from costmodel.models.kernelwise import Kernels, KernelwiseEnsemble, has_chains
from costmodel.models.network import Network, batch_of, seeded
from costmodel.models.provenance import Provenance
from costmodel.models.storage import State
from costmodel.models.structure import Arrays, concatenate
from costmodel.models.trainer import DEFAULT_BATCH_SIZE, Recipe, on_training_device, optimise, steps_in_epoch
from costmodel.models.validation import NO_FOLD, Intervals, assign_folds, fit_intervals
from costmodel.models.weights_file import read_weights, write_weights
from costmodel.tasks.operators import Task

CALIBRATION_PROGRAMS = 50_000  # the sample from which the inputs' means and variances are taken


@dataclass(frozen=True, kw_only=True)
class EnsembleSettings:
    """The settings that every neural model has. Its encoder adds others."""

    epochs: int = 16
    learning_rate: float = 0.01
    batch_size: int = DEFAULT_BATCH_SIZE  # programs in a step
    width: int = 64
    depth: int = 3  # gated blocks
    plan_features: bool = True  # if off, only the tokens or the graph describe a schedule
    kernelwise: bool = True  # read each kernel of a chain, if the training data has chains

    def __post_init__(self) -> None:
        require_counts(epochs=self.epochs, batch_size=self.batch_size, width=self.width, depth=self.depth)
        require_positive(learning_rate=self.learning_rate)
        if self.batch_size % LIST_LENGTH:
            raise ModelError(f"batch_size is {self.batch_size}, but must be a multiple of {LIST_LENGTH}")
        for name in ("plan_features", "kernelwise"):
            if getattr(self, name) not in (True, False):
                raise ModelError(f"{name} is {getattr(self, name)!r}, but must be true or false")


class NeuralModel(CostModel):
    """Learns a correction of the analytic estimate. Each kind of neural model only names its encoder.

    It takes the fields of `EnsembleSettings` and those of its encoder as keywords, as in `Gnn(epochs=4, layers=3)`.
    """

    encoder_class: type[Encoder]

    def __init__(self, **settings: Any) -> None:
        encoder_fields = {field.name for field in fields(self.encoder_class)}
        self.encoder = self.encoder_class(**{name: settings[name] for name in settings if name in encoder_fields})
        self._settings = EnsembleSettings(**{name: settings[name] for name in settings if name not in encoder_fields})
        # Training sets these four.
        self._is_kernelwise = False
        self._feature_names: list[str] = []
        self._item_kinds: list[str] = []  # of tokens or nodes
        self._network: Network | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The keywords that make an untrained model of the same shape."""
        return asdict(self._settings) | asdict(self.encoder)

    @property
    def network(self) -> Network:
        if self._network is None:
            raise ModelError(f"this {self.kind} model has not been trained")
        return self._network

    def untrained_copy(self) -> Self:
        return type(self)(**self.settings)

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        return corrected_estimate_us(Lowered.of(task, device, schedules), self._log_correction)

    def fit(self, groups: Sequence[Group], seed: int = 0) -> None:
        fit_model(self, groups, Run(seed))

    def encode(self, lowered: Lowered) -> Arrays:
        """The network's inputs for these programs."""
        return Kernels.of(lowered).arrays(self._encode_rows) if self._is_kernelwise else self._encode_rows(lowered)

    def examples(self, groups: Sequence[Group]) -> Examples:
        """The groups as this model sees them."""
        return self._examples(groups, _lower(groups))

    def widened(self, groups: Sequence[Group], run: Run) -> tuple[Self, Examples]:
        """Returns a copy that predicts the same but has inputs for all that these groups show, and their examples."""
        wider = self.untrained_copy()
        examples = wider._prepare(groups, run, like=self)
        assert isinstance(wider.network, Ensemble) and isinstance(self.network, Ensemble)
        wider.network.inherit(self.network)
        return wider, examples

    def held_out_intervals(self, groups: Sequence[Group], examples: Examples, progress: Progress) -> Intervals:
        """Intervals from each program's prediction by the member that has not learned from it."""
        if examples.fold[0] == NO_FOLD or not self.predicts_latency:
            return {}
        return fit_intervals(groups, np.exp(self.held_out_log_times(examples, progress)))

    def held_out_log_times(self, examples: Examples, progress: Progress = silent) -> np.ndarray:
        """Each program's prediction by the member that has not learned from it. The examples must have folds."""
        corrections = self.network.infer(examples.arrays, progress)
        return corrections[examples.fold, np.arange(len(examples))] + examples.log_estimate

    def save_weights(self, folder: Path) -> State:
        sha256 = write_weights(folder, self.network)
        return {
            "settings": self.settings,
            "features": self._feature_names,
            "kinds": self._item_kinds,
            "is_kernelwise": self._is_kernelwise,
            "sha256": sha256,
        }

    @classmethod
    def load_weights(cls, folder: Path, state: State) -> Self:
        model = cls(**state["settings"])
        model._is_kernelwise = bool(state.get("is_kernelwise"))  # models of earlier releases lack the key
        model._build(state["features"], state["kinds"], seed=0)
        read_weights(folder, model.network, state.get("sha256"))
        return model

    def _train(self, groups: Sequence[Group], run: Run) -> Provenance:
        examples = self._prepare(groups, run)
        self.network.shift(float(np.median(examples.log_latency - examples.log_estimate)))
        folds = assign_folds(groups)
        recipe = Recipe(
            epochs=self._settings.epochs,
            steps=steps_in_epoch(examples, self._settings.batch_size),
            learning_rate=self._settings.learning_rate,
            batch_size=self._settings.batch_size,
            validate=folds.by == "task",
        )
        with on_training_device(self.network, recipe):
            best_epoch = optimise(self.network, examples, recipe, run)
            intervals = self.held_out_intervals(groups, examples, run.progress)
        if recipe.validate:
            note = f"Kept epoch {best_epoch} of {recipe.epochs}, chosen on the validation tasks."
        else:
            note = f"Trained for a fixed {recipe.epochs} epochs, with no validation tasks."
        return Provenance().after(groups, run.seed, f"{note} {self.note_on_intervals(groups)}", intervals)

    def note_on_intervals(self, groups: Sequence[Group]) -> str:
        return assign_folds(groups).note if self.predicts_latency else RANKING_NOTE

    def _prepare(self, groups: Sequence[Group], run: Run, like: "NeuralModel | None" = None) -> Examples:
        """Builds and calibrates a new network, and returns the groups' examples.

        It reads programs as `like` does, and has that model's inputs before any others that the groups show.
        """
        lowered = _lower(groups, run.progress)
        wants_kernels = self._settings.kernelwise and any(map(has_chains, lowered))
        self._is_kernelwise = like._is_kernelwise if like else wants_kernels
        rows = [Kernels.of(programs).lowered for programs in lowered] if self._is_kernelwise else lowered
        features = feature_vocabulary(rows)
        if not self._settings.plan_features:
            features = [name for name in features if name.startswith(CONTEXT_PREFIXES)]
        kinds = self.encoder.find_kinds(rows)
        if like:
            features = _distinct(*like._feature_names, *features)
            kinds = _distinct(*like._item_kinds, *kinds)
        self._build(features, kinds, run.seed)

        examples = self._examples(groups, lowered, run.progress)
        sample = np.random.default_rng(run.seed).permutation(len(examples))[:CALIBRATION_PROGRAMS]
        self.network.calibrate(batch_of(examples.arrays, sample))
        return examples

    def _build(self, feature_names: list[str], item_kinds: list[str], seed: int) -> None:
        """Gives the model these inputs, and a network with random weights."""
        self._feature_names = feature_names
        self._item_kinds = item_kinds
        with seeded(seed):
            self._network = self._new_network().eval()

    def _new_network(self) -> Network:
        module = self.encoder.module(self._item_kinds)
        sizes = self._settings.width, self._settings.depth
        if self._is_kernelwise:
            return KernelwiseEnsemble(len(self._feature_names), module, self.encoder.context(), *sizes)
        return Ensemble(len(self._feature_names), module, *sizes)

    def _encode_rows(self, lowered: Lowered) -> Arrays:
        return {"features": lowered.features(self._feature_names), **self.encoder.arrays(lowered, self._item_kinds)}

    def _examples(self, groups: Sequence[Group], lowered: Sequence[Lowered], progress: Progress = silent) -> Examples:
        encoded = []
        for programs in lowered:
            encoded.append(self.encode(programs))
            progress("Encoding", len(encoded), len(lowered))
        return Examples(
            arrays=concatenate(encoded),
            log_estimate=np.log(np.concatenate([programs.estimate_us() for programs in lowered])),
            log_latency=np.log(np.concatenate([group.latency_us for group in groups])),
            fold=np.concatenate(assign_folds(groups).of_programs),
            bounds=np.cumsum([0, *(programs.count for programs in lowered)]),
            ranked=groups[0].ranked,
        )

    def _log_correction(self, lowered: Lowered) -> np.ndarray:
        return self.network.infer(self.encode(lowered)).mean(0)


def _lower(groups: Sequence[Group], progress: Progress = silent) -> list[Lowered]:
    lowered = []
    for group in groups:
        lowered.append(Lowered.of(group.task, group.device, group.schedules))
        progress("Planning", len(lowered), len(groups))
    return lowered


def _distinct(*names: str) -> list[str]:
    return list(dict.fromkeys(names))
