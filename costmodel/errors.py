"""The public errors, each from the layer that raises it."""

from collectors.errors import DatasetError, DeviceError
from costmodel.models.errors import ModelError
from costmodel.programs.errors import TuningError
from costmodel.tasks.errors import TaskError

__all__ = ["DatasetError", "DeviceError", "ModelError", "TaskError", "TuningError"]
