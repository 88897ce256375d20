"""Finds models by name or by folder, and opens them."""

import os
import pkgutil
from collections.abc import Hashable
from functools import cache
from pathlib import Path

from collectors.device import Device
from collectors.errors import DeviceError
from collectors.files import cache_folder, typed_path
from collectors.targets import LOCAL_NAME, find_targets
from costmodel.backends.registry import BACKENDS
from costmodel.devices.catalog import advice_for, catalogued_gpu, is_gpu_file, plannable_device
from costmodel.models.analytic import Analytic
from costmodel.models.errors import ModelError
from costmodel.models.interface import CostModel
from costmodel.models.provenance import Provenance
from costmodel.models.storage import DESCRIPTION_FILE, has_model, read_description
from costmodel.shipped import shipped

# Each kind's class is imported only when it is asked for, because torch takes seconds to load.
CLASSES = {
    "analytic": "costmodel.models.analytic:Analytic",
    "trees": "costmodel.models.trees:Trees",
    "mlp": "costmodel.models.mlp:Mlp",
    "transformer": "costmodel.models.transformer:Transformer",
    "gnn": "costmodel.models.gnn:Gnn",
    "blend": "costmodel.models.blend:Blend",
    "tenset": "costmodel.models.baselines:TenSetMlp",
    "tlp": "costmodel.models.baselines:Tlp",
    "module": "costmodel.models.module_model:ModuleModel",
}
DEFAULT_MODEL = "transformer"
MODEL_SUFFIXES = (".json", ".safetensors")

ModelLike = CostModel | str | os.PathLike[str]  # a model, the name of a shipped one, or the folder of a saved one


def model_class(kind: str) -> type[CostModel]:
    """The class of one of our kinds of model."""
    if kind not in CLASSES:
        raise ModelError(f"unknown model {kind!r}; the models are {', '.join(CLASSES)}")
    return pkgutil.resolve_name(CLASSES[kind])


def load_model(model: ModelLike, device_kind: str = "cuda") -> CostModel:
    """Opens a cost model. A saved model is read once, and later calls return the same object.

    Args:
        model: The folder of a saved model, or the name of a shipped one, such as `analytic` or `transformer`. A
            folder comes before a shipped model of the same name. A `CostModel` is returned as it is.
        device_kind: `cuda` or `cpu`. It says whose shipped model a name means.

    Example:
        model = costmodel.load_model("gnn", "cpu")
        result = costmodel.tune("linear-128x768x3072", model=model, device="cpu")
    """
    if device_kind not in BACKENDS:
        raise ModelError(f"device_kind is {device_kind!r}, but must be {' or '.join(BACKENDS)}")
    if isinstance(model, CostModel):
        return model
    folder = folder_of(model, device_kind)
    if folder is None:
        return Analytic()
    return _restore(folder.resolve(), _file_stamps(folder))


def provenance_of(model: ModelLike, device_kind: str) -> Provenance:
    """What a model has seen. No weights are loaded."""
    if isinstance(model, CostModel):
        return model.provenance
    folder = folder_of(model, device_kind)
    if folder is None:
        return Analytic.provenance
    return read_description(folder).provenance


def shipped_models(device_kind: str) -> dict[str, Path]:
    """The name and folder of each trained model that ships for a kind of device."""
    root = shipped("datasets") / "models" / BACKENDS[device_kind].shipped_models
    return {folder.name: folder for folder in sorted(root.iterdir()) if has_model(folder)}


def model_names() -> list[str]:
    """The names that stand for a model on some kind of device."""
    names = [name for device_kind in BACKENDS for name in shipped_models(device_kind)]
    return list(dict.fromkeys([Analytic.kind, *names]))


def adapted_folder(device: Device) -> Path:
    """Where `costmodel adapt` saves its model of a device."""
    return cache_folder() / "adapted" / device.name


def known_device(name: str, model: ModelLike | None = None) -> Device:
    """A device of this host, one that the given model or a shipped one was trained on, or one of the catalogue."""
    if LOCAL_NAME.fullmatch(name):
        return find_targets(name)[0].device
    specs: dict[str, str] = {}
    # Where two models describe a device differently, the later one's description stands.
    for source in (*model_names(), DEFAULT_MODEL, model or DEFAULT_MODEL):
        for device_kind in BACKENDS:
            if _exists_for(source, device_kind):
                specs |= provenance_of(source, device_kind).devices
    if name.lower() not in specs:
        if is_gpu_file(name) or catalogued_gpu(name):
            device = plannable_device(name)
            return Device.from_json(specs[device.name]) if device.name in specs else device
        raise DeviceError(
            f"unknown device {name!r}; use auto, cpu or cuda for this host, one of {', '.join(specs)}, "
            f"or another GPU: {advice_for(name)}"
        )
    return Device.from_json(specs[name.lower()])


def _exists_for(model: ModelLike, device_kind: str) -> bool:
    """False only for the name of a model that ships for other kinds of device alone."""
    shipped_for = [kind for kind in BACKENDS if model in list(shipped_models(kind))]
    return not shipped_for or device_kind in shipped_for


def folder_of(model: str | os.PathLike[str], device_kind: str) -> Path | None:
    """None stands for the analytic model, which has no folder."""
    folder = typed_path(model)
    if has_model(folder):
        return folder
    if model == Analytic.kind:
        return None
    offered = shipped_models(device_kind)
    if isinstance(model, str) and model in offered:
        return offered[model]
    names = ", ".join([Analytic.kind, *offered])
    if model in model_names():
        raise ModelError(f"no {model} model ships for {device_kind} devices; theirs are {names}")
    raise ModelError(f"{model} is neither a folder with a {DESCRIPTION_FILE} nor one of {names}")


def _file_stamps(folder: Path) -> frozenset[tuple[int, int, int]]:
    """Changes whenever a model is saved to the folder, or its weights are written to."""
    statuses = [path.stat() for path in folder.iterdir() if path.suffix in MODEL_SUFFIXES and path.is_file()]
    return frozenset((status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses)


@cache
def _restore(folder: Path, file_stamps: Hashable) -> CostModel:
    """The stamps are part of the cache's key, so that a folder which has changed is read again."""
    description = read_description(folder)
    try:
        model = _saved_class(description.kind).load_weights(folder, description.state)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read the model in {folder}: {error}") from None
    model.provenance = description.provenance
    return model


def _saved_class(kind: str) -> type[CostModel]:
    """One of our classes, or a user's from an installed module. Nothing but a cost model is ever called."""
    if "." not in kind:
        return model_class(kind)
    try:
        found = pkgutil.resolve_name(kind)
    except (ImportError, AttributeError) as error:
        raise ModelError(f"its class {kind} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, CostModel)):
        raise ModelError(f"{kind} is not a subclass of costmodel.CostModel")
    return found
