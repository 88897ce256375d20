"""Models by name or by folder. Each kind is imported only when asked for, because torch takes seconds to load."""

import importlib
import json
import os
from functools import cache
from pathlib import Path
from typing import Any

from collectors.device import Device
from collectors.errors import DeviceError
from collectors.files import cache_folder
from collectors.targets import LOCAL_NAME, find_targets
from costmodel.models.analytic import Analytic
from costmodel.models.interface import DESCRIPTION_FILE, FORMAT, CostModel, ModelError, Provenance
from costmodel.shipped import shipped

CLASSES = {
    "analytic": ("analytic", "Analytic"),
    "trees": ("trees", "Trees"),
    "mlp": ("neural", "Mlp"),
    "transformer": ("transformer", "Transformer"),
    "gnn": ("gnn", "Gnn"),
}
DEFAULT_MODEL = "transformer"
SHIPPED_FOR = {"cuda": "gpu", "cpu": "cpu"}

ModelLike = CostModel | str | os.PathLike[str]


def model_class(kind: str) -> type[CostModel]:
    if kind not in CLASSES:
        raise ModelError(f"unknown model {kind!r}; the models are {', '.join(CLASSES)}")
    module, name = CLASSES[kind]
    return getattr(importlib.import_module(f"costmodel.models.{module}"), name)


def _saved_class(kind: str) -> type[CostModel]:
    """One of ours, or a user's from an installed module. Nothing but a cost model is ever called."""
    module, _, name = kind.rpartition(".")
    if not module:
        return model_class(kind)
    try:
        found = getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"its class {kind} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, CostModel)):
        raise ModelError(f"{kind} is not a subclass of costmodel.CostModel")
    return found


def load_model(model: ModelLike, device_kind: str = "cuda") -> CostModel:
    """A saved model's folder, or the name of one shipped for that kind of device: `cuda` or `cpu`."""
    if device_kind not in SHIPPED_FOR:
        raise ModelError(f"device_kind is {device_kind!r}, but must be {' or '.join(SHIPPED_FOR)}")
    if isinstance(model, CostModel):
        return model
    folder = _folder(model, device_kind)
    if folder is None:
        return Analytic()
    return _restore(folder.resolve(), provenance_of(model, device_kind).id)


def adapted_folder(device: Device) -> Path:
    return cache_folder() / "adapted" / device.name


def usual_model(device: Device) -> ModelLike:
    """The one that `costmodel adapt` kept for this device, or else the shipped one."""
    folder = adapted_folder(device)
    return folder if (folder / DESCRIPTION_FILE).is_file() else DEFAULT_MODEL


def known_device(name: str, model: ModelLike | None = None) -> Device:
    """This host's, or one that the model or the shipped ones were trained on."""
    if LOCAL_NAME.fullmatch(name):
        return find_targets(name)[0].device
    seen = (provenance_of(m, kind).devices for m in (DEFAULT_MODEL, model or DEFAULT_MODEL) for kind in SHIPPED_FOR)
    known = {other: spec for devices in seen for other, spec in devices.items()}
    if name.lower() not in known:
        raise DeviceError(f"unknown device {name!r}; use auto, cpu or cuda for this host, or one of {', '.join(known)}")
    return Device.from_json(known[name.lower()])


def provenance_of(model: ModelLike, device_kind: str) -> Provenance:
    """Without loading any weights."""
    if isinstance(model, CostModel):
        return model.provenance
    folder = _folder(model, device_kind)
    return Analytic.provenance if folder is None else _describe(folder)["provenance"]


def _folder(model: str | os.PathLike[str], device_kind: str) -> Path | None:
    folder = Path(model).expanduser()
    if (folder / DESCRIPTION_FILE).is_file():
        return folder
    if model in CLASSES:
        return None if model == "analytic" else shipped("datasets") / "models" / SHIPPED_FOR[device_kind] / str(model)
    raise ModelError(f"{model} is neither a folder with a {DESCRIPTION_FILE} nor one of {', '.join(CLASSES)}")


def _describe(folder: Path) -> dict[str, Any]:
    try:
        description = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        if description["format"] != FORMAT:
            raise ModelError(
                f"it has format {description['format']}, and this release reads {FORMAT}; upgrade costmodel"
            )
        return {**description, "provenance": Provenance(**description["provenance"])}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read the model in {folder}: {error}") from None


@cache
def _restore(folder: Path, model_id: str) -> CostModel:
    """Keyed by the id too, so that a folder which is trained again is read again."""
    description = _describe(folder)
    try:
        model = _saved_class(str(description["kind"])).load_weights(folder, description["state"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read the model in {folder}: {error}") from None
    model.provenance = description["provenance"]
    return model
