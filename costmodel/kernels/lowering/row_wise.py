"""Recognises work that goes row by row, such as a softmax: some reductions over the row, then the row's outputs."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from costmodel.kernels.lowering.long_sums import is_long_for_row
from costmodel.kernels.lowering.loops import Group, coalesced, with_offsets
from costmodel.tasks.affine import Index, plain, volume
from costmodel.tasks.formula import Guard, Load, Reduce, Shape, Value, substituted, walk


@dataclass(frozen=True)
class RowPass:
    """One sweep along a row. It reads the results of earlier ones as `Load(name, ())`."""

    name: str
    kind: str | None  # of its reduction; None for the pass that writes the output
    column: Index  # the same in all passes of one length, so that they share values
    value: Value
    is_long_sum: bool = False


@dataclass(frozen=True)
class RowWise:
    rows: Group
    passes: tuple[RowPass, ...]
    place: Load

    @property
    def longest(self) -> int:
        return max(row_pass.column.extent for row_pass in self.passes)


def match_row_wise(value: Value, output: Load, indices: Group, shapes: Mapping[str, Shape]) -> RowWise | None:
    """None unless each reduction has one result for each row, and each pass is a single loop."""
    reductions = [part for part in walk(value) if isinstance(part, Reduce)]
    row_indices = frozenset[Index]().union(*(reduction.free for reduction in reductions))
    if not reductions or not row_indices <= set(indices) or has_guarded_reduction(value):
        return None
    if any(volume(reduction.free) < volume(row_indices) for reduction in reductions):
        return None

    pulled_out, output_value = _pull_out_reductions(with_offsets(value, shapes))
    passes = []
    for name, reduction in pulled_out.items():
        loop = _single_loop(reduction.indices, [reduction.body])
        if loop is None:
            return None
        column, (body,) = loop
        passes.append(RowPass(name, reduction.kind, column, body, is_long_for_row(reduction)))

    output_columns = tuple(index for index in indices if index not in row_indices)
    loop = _single_loop(output_columns, [output_value, with_offsets(output, shapes)])
    if loop is None:
        return None
    column, (body, place) = loop
    passes.append(RowPass("output", None, column, body))

    rows = tuple(index for index in indices if index in row_indices)
    rows, (*bodies, place) = coalesced(rows, [*(row_pass.value for row_pass in passes), place], "row")
    assert isinstance(place, Load)
    joined_passes = (replace(row_pass, value=body) for row_pass, body in zip(passes, bodies, strict=True))
    return RowWise(rows, tuple(joined_passes), place)


def has_guarded_reduction(value: Value) -> bool:
    """Whether a reduction is computed only inside some padding's bounds."""
    return any(isinstance(part, Guard) and part.depth for part in walk(value))


def _pull_out_reductions(value: Value) -> tuple[dict[str, Reduce], Value]:
    """Names each reduction, the inner ones first, and replaces it by a load of that name."""
    reductions: dict[str, Reduce] = {}
    done: dict[Value, Value] = {}
    for part in walk(value):
        rebuilt = part.rebuilt(tuple(done[operand] for operand in part.operands), part.affines)
        if isinstance(rebuilt, Reduce):
            name = f"pass{len(reductions)}"
            reductions[name] = rebuilt
            rebuilt = Load(name, ())
        done[part] = rebuilt
    return reductions, done[value]


def _single_loop(group: Group, values: list[Value]) -> tuple[Index, list[Value]] | None:
    """The values along one index called `column`. None if the group's loops cannot be joined."""
    loops, values = coalesced(group, values, "column")
    if len(loops) > 1:
        return None
    column = Index("column", loops[0].extent)
    return column, [substituted(value, {loops[0]: plain(column)}) for value in values]
