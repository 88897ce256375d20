"""The model of library kernels: cost models that correct the plans, and a record of what each has learned."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np

from collectors.files import typed_path, write_text
from costmodel.devices.catalog import catalogued_gpu
from costmodel.devices.gpu import Gpu
from costmodel.models.analytic import Analytic
from costmodel.models.errors import ModelError
from costmodel.models.interface import CostModel
from costmodel.models.library.groups import KernelGroup, Source, generation_of
from costmodel.models.registry import ModelLike, load_model
from costmodel.models.storage import DESCRIPTION_FILE, has_model
from costmodel.models.validation import ANY_FAMILY
from costmodel.shipped import shipped

FORMAT = 1
INDEX_FILE = "library.json"
# The parts. The first is not told whose timings it learns from, and the second is.
GENERAL = "general"
SPECIFIC = "specific"
PREFERRED_LIBRARY = "pytorch"
UNVALIDATED_SPREAD = 1.6  # the factor to each end of an interval that no validation has sized
GENERAL_SHARE = 0.75  # of the general part's correction that is applied, since some of it holds only for its own GPUs
GENERAL_WEIGHT = 0.25  # beside the timed GPUs of a new GPU's generation, each of which weighs its likeness to it


@dataclass(frozen=True, kw_only=True)
class Learned:
    """Says that a part has learned a family of kernels from one source."""

    part: str
    family: str
    gpu: str
    library: str
    generation: str
    kernels: int
    shortest_us: float  # the least estimate among them

    @property
    def source(self) -> Source:
        return Source(self.gpu, self.library)


class Correction(NamedTuple):
    """What a model makes of a group's estimates."""

    log_factor: np.ndarray
    log_spread: float  # from a prediction to each end of its 90% interval
    is_measured: bool  # whether it has learned this family on this very GPU
    learned: Sequence[Learned]


@dataclass(frozen=True)
class LibraryModel:
    parts: Mapping[str, CostModel]
    learned: Sequence[Learned]

    def correction(self, group: KernelGroup) -> Correction | None:
        """None if no part has learned the group's family in a way that serves its GPU."""
        of_family = [each for each in self.learned if each.family == group.family]
        general = [each for each in of_family if each.part == GENERAL]
        specific = [each for each in of_family if each.part != GENERAL]
        if own := [each for each in specific if each.gpu == group.gpu.name]:
            best = max(own, key=lambda each: _preference(each, group.source))
            part = self.parts[best.part]
            told = group.timed_by(best.source)
            return Correction(_log_factor(part, told), _log_spread(part, told, ANY_FAMILY), True, [best])
        if not general:
            return None
        relatives = [each for each in specific if each.part == SPECIFIC and each.generation == generation_of(group.gpu)]
        return self._extrapolated(group, general, relatives)

    def _extrapolated(self, group: KernelGroup, general: list[Learned], relatives: list[Learned]) -> Correction:
        """Blends the general part's correction with those of the timed GPUs of the same generation."""
        anonymous = group.timed_by(None)
        log_factor = GENERAL_SHARE * _log_factor(self.parts[GENERAL], anonymous)
        log_spread = _log_spread(self.parts[GENERAL], anonymous)
        if relatives:
            told = [group.timed_by(each.source) for each in relatives]
            likeness = [_likeness(group.gpu, each.gpu) for each in relatives]
            log_factors = [_log_factor(self.parts[SPECIFIC], each) for each in told]
            log_factor = np.average([log_factor, *log_factors], axis=0, weights=[GENERAL_WEIGHT, *likeness])
            nearest_spread = _log_spread(self.parts[SPECIFIC], told[np.argmax(likeness)], ANY_FAMILY)
            log_spread += max(likeness) * (nearest_spread - log_spread)
        return Correction(log_factor, log_spread, False, general)

    def save(self, folder: Path) -> None:
        """Writes each part into a folder of its own, and then the index."""
        require_library_folder(folder)
        for name, part in self.parts.items():
            part.save(folder / name)
        index = {"format": FORMAT, "learned": [asdict(each) for each in self.learned]}
        write_text(folder / INDEX_FILE, json.dumps(index, separators=(",", ":")) + "\n")


