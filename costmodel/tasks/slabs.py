"""Cuts a formula into slabs: independent parts, such as a few rows of a softmax or one head of attention.

The reference evaluates a slab at a time, so that the tensors between its statements stay in cache.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.tasks.affine import Index, plain
from costmodel.tasks.formula import Formula, Load, Position, Statement, substituted, walk
from costmodel.tasks.reference import view

SLAB_VALUES = 1 << 20  # in a slab's largest tensor

Region = tuple[slice, ...]


@dataclass(frozen=True)
class Slab:
    formula: Formula
    regions: Mapping[str, Region]  # where each of its tensors lies in the whole formula's

    def inputs(self, whole_inputs: Sequence[np.ndarray]) -> list[np.ndarray]:
        names = [name for name, _ in self.formula.inputs]
        return [view(array, self.regions[name]) for name, array in zip(names, whole_inputs, strict=True)]

    @property
    def output_region(self) -> Region:
        return self.regions[self.formula.output.name]


def slabs(formula: Formula) -> list[Slab]:
    """Slabs that cover the output. A formula that is small, or whose outputs share their work, is one slab."""
    return list(_cut(Slab(formula, dict.fromkeys(formula.shapes, ())), axis=0))


def _cut(slab: Slab, axis: int) -> Iterator[Slab]:
    formula = slab.formula
    divided = _divided_tensors(formula, axis)
    if not divided:
        yield slab
        return
    sizes = {name: math.prod(shape) for name, shape in formula.shapes.items()}
    # Each slab reads the undivided tensors whole, so it should be no smaller than they are.
    wanted_values = max([SLAB_VALUES, *(size for name, size in sizes.items() if name not in divided)])
    largest_values = max(sizes[name] for name in divided)
    extent = formula.output.shape[axis]
    step = max(1, extent * wanted_values // largest_values)
    for start in range(0, extent, step):
        count = min(step, extent - start)
        regions = dict(slab.regions)
        for name in divided:
            whole_axes = (slice(None),) * (axis - len(regions[name]))
            regions[name] = (*regions[name], *whole_axes, slice(start, start + count))
        yield from _cut(Slab(_shortened(formula, divided, axis, count), regions), axis + 1)


def _divided_tensors(formula: Formula, axis: int) -> set[str]:
    """The tensors whose axis of that number runs in step with the output's. Empty if the output cannot be cut there."""
    if axis >= len(formula.output.indices):
        return set()
    divided = {formula.output.name}
    read_whole = set()
    for statement in reversed(formula.statements):
        index = statement.indices[axis] if statement.name in divided else None
        for part in walk(statement.value):
            if isinstance(part, Position) and index in part.free:
                return set()
            if not isinstance(part, Load):
                continue
            if index is None or index not in part.free:
                read_whole.add(part.tensor)
            elif _runs_along(part, index, axis) and formula.shapes[part.tensor][axis] == index.extent:
                divided.add(part.tensor)
            else:
                return set()
    return divided if divided.isdisjoint(read_whole) else set()


def _runs_along(load: Load, index: Index, axis: int) -> bool:
    axes = [number for number, subscript in enumerate(load.subscripts) if index in subscript.indices]
    return axes == [axis] and load.subscripts[axis] == plain(index)


def _shortened(formula: Formula, divided: set[str], axis: int, count: int) -> Formula:
    inputs = []
    for name, shape in formula.inputs:
        inputs.append((name, (*shape[:axis], count, *shape[axis + 1 :]) if name in divided else shape))
    statements = []
    for statement in formula.statements:
        if statement.name in divided:
            long = statement.indices[axis]
            short = Index(long.name, count)
            indices = tuple(short if index == long else index for index in statement.indices)
            statement = Statement(statement.name, indices, substituted(statement.value, {long: plain(short)}))
        statements.append(statement)
    return Formula(tuple(inputs), tuple(statements))
