"""Imports networks, with how often each runs each task, from a CSV file or from TenSet's `network_info`."""

import re
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

import pandas as pd

from collectors.errors import DatasetError
from collectors.shards import opened_for_writing
from costmodel.data.logs.log_file import printable
from costmodel.data.logs.pickle_data import Opaque, pickled_data
from costmodel.data.networks import Networks, add_networks
from costmodel.data.program_files import read_csv
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.tables import Line, whole_number

TENSET_FOLDER = "network_info"
TENSET_SUFFIX = ".task.pkl"
MAX_PICKLE_BYTES = 64 << 20
MAX_WEIGHT = 10**9
WEIGHT_HEADINGS = ("weight", "weights", "count", "calls")
SHAPE = re.compile(r"\((\d+(?:,\d+)+)\)")  # of an input, in the name of one of TenSet's files


def import_networks(source: Path, out: Path) -> Networks:
    """Lists the source's networks in the dataset, in place of any that have their names, and returns them."""
    if not source.exists():
        raise DatasetError(f"there is nothing at {source}")
    if source.is_dir():
        networks = _tenset_networks(sorted(source.rglob(f"*{TENSET_SUFFIX}")))
    elif source.suffix == ".pkl":
        networks = _tenset_networks([source])
    else:
        networks = _listed_networks(source)
    if not networks:
        raise DatasetError(f"{source} has no network; it must be a CSV file, or hold TenSet's *{TENSET_SUFFIX} files")
    with opened_for_writing(out, alone=True):
        add_networks(out, networks)
    return networks


def _listed_networks(path: Path) -> Networks:
    """The weights of a task's lines add up, so a file may also list each layer as it runs."""
    table = read_csv(path, ("network", "task"))
    table.columns = Line(0, list(table.columns)).headings
    weight_columns = [heading for heading in table.columns if heading in WEIGHT_HEADINGS]
    if len(weight_columns) > 1 or table.columns.has_duplicates:
        raise DatasetError(f"{path} has two columns for one thing among {', '.join(table.columns)}; keep one")
    networks: dict[str, Counter[str]] = defaultdict(Counter)
    for number, row in table.iterrows():
        place = f"{path}, line {number}"
        for heading in ("network", "task", *weight_columns):
            if pd.isna(row[heading]):
                raise DatasetError(f"{place} has no {heading}")
        weight = _weight(row[weight_columns[0]], place) if weight_columns else 1
        networks[row["network"].lower()][_task_name(row["task"])] += weight
    return {network: dict(weights) for network, weights in networks.items()}


def _weight(cell: str, place: str) -> int:
    digits = whole_number(cell, place)
    if not 0 < float(digits) <= MAX_WEIGHT:
        raise DatasetError(f"{place}: a weight is how often a network runs a task, from 1 to {MAX_WEIGHT:,}")
    return int(digits)


def _task_name(cell: str) -> str:
    """One of our operators under its usual spelling. Any other task keeps the name that its log gave it."""
    try:
        return names.task(cell).name
    except TaskError:
        return cell


def _tenset_networks(paths: list[Path]) -> Networks:
    networks: Networks = {}
    for path in paths:
        name = _network_name(path)
        weights = _tenset_weights(path)
        if networks.setdefault(name, weights) != weights:
            raise DatasetError(f"{path} and another file would both be the network {name!r}; rename one")
    return networks


def _network_name(path: Path) -> str:
    """`((resnet_50,[(1,3,224,224)]),cuda).task.pkl` gives `resnet_50-1x3x224x224-cuda`."""
    stem = path.name.removesuffix(TENSET_SUFFIX).replace(" ", "")
    stem = SHAPE.sub(lambda shape: shape[1].replace(",", "x"), stem)
    return printable(re.sub(r"[()\[\],'\"]+", "-", stem).strip("-"))


def _tenset_weights(path: Path) -> dict[str, int]:
    if path.stat().st_size > MAX_PICKLE_BYTES:
        raise DatasetError(f"{path} is larger than the {MAX_PICKLE_BYTES >> 20} MiB that a network's tasks may be")
    try:
        data = pickled_data(path.read_bytes())
    except ValueError as error:
        raise DatasetError(f"{path} is not a whole pickle: {str(error)[:200]}") from None
    match data:
        case [list(tasks), list(weights)] if len(tasks) == len(weights):
            counts: Counter[str] = Counter()
            for task, weight in zip(tasks, weights, strict=True):
                if not isinstance(weight, int) or not 0 < weight <= MAX_WEIGHT:
                    raise DatasetError(f"{path} has a weight that is no whole number from 1 to {MAX_WEIGHT:,}")
                counts[_workload_key(task, path)] += weight
            return dict(counts)
    raise DatasetError(f"{path} does not hold a pair of equally long lists, of tasks and of their weights")


def _workload_key(task: Any, path: Path) -> str:
    match task:
        case Opaque(state={"workload_key": str(key)}) | {"workload_key": str(key)}:
            return printable(key)
    raise DatasetError(f"{path} has a task whose state has no workload_key")
