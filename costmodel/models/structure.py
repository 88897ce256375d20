"""Programs as token sequences and as typed graphs, in arrays with a padded row for each program."""

from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from costmodel.kernels.plan import Column, Plan
from costmodel.models.features import Lowered, Values, knob_values, loop_values, magnitude, node_values

Arrays = dict[str, np.ndarray]
Items = Callable[[Plan], Mapping[str, Sequence[Column]]]

PADDING, UNKNOWN, FIRST_KIND = 0, 1, 2
NESTS, READS, WRITES = 1, 2, 3
EDGE_KINDS = 3
TOKEN_SLOTS, NODE_SLOTS = 5, 3  # the values that each carries


def tokens(plan: Plan) -> dict[str, Sequence[Column]]:
    """The knobs or steps, then the loops that they cut, outermost first. A split's factors share a token."""
    steps: dict[str, list[Column]] = {}
    for name, value in knob_values(plan).items():
        step, _, position = name.rpartition(".")
        together = position.isdecimal() and "=" not in name and len(steps.get(step, ())) < TOKEN_SLOTS
        steps.setdefault(step if together else name, []).append(value)
    return {**steps} | {f"loop.{loop.name}": loop_values(loop) for loop in plan.loops}


def nodes(plan: Plan) -> dict[str, Values]:
    """A program known only by its knobs has no loop nest to draw, so it is one node."""
    return node_values(plan) or {"operation.opaque": (0.0, 0.0, 0.0)}


def kind_vocabulary(lowered: Iterable[Lowered], items: Items) -> list[str]:
    return sorted({name for programs in lowered for _, _, plan in programs.parts for name in items(plan)})


def item_arrays(lowered: Lowered, items: Items, vocabulary: Sequence[str], slots: int) -> Arrays:
    kind_of = {name: kind for kind, name in enumerate(vocabulary, FIRST_KIND)}
    parts = [(rows, items(plan)) for _, rows, plan in lowered.parts]
    length = max(len(found) for _, found in parts)
    kinds, values = np.zeros((lowered.count, length), np.int16), np.zeros((lowered.count, length, slots), np.float32)
    for rows, found in parts:
        kinds[rows, : len(found)] = [kind_of.get(name, UNKNOWN) for name in found]
        flat = _stacked(
            [value for item in found.values() for value in (*item, *[0.0] * (slots - len(item)))], len(rows)
        )
        values[rows, : len(found)] = flat.reshape(len(rows), len(found), slots)
    return {"kinds": kinds, "values": values}


def edge_arrays(lowered: Lowered) -> Arrays:
    parts = [(rows, _edges(plan)) for _, rows, plan in lowered.parts]
    length = max(len(found) for _, found in parts)
    edges, values = np.zeros((lowered.count, length, 3), np.int16), np.zeros((lowered.count, length), np.float32)
    for rows, found in parts:
        if found:
            edges[rows, : len(found)] = list(found)
            values[rows, : len(found)] = _stacked(list(found.values()), len(rows))
    return {"edges": edges, "edge_values": values}


def concatenate(parts: Sequence[Arrays]) -> Arrays:
    """Joins programs' arrays, padding the shorter sequences."""
    joined = {}
    for name, first in parts[0].items():
        length = max(part[name].shape[1] for part in parts)
        joined[name] = np.zeros((sum(len(part[name]) for part in parts), length, *first.shape[2:]), first.dtype)
        start = 0
        for part in parts:
            count, used = part[name].shape[:2]
            joined[name][start : start + count, :used] = part[name]
            start += count
    return joined


def _edges(plan: Plan) -> dict[tuple[int, int, int], Column]:
    """(from, to, kind): the trips of the enclosing loop, or the rate at which bytes move."""
    at = {name: position for position, name in enumerate(nodes(plan))}
    trips = {loop.name: magnitude(loop.trips) for loop in plan.loops}
    edges = {(at[f"loop.{x.inside}"], at[f"loop.{x.name}"], NESTS): trips[x.inside] for x in plan.loops if x.inside}
    for operation in plan.operations:
        node = at[f"operation.{operation.name}"]
        if operation.inside:
            edges[at[f"loop.{operation.inside}"], node, NESTS] = trips[operation.inside]
        for name, size_bytes in operation.reads.items():
            edges[at[f"storage.{name}"], node, READS] = magnitude(size_bytes / plan.time_us / 1e3)
        for name, size_bytes in operation.writes.items():
            edges[node, at[f"storage.{name}"], WRITES] = magnitude(size_bytes / plan.time_us / 1e3)
    return edges


def _stacked(columns: Sequence[Column], count: int) -> np.ndarray:
    block = np.empty((len(columns), count), np.float32)
    for row, column in zip(block, columns, strict=True):
        row[:] = column
    return block.T
