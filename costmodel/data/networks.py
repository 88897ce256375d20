"""Which networks run a dataset's tasks, and how often.

A record names at most one network. The rest comes from the dataset's `_networks.json`, and from our own definitions.
"""

import json
from collections import defaultdict
from collections.abc import Collection, Iterable
from pathlib import Path

import pandas as pd

from collectors.errors import DatasetError
from collectors.files import write_text
from costmodel.tasks import names
from costmodel.tasks.networks import NETWORKS, network_tasks, runs_of

NETWORKS_FILE = "_networks.json"
FORMAT = 1

Networks = dict[str, dict[str, int]]  # for each network, how often it runs each task


def read_networks(folders: Iterable[Path]) -> Networks:
    """Returns the networks that these datasets list. Two that differ under one name are refused."""
    networks: Networks = {}
    for path in (folder / NETWORKS_FILE for folder in folders):
        if path.is_file():
            for network, weights in _read(path).items():
                if networks.setdefault(network, weights) != weights:
                    raise DatasetError(f"{path} and another dataset give the network {network!r} different tasks")
    return networks


def add_networks(folder: Path, networks: Networks) -> None:
    """Lists the networks in a dataset, in place of any that have their names. The caller holds the dataset's lock."""
    if networks:
        stored = {"format": FORMAT, "networks": read_networks([folder]) | networks}
        write_text(folder / NETWORKS_FILE, json.dumps(stored, indent=1) + "\n")


def with_memberships(index: pd.DataFrame, listed: Networks) -> pd.DataFrame:
    """Gives a `task_index` its weights, and a line for each network that runs a task but that no record names."""
    tasks = set(index["task"])
    named = index.dropna(subset="network")
    recorded = set(zip(named["network"], named["task"], strict=True))
    weights = {(network, task): _built_in_weight(network, task) for network, task in recorded}
    for network in set(named["network"]) & (NETWORKS.keys() - listed.keys()):
        weights |= {(network, layer.name): runs_of(network, layer) for layer in network_tasks(network)}
    for network, own in listed.items():
        weights |= {(network, task): weight for task, weight in own.items()}

    unrecorded = [(network, task, 0) for network, task in sorted(weights.keys() - recorded) if task in tasks]
    if unrecorded:
        index = pd.concat([index, pd.DataFrame(unrecorded, columns=["network", "task", "rows"])], ignore_index=True)
    return index.assign(weight=[weights.get(pair, 1) for pair in zip(index["network"], index["task"], strict=True)])


def weights_by_task(index: pd.DataFrame, tasks: Collection[str] | None) -> dict[str, dict[str, int]]:
    """For each of these tasks, or of all, the networks that it counts in and its weight in each.

    A network that only shares a layer with a test network is no test. So where a task has networks whose recorded
    tasks are all among these, it counts in those alone.
    """
    members = index.dropna(subset="network")
    is_chosen = members["task"].isin(index["task"] if tasks is None else tasks)
    partial_networks = set(members["network"][~is_chosen])
    whole: dict[str, dict[str, int]] = defaultdict(dict)
    partial: dict[str, dict[str, int]] = defaultdict(dict)
    for member in members[is_chosen].itertuples():
        (partial if member.network in partial_networks else whole)[member.task][member.network] = int(member.weight)
    return {**partial, **whole}


def _built_in_weight(network: str, task: str) -> int:
    """A task counts once in a network that we have no definition of, or whose definition lacks it."""
    if network in NETWORKS and task.startswith(("linear-", "conv2d-")) and names.is_operator_name(task):
        return max(1, runs_of(network, names.task(task)))
    return 1


def _read(path: Path) -> Networks:
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != FORMAT:
            raise ValueError(f"it has format {stored['format']}, and this release reads {FORMAT}; upgrade costmodel")
        weights = [weight for own in stored["networks"].values() for weight in own.values()]
        if not all(isinstance(weight, int) and weight > 0 for weight in weights):
            raise ValueError("a weight is not a whole number above 0")
        return dict(stored["networks"])
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise DatasetError(f"cannot read {path}: {error}") from None
