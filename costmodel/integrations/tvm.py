"""A cost model for TVM's MetaSchedule: `tune_tir(..., cost_model=MetaScheduleModel())`."""

import json
import statistics
from collections import defaultdict
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import tvm_ffi
from tvm.ir.utils import derived_object
from tvm.s_tir.meta_schedule.cost_model import PyCostModel

from collectors.device import Device
from collectors.files import write_text
from collectors.targets import find_targets
from costmodel.data.groups import recorded_task
from costmodel.data.logs.rows import MAX_LATENCY_US, canonical, sizes_json
from costmodel.data.schedules import recorded_schedule
from costmodel.devices.log_names import named_device
from costmodel.models.errors import ModelError
from costmodel.models.features import feature_table
from costmodel.models.registry import ModelLike, load_model
from costmodel.search.strategies.guided import GuidedSearch

__all__ = ["MetaScheduleModel"]

FORMAT = 1
OPTIMISM = 0.5  # standard deviations. MetaSchedule measures the best scores, so doubt must be part of them


@derived_object
class MetaScheduleModel(PyCostModel):
    """Replays each trace into a plan, and corrects `model`'s estimate by what has been measured on that task.

    Args:
        model: The analytic estimate, or a model that was trained on imported MetaSchedule logs.

    Example:
        >>> database = meta_schedule.tune_tir(function, target, work_dir, 128, cost_model=MetaScheduleModel())
    """

    def __init__(self, model: ModelLike = "analytic") -> None:
        super().__init__()
        self.model = model
        self.measured: dict[str, dict[str, float | None]] = defaultdict(dict)  # by task, then by trace

    def update(self, context: Any, candidates: Any, results: Any) -> None:
        for candidate, result in zip(candidates, results, strict=True):
            self._measured_on(context, candidate)[_trace(candidate)] = _latency_us(result)

    def predict(self, context: Any, candidates: Any) -> np.ndarray:
        """MetaSchedule's scores: higher is faster, and 1 is the best so far."""
        if not len(candidates):
            return np.empty(0)
        key = _key(context, candidates[0])
        device = _device(context.target)
        task = recorded_task(key, "unknown", sizes_json(json.loads(key)))
        measured_us = self._measured_on(context, candidates[0])
        told = [recorded_schedule("metaschedule", trace) for trace in measured_us]
        asked = [recorded_schedule("metaschedule", _trace(candidate)) for candidate in candidates]
        schedules = list(dict.fromkeys(told + asked))
        search = GuidedSearch(
            schedules,
            load_model(self.model, device.kind).predict(task, device, schedules),
            feature_table(task, device, schedules).to_numpy(),
            np.random.default_rng(0),
        )
        search.tell(told, list(measured_us.values()))
        optimistic_us = dict(zip(schedules, search.optimistic_us(OPTIMISM), strict=True))
        times_us = np.array([optimistic_us[schedule] for schedule in asked])
        best_us = min(filter(None, measured_us.values()), default=times_us.min())
        return best_us / times_us

    def save(self, path: str) -> None:
        write_text(Path(path), json.dumps({"format": FORMAT, "measured": self.measured}))

    def load(self, path: str) -> None:
        try:
            saved = json.loads(Path(path).read_bytes())
            if saved["format"] != FORMAT:
                raise ValueError(f"it has format {saved['format']}, and this release reads {FORMAT}")
            self.measured = defaultdict(dict, saved["measured"])
        except (ValueError, KeyError, TypeError) as error:
            raise ModelError(f"cannot read the measurements in {path}: {error}") from None

    def _measured_on(self, context: Any, candidate: Any) -> dict[str, float | None]:
        """One workload's timings. Two workloads can agree in name and arguments, so its program is part of the key."""
        short_key = _key(context, candidate)
        key = f"{short_key} {tvm_ffi.structural_hash(context.mod):x}"
        if short_key in self.measured and key not in self.measured:  # as the first release saved it
            self.measured[key] = self.measured.pop(short_key)
        return self.measured[key]


def _latency_us(result: Any) -> float | None:
    """None for a failure, which MetaSchedule reports as no time or as a huge one."""
    latency_us = 1e6 * statistics.mean(map(float, result.run_secs)) if result.run_secs else 0
    return latency_us if 0 < latency_us < MAX_LATENCY_US else None


def _key(context: Any, candidate: Any) -> str:
    """A task's name, target and arguments."""
    return canonical([str(context.task_name), str(context.target), *(_plain(a.as_json()) for a in candidate.args_info)])


def _trace(candidate: Any) -> str:
    return canonical(_plain(candidate.sch.trace.as_json(remove_postproc=False)))


def _plain(value: Any) -> Any:
    """TVM leaves some of its own numbers and objects in what it calls JSON."""
    return orjson.loads(orjson.dumps(value, default=lambda item: item.value if hasattr(item, "value") else str(item)))


def _device(target: Any) -> Device:
    if "gpu" not in target.keys:
        host = _local("cpu")
        return replace(host, units=int(target.attrs.get("num-cores", host.units)))
    local = _local("auto")
    return local if local.arch == target.attrs.get("arch") else named_device("gpu", gpu=True)


@cache
def _local(name: str) -> Device:
    return find_targets(name)[0].device
