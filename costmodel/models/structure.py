"""Programs as token sequences and as typed graphs, in arrays that have a padded row for each program.

Tokens and nodes are both called items. An item has a kind, such as `knob.bm` or `loop.waves`, and a few numbers.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from costmodel.kernels.plan import Column, Plan
from costmodel.models.features import (
    Lowered,
    NodeValues,
    knob_values,
    loop_values,
    magnitude,
    node_values,
    traffic_magnitude,
)

Arrays = dict[str, np.ndarray]  # a network's inputs by name, each with a row for each program
ItemsOf = Callable[[Plan], Mapping[str, Sequence[Column]]]  # `tokens` or `nodes`

# How kinds of item are numbered.
PADDING = 0
UNKNOWN = 1  # a kind that the model was not trained on
FIRST_KIND = 2

# How kinds of edge are numbered. 0 is padding here too.
NESTS = 1
READS = 2
WRITES = 3
EDGE_KINDS = 3

TOKEN_SLOTS = 5  # the numbers that a token carries
NODE_SLOTS = 3


def tokens(plan: Plan) -> dict[str, Sequence[Column]]:
    """The knobs or steps, and then the loops that they cut, outermost first.

    The factors of one split, such as `tile.0` and `tile.1`, share a token while it has free slots.
    """
    steps: dict[str, list[Column]] = {}
    for name, value in knob_values(plan).items():
        step, _, position = name.rpartition(".")
        is_factor = position.isdecimal() and "=" not in name
        if is_factor and len(steps.get(step, ())) < TOKEN_SLOTS:
            steps.setdefault(step, []).append(value)
        else:
            steps.setdefault(name, []).append(value)
    loops = {f"loop.{loop.name}": loop_values(loop) for loop in plan.loops}
    return {**steps, **loops}


def nodes(plan: Plan) -> dict[str, NodeValues]:
    """The loops, storage and operations. A program known only by its knobs has none, so it is one opaque node."""
    return node_values(plan) or {"operation.opaque": (0.0, 0.0, 0.0)}


def kind_vocabulary(lowered: Iterable[Lowered], items_of: ItemsOf) -> list[str]:
    """Every kind of item that any of these programs has."""
    return sorted({kind for programs in lowered for part in programs.parts for kind in items_of(part.plan)})


def item_arrays(lowered: Lowered, items_of: ItemsOf, vocabulary: Sequence[str], slots: int) -> Arrays:
    """Returns `kinds[program, item]` and `values[program, item, slot]`."""
    number_of = {kind: number for number, kind in enumerate(vocabulary, FIRST_KIND)}
    parts = [(part.rows, items_of(part.plan)) for part in lowered.parts]
    length = max(len(items) for _, items in parts)
    kinds = np.full((lowered.count, length), PADDING, np.int16)
    values = np.zeros((lowered.count, length, slots), np.float32)
    for rows, items in parts:
        kinds[rows, : len(items)] = [number_of.get(kind, UNKNOWN) for kind in items]
        columns: list[Column] = []
        for numbers in items.values():
            columns += numbers
            columns += [0.0] * (slots - len(numbers))
        values[rows, : len(items)] = _as_matrix(columns, len(rows)).reshape(len(rows), len(items), slots)
    return {"kinds": kinds, "values": values}


def edge_arrays(lowered: Lowered) -> Arrays:
    """Returns `edges[program, edge]`, which is (source node, target node, kind), and `edge_values[program, edge]`."""
    parts = [(part.rows, _edges(part.plan)) for part in lowered.parts]
    length = max(len(own) for _, own in parts)
    edges = np.full((lowered.count, length, 3), PADDING, np.int16)
    values = np.zeros((lowered.count, length), np.float32)
    for rows, own in parts:
        if own:
            edges[rows, : len(own)] = list(own)
            values[rows, : len(own)] = _as_matrix(list(own.values()), len(rows))
    return {"edges": edges, "edge_values": values}


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """Joins the arrays of several sets of programs, and pads the shorter sequences."""
    return {name: _concatenate_padded([part[name] for part in parts]) for name in parts[0]}


def _concatenate_padded(arrays: Sequence[np.ndarray]) -> np.ndarray:
    programs = sum(map(len, arrays))
    joined = np.zeros((programs, *np.max([array.shape[1:] for array in arrays], 0)), arrays[0].dtype)
    start = 0
    for array in arrays:
        joined[start : start + len(array), *map(slice, array.shape[1:])] = array
        start += len(array)
    return joined


def _edges(plan: Plan) -> dict[tuple[int, int, int], Column]:
    """Maps each (source, target, kind) to its value: the trips of the enclosing loop, or the rate of the traffic."""
    position = {name: index for index, name in enumerate(nodes(plan))}
    trips = {loop.name: magnitude(loop.trips) for loop in plan.loops}
    edges = {}
    for loop in plan.loops:
        if loop.inside:
            edges[position[f"loop.{loop.inside}"], position[f"loop.{loop.name}"], NESTS] = trips[loop.inside]
    for operation in plan.operations:
        node = position[f"operation.{operation.name}"]
        if operation.inside:
            edges[position[f"loop.{operation.inside}"], node, NESTS] = trips[operation.inside]
        for storage, size_bytes in operation.reads.items():
            edges[position[f"storage.{storage}"], node, READS] = traffic_magnitude(size_bytes, plan)
        for storage, size_bytes in operation.writes.items():
            edges[node, position[f"storage.{storage}"], WRITES] = traffic_magnitude(size_bytes, plan)
    return edges


def _as_matrix(columns: Sequence[Column], programs: int) -> np.ndarray:
    """Sets the columns side by side. A scalar is repeated for every program."""
    transposed = np.empty((len(columns), programs), np.float32)
    for row, column in zip(transposed, columns, strict=True):
        row[:] = column
    return transposed.T
