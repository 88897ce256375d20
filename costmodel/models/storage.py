"""The folder that a model is saved as: its weights, and `model.json`, which describes them."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from collectors.files import write_text
from costmodel.data.splits import Split
from costmodel.models.errors import ModelError
from costmodel.models.provenance import Provenance

FORMAT = 1
DESCRIPTION_FILE = "model.json"
SPLIT_FILE = "split.json"

State = dict[str, Any]  # what a model needs besides its weights, as JSON


@dataclass(frozen=True, kw_only=True)
class Description:
    """The contents of `model.json`."""

    kind: str  # one of ours, or the import path of a user's class
    provenance: Provenance
    state: State


def has_model(folder: Path) -> bool:
    return (folder / DESCRIPTION_FILE).is_file()


def read_description(folder: Path) -> Description:
    try:
        stored = json.loads((folder / DESCRIPTION_FILE).read_bytes())
        if stored["format"] != FORMAT:
            raise ModelError(f"it has format {stored['format']}, and this release reads {FORMAT}; upgrade costmodel")
        provenance = Provenance(**stored["provenance"])
        return Description(kind=str(stored["kind"]), provenance=provenance, state=stored["state"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read the model in {folder}: {error}") from None


def require_replaceable(folder: Path, kind: str) -> None:
    """Raises unless the folder has no model yet, or one of this kind, which training again replaces."""
    if not has_model(folder):
        return
    advice = "save to another folder, or delete that model first"
    try:
        present = read_description(folder).kind
    except ModelError as error:
        raise ModelError(f"{error}; its {DESCRIPTION_FILE} would be lost, so {advice}") from None
    if present != kind:
        raise ModelError(f"{folder} holds a model of the kind {present}, and this one is {kind}; {advice}")


def write_model(folder: Path, kind: str, provenance: Provenance, save_weights: Callable[[Path], State]) -> None:
    """Writes the weights and then the description, so that a folder which has a description is whole."""
    require_replaceable(folder, kind)
    folder.mkdir(parents=True, exist_ok=True)
    if has_model(folder):
        (folder / SPLIT_FILE).unlink(missing_ok=True)  # it describes the model that is replaced
    description = Description(kind=kind, provenance=provenance, state=save_weights(folder))
    write_text(folder / DESCRIPTION_FILE, json.dumps({"format": FORMAT, **asdict(description)}) + "\n")


def write_split(folder: Path, split: Split) -> None:
    write_text(folder / SPLIT_FILE, json.dumps(asdict(split), indent=1) + "\n")


def read_split(folder: Path) -> Split | None:
    """The split that a command trained the folder's model with. A model that was saved from Python has none."""
    path = folder / SPLIT_FILE
    if not path.exists():
        return None
    try:
        return Split(**{side: tuple(map(str, names)) for side, names in json.loads(path.read_bytes()).items()})
    except (ValueError, TypeError, AttributeError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None
