"""The MLP, and through it what all the neural models share: encoding, prediction and storage."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.torch
import torch

from collectors.files import replacing
from collectors.progress import Progress
from costmodel.data.groups import Group
from costmodel.models.features import Lowered, feature_vocabulary
from costmodel.models.interface import CostModel, ModelError, require_positive
from costmodel.models.layers import Encoder, Network
from costmodel.models.optimisation import Examples, infer, optimise
from costmodel.models.structure import Arrays, concatenate

WEIGHTS_FILE = "weights.safetensors"


@dataclass(eq=False)
class Mlp(CostModel):
    kind = "mlp"
    epochs: int = 30
    learning_rate: float = 3e-3
    width: int = 128
    depth: int = 3

    def __post_init__(self) -> None:
        require_positive(**asdict(self))
        self._names: list[str] = []
        self._kinds: list[str] = []  # of tokens or nodes

    def _encoder(self) -> Encoder:
        return Encoder()

    def _find_kinds(self, lowered: Sequence[Lowered]) -> list[str]:
        return []

    def _encode(self, lowered: Lowered) -> Arrays:
        return {"features": lowered.features(self._names)}

    def _fit(self, train: Sequence[Group], validation: Sequence[Group], seed: int, progress: Progress) -> str:
        lowered = _lower(train, progress)
        self._names, self._kinds = feature_vocabulary(lowered), self._find_kinds(lowered)
        examples = self._examples(train, lowered)
        del lowered
        held_out = self._examples(validation, _lower(validation, progress)) if validation else None
        with torch.random.fork_rng([]):
            torch.manual_seed(seed)
            self._network = self._new_network()
        kept = optimise(self._network, examples, held_out, self.epochs, self.learning_rate, seed, progress)
        if validation:
            return f"Kept epoch {kept} of {self.epochs}, chosen on the validation tasks."
        return f"Trained for a fixed {self.epochs} epochs, with no validation tasks."

    def _examples(self, groups: Sequence[Group], lowered: Sequence[Lowered]) -> Examples:
        return Examples(
            arrays=concatenate([self._encode(programs) for programs in lowered]),
            log_estimate=np.log(np.concatenate([programs.estimate_us() for programs in lowered])),
            log_latency=np.log(np.concatenate([group.latency_us for group in groups])),
            bounds=np.cumsum([0, *(programs.count for programs in lowered)]),
        )

    def _new_network(self) -> Network:
        return Network(len(self._names), self._encoder(), self.width, self.depth)

    def _correction(self, lowered: Lowered) -> np.ndarray:
        return infer(self._network, self._encode(lowered))

    def _save(self, folder: Path) -> dict[str, Any]:
        with replacing(folder / WEIGHTS_FILE) as temporary:
            temporary.write_bytes(safetensors.torch.save(self._network.state_dict()))
        return {"settings": asdict(self), "features": self._names, "kinds": self._kinds}

    @classmethod
    def restore(cls, folder: Path, description: dict[str, Any]) -> "Mlp":
        model = cls(**description["settings"])
        model._names, model._kinds = description["features"], description["kinds"]
        with torch.random.fork_rng([]):  # loading a model must not move the caller's random numbers
            model._network = model._new_network()
        try:
            model._network.load_state_dict(safetensors.torch.load_file(folder / WEIGHTS_FILE))
        except (safetensors.SafetensorError, RuntimeError) as error:
            raise ModelError(f"{WEIGHTS_FILE} is damaged, or of another model: {error}") from None
        return model


def _lower(groups: Sequence[Group], progress: Progress) -> list[Lowered]:
    lowered = []
    for group in groups:
        lowered.append(Lowered.of(group.task, group.device, group.schedules))
        progress("Planning", len(lowered), len(groups))
    return lowered