LibraryModelLike = LibraryModel | ModelLike | None


def learned_from(part: str, groups: Sequence[KernelGroup]) -> list[Learned]:
    """An entry for each family and source among the groups."""
    entries = []
    for family, source in sorted({(group.family, group.source) for group in groups if group.source}):
        own = [group for group in groups if (group.family, group.source) == (family, source)]
        entry = Learned(
            part=part,
            family=family,
            gpu=source.gpu,
            library=source.library,
            generation=generation_of(own[0].gpu),
            kernels=sum(len(group.kernels) for group in own),
            shortest_us=round(min(float(group.lowered.estimate_us().min()) for group in own), 2),
        )
        entries.append(entry)
    return entries


def load_library_model(model: LibraryModelLike = None) -> LibraryModel:
    """Opens the model in a folder, or by default the shipped one. `analytic` is a model without parts."""
    if isinstance(model, LibraryModel):
        return model
    if model is None:
        return _read(shipped("datasets") / "models" / "library")
    if not isinstance(model, CostModel) and (typed_path(model) / INDEX_FILE).is_file():
        return _read(typed_path(model))
    name = model.kind if isinstance(model, CostModel) else model
    if name != Analytic.kind:
        raise ModelError(
            f"{name} is no model of library kernels; name none for the shipped one, analytic, or a folder that "
            "`costmodel train` or `costmodel transfer` wrote with runtime=pytorch"
        )
    return LibraryModel({}, [])


def _read(folder: Path) -> LibraryModel:
    try:
        index = json.loads((folder / INDEX_FILE).read_bytes())
        if index["format"] != FORMAT:
            raise ModelError(f"it has format {index['format']}, and this release reads {FORMAT}; upgrade costmodel")
        learned = [Learned(**entry) for entry in index["learned"]]
        parts = {name: load_model(folder / name) for name in dict.fromkeys(each.part for each in learned)}
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ModelError(f"cannot read the model in {folder}: {error}") from None
    return LibraryModel(parts, learned)


def require_library_folder(folder: Path) -> None:
    if has_model(folder):
        raise ModelError(f"{folder} has the {DESCRIPTION_FILE} of a model of our own kernels; save to another folder")


def _preference(learned: Learned, wanted: Source | None) -> tuple[bool, bool, bool, int]:
    """Orders one GPU's sources: the one asked for, a user's own, PyTorch's, and the one with the most timings."""
    is_preferred = learned.library.startswith(PREFERRED_LIBRARY)
    return learned.source == wanted, learned.part != SPECIFIC, is_preferred, learned.kernels


def _likeness(gpu: Gpu, timed_name: str) -> float:
    """From 1 for equal specifications down to 0. One figure that is twice as large halves it."""
    timed = catalogued_gpu(timed_name)
    if timed is None:  # a model does not keep the YAML file that described it
        return GENERAL_WEIGHT
    return float(np.exp(-np.linalg.norm(_log_figures(gpu) - _log_figures(timed))))


def _log_figures(gpu: Gpu) -> np.ndarray:
    return np.log([gpu.peak_tflops("float16"), gpu.memory_gb_s, gpu.power_w, gpu.units])


def _log_factor(part: CostModel, group: KernelGroup) -> np.ndarray:
    return np.log(part.predict(group.task, group.device, group.schedules) / group.lowered.estimate_us())


def _log_spread(part: CostModel, group: KernelGroup, *fallbacks: str) -> float:
    intervals = part.provenance.intervals
    highs = [intervals[key][1] for key in (group.interval_key, *fallbacks) if key in intervals]
    return float(np.log(highs[0] if highs else UNVALIDATED_SPREAD))
