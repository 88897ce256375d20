"""The generated part of the nest and row families."""

from collections.abc import Callable, Sequence

from costmodel.kernels.lowering.loops import loads, stride
from costmodel.kernels.lowering.nest import Nest
from costmodel.kernels.lowering.row_wise import Pass, RowWise
from costmodel.kernels.rendering.body import COMBINE, Body, applied, literal
from costmodel.kernels.rendering.frame import Frame
from costmodel.tasks.formula import Guard, Load, Value, walk
from costmodel.tasks.functions import REDUCTIONS

MOST_KEPT = 2


def nest_function(frame: Frame, nest: Nest, width: int) -> str:
    """`tile` computes some rows by some columns: a thread's block in C, and one vector in CUDA."""
    body = Body(frame, nest.column, width)
    body.decode(nest.outer, "outer")
    with body.block(f"EACH_ROW({body.variable(nest.row)})"):
        _sweep(body, "end", lambda: body.store(nest.place, nest.value))
    return body.function("void tile(const Frame* f, count outer, offset top, offset bottom, offset begin, offset end)")


def kept_values(row_wise: RowWise, loads_too: bool) -> list[Value]:
    """What later passes would compute again. Reading a contiguous row again is free where there is a cache."""
    kept: list[Value] = []
    earlier: set[Value] = set()
    for sweep in row_wise.passes:
        again = [part for part in _unguarded(sweep.value, earlier) if part in earlier and sweep.column in part.free]
        kept += [p for p in again if loads_too or not (isinstance(p, Load) and stride(p, sweep.column) == 1)]
        earlier.update(_unguarded(sweep.value, earlier))
    return list(dict.fromkeys(kept))[:MOST_KEPT]


def row_function(frame: Frame, row_wise: RowWise, width: int, kept: Sequence[Value]) -> str:
    body = Body(frame, row_wise.passes[0].column, width)
    body.add("const offset begin = 0;")
    body.decode(row_wise.rows, "row")
    stored: list[Value] = []
    for at, sweep in enumerate(row_wise.passes):
        body.along = sweep.column
        parts = _unguarded(sweep.value, set(stored))
        for part in (part for part in parts if sweep.column not in part.free):
            body.value(part)  # once for the row
        ahead = _prefetched(row_wise, at) if frame.language == "c" else []
        _pass(body, sweep, row_wise.place, [part for part in parts if part in kept], kept, stored, ahead)
        stored += [part for part in parts if part in kept]
    return body.function("void compute_row(const Frame* f, count row, Kept kept)")


def _pass(
    body: Body,
    sweep: Pass,
    place: Load,
    shared: Sequence[Value],
    kept: Sequence[Value],
    stored: Sequence[Value],
    ahead: Sequence[Load],
) -> None:
    identity = literal(REDUCTIONS[sweep.kind].identity) if sweep.kind else ""
    total, column = body.declared(identity) if sweep.kind else "", body.variable(sweep.column)

    def vector() -> None:
        for load in ahead:
            body.add(f"EACH PREFETCH({body.address(load)} + u * LANES);")
        for value in (value for value in shared if value in stored):
            body.known[value] = f"{body.declared(f'KEPT({kept.index(value)}, {column})')}[u]"
        for value in (value for value in shared if value not in stored):
            body.add(f"EACH KEPT({kept.index(value)}, {column}) = {body.value(value)};")
        if sweep.kind:
            term = f"only(mask, u, {body.value(sweep.value)}, {identity})"
            body.add(f"EACH {total}[u] = {applied(COMBINE[sweep.kind], f'{total}[u]', term)};")
        else:
            body.store(place, sweep.value)

    _sweep(body, body.frame.size(sweep.column.extent), vector)
    if sweep.kind:
        body.add(f"TOTAL({total}, {COMBINE[sweep.kind]}_);")
        body.known[Load(sweep.name, ())] = f"{total}[0]"


def _prefetched(row_wise: RowWise, at: int) -> list[Load]:
    """Memory would idle while a row is swept again. So the second pass fetches the next row, and the first its output."""
    first, row = row_wise.passes[0], row_wise.rows[-1]
    if at == 0:
        return [row_wise.place] * (
            row_wise.passes[-1].column == first.column and stride(row_wise.place, first.column) == 1
        )
    inputs = [
        load for load in loads(first.value) if load.subscripts and stride(load, first.column) == 1 and row in load.free
    ]
    again = at == 1 and row_wise.passes[1].column == first.column
    return [Load(load.tensor, (load.subscripts[0].shifted(stride(load, row)),)) for load in inputs * again]


def _unguarded(value: Value, ends: set[Value]) -> list[Value]:
    return list(walk(value, enter=lambda part: part not in ends and not isinstance(part, Guard)))


def _sweep(body: Body, end: str, vector: Callable[[], None]) -> None:
    """In C the whole vectors and the ragged one get a copy each, so that the first need no masks."""
    for macro in ("EACH_WHOLE", "THE_REST") if body.frame.language == "c" else ("EACH_VECTOR",):
        with body.block(f"{macro}({body.variable(body.along)}, {end})"):
            body.add(
                f"const lanes mask = {'ALL' if macro == 'EACH_WHOLE' else f'first({end} - {body.variable(body.along)}, U)'};"
            )
            vector()
