"""Inputs that a graph changes in place, such as a static cache of keys and values."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from costmodel.graphs.graph import Graph, LibraryNode, Node, View
from costmodel.graphs.routines.registry import UPDATES


def changed_inputs(module: torch.fx.GraphModule) -> list[int]:
    """The positions of the CPU tensors that Dynamo saw the graph write to."""
    examples = [node.meta.get("example_value") for node in module.graph.find_nodes(op="placeholder")]
    return [
        position
        for position, example in enumerate(examples)
        if isinstance(example, torch.Tensor)
        and example.device.type == "cpu"
        and not example.is_inference()
        and example._version
    ]


def shares_memory(arguments: Sequence[Any], changed: Sequence[int], tensors: Sequence[int]) -> bool:
    """Whether a tensor that the graph changes overlaps another of its tensors. A trace assumes that none does."""
    storages = [arguments[position].untyped_storage() for position in tensors]
    starts = np.array([storage.data_ptr() for storage in storages], np.uint64)
    ends = starts + np.array([storage.nbytes() for storage in storages], np.uint64)
    rows = np.searchsorted(tensors, changed)
    overlaps = (starts[rows, None] < ends) & (starts < ends[rows, None])
    return bool((overlaps.sum(axis=1) > 1).any())


def update_in_place(graph: Graph, routines: Collection[Node]) -> None:
    """Lets a routine that rewrites a part of an input write to that input, which saves two copies of all of it."""
    for number, (position, _) in enumerate(graph.updates):
        _, view = graph.updates[number]  # redirecting replaces the views and the nodes
        node = graph.writers().get(view.buffer)
        target = graph.inputs[position]
        if not isinstance(node, LibraryNode) or node.label not in UPDATES or target in graph.returned:
            continue
        source, *others = node.views
        result = node.results[0]
        later = graph.nodes[graph.nodes.index(node) + 1 :]
        if source.buffer is not target or any(other.buffer is target for other in others):
            continue
        if any(target in reader.reads for reader in later) or not _has_routine(node, routines):
            continue
        if result == view and _lie_alike(graph, source, view):
            graph.substitute(node, replace(node, results=(source,)))
            graph.redirect(view.buffer, target)


def _has_routine(node: Node, routines: Collection[Node]) -> bool:
    return any(routine.writes == node.writes for routine in routines)


def _lie_alike(graph: Graph, a: View, b: View) -> bool:
    same_buffers = (
        a.buffer.shape == b.buffer.shape and a.buffer.dtype == b.buffer.dtype and b.buffer not in graph.orders
    )
    return same_buffers and a.is_whole and a.subscripts == b.subscripts
