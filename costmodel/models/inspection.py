"""A program as the models see it: its features, its tokens and its graph."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from collectors.device import Device
from collectors.errors import DatasetError, DeviceError
from collectors.targets import find_targets
from costmodel.data.groups import recorded_device, recorded_task
from costmodel.data.schedules import recorded_schedule
from costmodel.kernels.schedule import Schedule
from costmodel.models import structure
from costmodel.models.features import Lowered, feature_table
from costmodel.models.registry import known_device
from costmodel.programs import catalog
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Task

RECORD_COLUMNS = ("task", "dtype", "sizes", "device_spec", "family", "family_version", "schedule")


def plan_features(task: Task | str, device: Device | str, schedules: Sequence[Schedule] | Schedule) -> pd.DataFrame:
    """Returns the features that the trees and the MLP see, with a row for each schedule.

    The columns depend on the families among the schedules, and `feature_meaning` explains each. A feature that a
    schedule's family lacks is NaN.

    Args:
        task: A task, or its name.
        device: The device that it is planned for, or the name of a recorded, catalogued or local one.
        schedules: One or more schedules of that task on that device.

    Example:
        result = costmodel.tune("linear-128x768x3072", device="h100")
        costmodel.plan_features(result.task, result.device, result.schedule)
    """
    settled_device = _named_device(device) if isinstance(device, str) else device
    settled_task = names.task(task) if isinstance(task, str) else task
    if not settled_task.dtype:
        settled_task = catalog.on_device(settled_task, settled_device)
    return feature_table(settled_task, settled_device, [schedules] if isinstance(schedules, Schedule) else schedules)


class Record:
    """One row of a dataset, opened.

    Args:
        row: A row of what `costmodel.read` returns, as a Series, a dict or a named tuple.

    Attributes:
        task: The task, with its dtype.
        device: The device that it was measured on.
        schedule: Its knobs, as a mapping with a `family`.
        latency_us: The measured time, or NaN if the program failed.

    Example:
        record = costmodel.Record(costmodel.read("h100", task="linear-128x768x3072").iloc[0])
        record.source, record.features, record.tokens, record.graph
    """

    def __init__(self, row: Any) -> None:
        cells: Mapping[str, Any] = row._asdict() if hasattr(row, "_asdict") else row
        if missing := [name for name in RECORD_COLUMNS if name not in cells]:
            raise DatasetError(f"this row lacks {', '.join(missing)}; read the dataset with all its columns")
        if not isinstance(cells["task"], str):
            raise DatasetError("a Record is of one row, such as records.iloc[0]")
        self.task = recorded_task(cells["task"], cells["dtype"], cells["sizes"])
        self.device = recorded_device(cells["device_spec"])
        self.schedule = recorded_schedule(cells["family"], cells["schedule"])
        latency_us = cells.get("latency_us")
        self.latency_us = np.nan if latency_us is None else float(latency_us)
        self._family_version = cells["family_version"]

    def __repr__(self) -> str:
        return f"Record({self.task.name} on {self.device.name}: {self.schedule}, {self.latency_us:g} µs)"

    @property
    def source(self) -> str:
        """The C or CUDA source that was timed. A program of several kernels has them one after another."""
        if catalog.program_id(self.task, self.schedule).family_version != self._family_version:
            raise TaskError(f"this row is of another version of {self.schedule.family}, whose source is not generated")
        return "\n".join(source.text for source in catalog.program(self.task, self.schedule, self.device).sources)

    @property
    def features(self) -> pd.Series:
        """The plan features by name. `costmodel.feature_meaning` explains each."""
        return feature_table(self.task, self.device, [self.schedule]).iloc[0]

    @property
    def tokens(self) -> dict[str, list[float]]:
        """What the transformer reads, in order: the numbers of each knob or step, and then of each loop."""
        tokens = structure.tokens(self._lowered.parts[0].plan)
        return {kind: [float(np.ravel(value)[0]) for value in values] for kind, values in tokens.items()}

    @property
    def graph(self) -> Any:
        """What the GNN reads, as PyTorch Geometric's `Data`. It has `x`, `edge_index`, `edge_attr` and `names`."""
        from costmodel.models.module_inputs import graph_of  # these load torch
        from costmodel.models.network import batch_of

        node_names = list(structure.nodes(self._lowered.parts[0].plan))
        arrays = structure.item_arrays(self._lowered, structure.nodes, node_names, structure.NODE_SLOTS)
        graph = graph_of(batch_of(arrays | structure.edge_arrays(self._lowered), slice(None)))
        del graph.kind, graph.batch  # a kind has a number only within a dataset
        graph.names = node_names
        return graph

    @cached_property
    def _lowered(self) -> Lowered:
        return Lowered.of(self.task, self.device, [self.schedule])


def _named_device(name: str) -> Device:
    """A result names its device as records do, which for one of this host is no name that `known_device` takes."""
    try:
        return known_device(name)
    except DeviceError:
        for target in (*find_targets("cpu"), *find_targets("auto")):
            if target.device.name == name:
                return target.device
        raise
