"""Tells when a model is asked about something far from what it was trained on."""

import warnings
from collections.abc import Iterator, Sequence

import numpy as np

from collectors.device import Device
from costmodel.kernels.schedule import Schedule
from costmodel.models.errors import ModelError
from costmodel.models.features import DEVICE_FACTS
from costmodel.models.interface import CostModel
from costmodel.models.provenance import Provenance
from costmodel.programs import catalog
from costmodel.tasks.operators import Task

MAX_SIZE_RATIO = 8  # between each size of a task and that of the nearest training task
MAX_DEVICE_RATIO = 1.3  # between each of a device's numbers and that of the nearest training device
ROUNDING = 1e-9  # so that a ratio exactly at its limit passes


class FarFromTraining(UserWarning):
    """A model is asked about a family, dtype, size or device unlike any that it was trained on.

    Its predictions, and their intervals, may be far off.
    """


def checked_prediction(model: CostModel, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
    """Predicts, with a warning for each thing that is new to the model. An answer of the wrong shape is refused."""
    for doubt in doubts(model.provenance, task, device, schedules):
        message = f"{doubt}, so the predictions of the {model.kind} model may be far off"
        warnings.warn(message, FarFromTraining, stacklevel=1)
    predicted_us = np.asarray(model.predict(task, device, schedules), float)
    if predicted_us.shape != (len(schedules),):
        raise ModelError(f"{model.kind} gave an array of shape {predicted_us.shape} for {len(schedules)} schedules")
    return predicted_us


def doubts(seen: Provenance, task: Task, device: Device, schedules: Sequence[Schedule]) -> Iterator[str]:
    """Yields a phrase for each thing that is new to a model. One that records no training gives none."""
    if seen.families:
        for family in sorted(catalog.planned_families(task, schedules) - set(seen.families)):
            yield f"the training data has no program of the {family} family"
    if not seen.tasks:
        return
    if not knows_device(seen, device):
        yield f"{device.name} is unlike the training devices ({', '.join(seen.devices)})"
    if task.dtype not in seen.dtypes:
        yield f"the training data has no task in {task.dtype}"
    if not _knows_sizes(seen, task):
        yield f"no training task is within {MAX_SIZE_RATIO} times the sizes of {task.name}"


def knows_device(seen: Provenance, device: Device) -> bool:
    """Whether a model was trained on this device, or on one of the same design and nearly the same numbers."""
    if device.name in seen.devices:
        return True
    same_design = [
        _facts(other)
        for other in map(Device.from_json, seen.devices.values())
        if other.units and other.arch == device.arch and other.isas == device.isas
    ]
    return _is_near_any(_facts(device), same_design, MAX_DEVICE_RATIO)


def _knows_sizes(seen: Provenance, task: Task) -> bool:
    if task.name in seen.tasks:
        return True
    comparable = [sizes for sizes in seen.sizes if len(sizes) == len(task.extents)]
    return _is_near_any(task.extents, comparable, MAX_SIZE_RATIO)


def _facts(device: Device) -> list[int]:
    return [getattr(device, name) for name in DEVICE_FACTS]


def _is_near_any(numbers: Sequence[int], others: Sequence[Sequence[int]], max_ratio: float) -> bool:
    """Whether each number is within `max_ratio` of its counterpart in one of the others."""
    if not numbers or not others:
        return False
    own_logs = np.log(np.maximum(1, np.array(numbers, float)))
    other_logs = np.log(np.maximum(1, np.array(others, float)))
    distances = np.abs(other_logs - own_logs).max(1)
    return bool(distances.min() <= np.log(max_ratio) + ROUNDING)
