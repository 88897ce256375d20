"""The file of a neural model's weights, and the checks that it is the one that was saved."""

import hashlib
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from collectors.files import replacing
from costmodel.models.ensemble import Ensemble
from costmodel.models.errors import ModelError
from costmodel.models.storage import DESCRIPTION_FILE, read_description

WEIGHTS_FILE = "weights.safetensors"
SECTOR_WEIGHTS = 128  # in 512 bytes, the least that a disk or an interrupted copy leaves as zeros
MOSES_NOTE = "Adapted by moses"


def serialised(tensors: dict[str, Tensor], metadata: dict[str, str] | None = None) -> bytes:
    """The format takes no tensors that share memory, as tied weights do."""
    copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()}
    return safetensors.torch.save(copies, metadata)


def write_weights(folder: Path, network: nn.Module) -> str:
    """Returns the file's checksum."""
    contents = serialised(network.state_dict())
    with replacing(folder / WEIGHTS_FILE) as temporary:
        temporary.write_bytes(contents)
    return hashlib.sha256(contents).hexdigest()


def read_weights(folder: Path, network: nn.Module, sha256: str | None) -> None:
    """Loads the weights into the network. The first release stored no checksum, so its weights are inspected."""
    contents = (folder / WEIGHTS_FILE).read_bytes()
    if sha256 not in (None, hashlib.sha256(contents).hexdigest()):
        raise ModelError(f"{WEIGHTS_FILE} is damaged, or is not the file that {DESCRIPTION_FILE} describes")
    try:
        network.load_state_dict(safetensors.torch.load(contents))
    except (safetensors.SafetensorError, RuntimeError) as error:
        raise ModelError(f"{WEIGHTS_FILE} is damaged, or of another model: {error}") from None
    if sha256 is not None or not isinstance(network, Ensemble):
        return
    if _looks_damaged(network, read_description(folder).provenance.note.startswith(MOSES_NOTE)):
        raise ModelError(f"{WEIGHTS_FILE} is damaged: it has zeros or NaNs where training leaves none")


def _looks_damaged(network: Ensemble, decayed: bool) -> bool:
    """`decayed` says that Moses may have shrunk any of the weights to zero."""
    if not all(tensor.isfinite().all() for tensor in network.state_dict().values()):
        return True
    # The means come last but one in the file, and include those of a device's sizes.
    if not network.standardise.mean.any():
        return True
    # These start random and never grow, unlike the matrices that take new inputs in a transfer.
    dense = [weight for weight in network.blocks.parameters() if weight.numel() >= SECTOR_WEIGHTS]
    dense = [weight for weight in dense if weight.shape[-2] > 1]  # a bias starts as zeros
    return not decayed and any(map(_has_zeroed_sector, dense))


def _has_zeroed_sector(weight: Tensor) -> bool:
    nonzero_so_far = torch.cat([torch.zeros(1), (weight.flatten() != 0).cumsum(0)])
    return bool((nonzero_so_far[SECTOR_WEIGHTS:] == nonzero_so_far[:-SECTOR_WEIGHTS]).any())
