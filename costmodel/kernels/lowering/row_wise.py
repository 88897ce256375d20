"""Recognises work that goes row by row: some reductions over the row, then the row's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass

from costmodel.kernels.lowering.loops import Group, coalesced, with_offsets
from costmodel.tasks.affine import Index, plain, volume
from costmodel.tasks.formula import Guard, Load, Reduce, Shape, Value, substituted, walk


@dataclass(frozen=True)
class Pass:
    """One sweep along a row. It reads the results of earlier ones as `Load(name, ())`."""

    name: str
    kind: str | None  # of its reduction; None for the pass that writes the output
    column: Index  # the same in all passes of one length, so that they share values
    value: Value


@dataclass(frozen=True)
class RowWise:
    rows: Group
    passes: tuple[Pass, ...]
    place: Load

    @property
    def longest(self) -> int:
        return max(sweep.column.extent for sweep in self.passes)


def row_wise_of(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> RowWise | None:
    reductions = [part for part in walk(value) if isinstance(part, Reduce)]
    varying = frozenset[Index]().union(*(reduction.free for reduction in reductions))
    if not reductions or not varying <= set(indices) or any(volume(r.free) < volume(varying) for r in reductions):
        return None
    if any(isinstance(part, Guard) and part.depth for part in walk(value)):
        return None
    value, place = (with_offsets(part, shapes) for part in (value, output))
    sweeps: list[tuple[str, str | None, Group, Value]] = []
    done: dict[Value, Value] = {}
    for part in walk(value):
        done[part] = part.rebuilt(tuple(done[operand] for operand in part.operands), part.affines)
        if isinstance(part, Reduce):
            sweeps.append((f"pass{len(sweeps)}", part.kind, part.indices, done[part.body]))
            done[part] = Load(sweeps[-1][0], ())
    sweeps.append(("output", None, tuple(index for index in indices if index not in varying), done[value]))
    columns, values = [], []
    for _, kind, group, body in sweeps:
        (first, *further), joined = coalesced(group, [body] if kind else [body, place], "column")
        if further:
            return None
        columns.append(Index("column", first.extent))
        values += [substituted(part, {first: plain(columns[-1])}) for part in joined]
    rows, (*values, place) = coalesced(tuple(index for index in indices if index in varying), values, "row")
    assert isinstance(place, Load)
    passes = (Pass(*sweep[:2], column, body) for sweep, column, body in zip(sweeps, columns, values, strict=True))
    return RowWise(rows, tuple(passes), place)
