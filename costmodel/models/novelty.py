"""Whether a model is asked about something far from what it was trained on."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from collectors.device import Device
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import DEVICE_FACTS
from costmodel.models.interface import CostModel, ModelError, Provenance
from costmodel.programs import catalog
from costmodel.tasks.operators import Task

FAR_SIZE = 8  # times larger or smaller, in some size, than the nearest training task
FAR_DEVICE = 1.3


class FarFromTraining(UserWarning):
    """Predictions, and their intervals, may be far off."""


def checked_prediction(model: CostModel, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
    """Warns of what is new to the model, and refuses an answer of the wrong shape."""
    for doubt in doubts(model.provenance, task, device, schedules):
        warnings.warn(f"{doubt}, so the predictions of the {model.kind} model may be far off", FarFromTraining, 1)
    predicted = np.asarray(model.predict(task, device, schedules), float)
    if predicted.shape != (len(schedules),):
        raise ModelError(f"{model.kind} gave an array of shape {predicted.shape} for {len(schedules)} schedules")
    return predicted


def doubts(seen: Provenance, task: Task, device: Device, schedules: Sequence[Schedule]) -> Iterator[str]:
    for family in sorted(catalog.planned_families(task, schedules) - set(seen.families)):
        if seen.families:
            yield f"the training data has no program of the {family} family"
    if not seen.tasks:
        return
    if not knows_device(seen, device):
        yield f"{device.name} is unlike the training devices ({', '.join(seen.devices)})"
    if task.dtype not in seen.dtypes:
        yield f"the training data has no task in {task.dtype}"
    alike = [sizes for sizes in seen.sizes if len(sizes) == len(task.extents)]
    if task.name not in seen.tasks and (not alike or not task.extents or _ratio(alike, task.extents) > FAR_SIZE):
        yield f"no training task is within {FAR_SIZE} times the sizes of {task.name}"


def knows_device(seen: Provenance, device: Device) -> bool:
    """Whether it was trained on this device, or on one of the same design and nearly the same numbers."""
    alike = [
        [getattr(other, fact) for fact in DEVICE_FACTS]
        for other in map(Device.from_json, seen.devices.values())
        if other.units and (other.arch, other.isas) == (device.arch, device.isas)
    ]
    facts = [getattr(device, fact) for fact in DEVICE_FACTS]
    return device.name in seen.devices or (bool(alike) and _ratio(alike, facts) <= FAR_DEVICE)


def _ratio(rows: Sequence[Sequence[int]], wanted: Sequence[int]) -> float:
    """The largest ratio of any number to that of the nearest row."""
    known, mine = (np.log(np.maximum(1, np.array(values, float))) for values in (rows, wanted))
    return float(np.exp(np.abs(known - mine).max(1).min())) * (1 - 1e-9)
