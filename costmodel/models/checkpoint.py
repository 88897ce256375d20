"""All that an interrupted training needs in order to go on, and the file that holds it."""

import hashlib
import math
import warnings
from pathlib import Path

import safetensors
import torch
from torch import Tensor, nn

from collectors.files import replacing
from costmodel.models.errors import ModelError
from costmodel.models.muon import Muon
from costmodel.models.weights_file import serialised


class TrainingState:
    """The weights and the optimiser's moments after the last epoch, and the weights of the best epoch so far."""

    def __init__(self, network: nn.Module, optimiser: Muon) -> None:
        self._weights = network.state_dict()  # these share the network's memory, so they are always current
        self._moments = optimiser.moments
        self.epochs_done = 0
        self.best_epoch = 0
        self.best_loss = math.inf
        self.best_weights = {name: weight.clone() for name, weight in self._weights.items()}

    def finish_epoch(self, validation_loss: float) -> None:
        """Of epochs with equal losses, the last counts as the best."""
        self.epochs_done += 1
        if validation_loss <= self.best_loss:
            self.best_epoch = self.epochs_done
            self.best_loss = validation_loss
            for name, weight in self._weights.items():
                self.best_weights[name].copy_(weight)

    def save(self, path: Path, identity: str) -> None:
        """`identity` stands for the data, the settings and the seed."""
        marks = torch.tensor([self.epochs_done, self.best_epoch, self.best_loss], dtype=torch.float64)
        tensors = {"marks": marks, **self._tensors()}
        with replacing(path) as temporary:
            temporary.write_bytes(serialised(tensors, {"identity": identity, "sha256": _sha256(tensors)}))

    def resume(self, path: Path, identity: str) -> None:
        """Takes on the saved state. If the file is damaged or of another identity, it warns and changes nothing."""
        tensors = self._tensors()
        try:
            with safetensors.safe_open(path, "pt") as file:
                metadata = file.metadata() or {}
                if metadata.get("identity") != identity:
                    raise ModelError("it is of other data, settings or seed")
                saved = {name: file.get_tensor(name) for name in ("marks", *tensors)}
            if metadata.get("sha256") not in (None, _sha256(saved)):  # the first release stored none
                raise ModelError("it is damaged")
        except (safetensors.SafetensorError, ModelError) as error:
            warnings.warn(f"training starts afresh, since {path} cannot be resumed: {error}", stacklevel=2)
            return
        for name, tensor in tensors.items():
            tensor.copy_(saved[name])
        epochs_done, best_epoch, self.best_loss = saved["marks"].tolist()
        self.epochs_done = int(epochs_done)
        self.best_epoch = int(best_epoch)

    def _tensors(self) -> dict[str, Tensor]:
        current = {f"now.{name}": weight for name, weight in self._weights.items()}
        best = {f"best.{name}": weight for name, weight in self.best_weights.items()}
        return self._moments | current | best


def _sha256(tensors: dict[str, Tensor]) -> str:
    return hashlib.sha256(serialised(tensors)).hexdigest()
