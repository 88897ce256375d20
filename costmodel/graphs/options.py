"""The options of the torch.compile backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from costmodel.graphs.compiling import CompileSettings
from costmodel.graphs.passes import checked_names
from costmodel.graphs.weight_watch import Freezing

AUTOTUNE_TRIALS = 16  # for each task, under `mode="max-autotune"`
OPTIONS = ("passes", "sequences", "trials", "model", "compare", "cuda_graphs", "freezing", "winograd", "strict")
SWITCHES = ("compare", "cuda_graphs", "winograd", "strict")


@dataclass(frozen=True, kw_only=True)
class BackendOptions:
    settings: CompileSettings
    sequences: Path | None
    cuda_graphs: bool
    freezing: Freezing
    strict: bool


def checked_options(given: Mapping[str, Any], mode: str = "default") -> BackendOptions:
    if unknown := given.keys() - OPTIONS:
        raise ValueError(f"the costmodel backend has no option {min(unknown)!r}, only {', '.join(OPTIONS)}")
    for name in SWITCHES:
        if given.get(name, True) not in (True, False):
            raise ValueError(f"the option {name} must be True or False, not {given[name]!r}")
    freezing = given.get("freezing", "auto")
    if freezing not in ("auto", True, False):
        raise ValueError(f'the option freezing must be "auto", True or False, not {freezing!r}')
    passes = given.get("passes", "auto")
    settings = CompileSettings(
        passes=None if passes == "auto" else checked_names(passes),
        trials=given.get("trials", AUTOTUNE_TRIALS if "autotune" in mode else 0),
        model=given.get("model"),
        compare=given.get("compare", True),
        winograd=given.get("winograd", True),
    )
    return BackendOptions(
        settings=settings,
        sequences=Path(given["sequences"]) if given.get("sequences") else None,
        cuda_graphs=given.get("cuda_graphs", mode != "max-autotune-no-cudagraphs"),
        freezing=freezing,
        strict=given.get("strict", False),
    )
