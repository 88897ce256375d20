"""The log formats. A new one needs its own module and a line here."""

from costmodel.data.logs.formats.aiconfigurator import AiConfiguratorFormat
from costmodel.data.logs.formats.ansor_autotvm import AnsorAutoTvmFormat
from costmodel.data.logs.formats.autoheuristic import AutoHeuristicFormat
from costmodel.data.logs.formats.interface import LogFormat
from costmodel.data.logs.formats.kernel_tuner import KernelTunerFormat
from costmodel.data.logs.formats.meta_schedule import MetaScheduleFormat
from costmodel.data.logs.formats.neusight import NeuSightFormat
from costmodel.data.logs.formats.t4 import T4Format

# The first that recognises a file reads it.
LOG_FORMATS: tuple[type[LogFormat], ...] = (
    AutoHeuristicFormat,
    KernelTunerFormat,
    T4Format,
    AnsorAutoTvmFormat,
    MetaScheduleFormat,
    NeuSightFormat,
    AiConfiguratorFormat,
)
