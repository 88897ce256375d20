"""The generated part of the nest and row families."""

from collections.abc import Callable, Sequence

from costmodel.kernels.codegen.body import COMBINE, Body, applied, literal
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.lowering.loops import loads, stride
from costmodel.kernels.lowering.nest import Nest
from costmodel.kernels.lowering.row_wise import Pass, RowWise
from costmodel.tasks.affine import Affine
from costmodel.tasks.formula import Bound, Guard, Load, Value, rewritten, walk
from costmodel.tasks.functions import REDUCTIONS

MOST_KEPT = 2


def nest_function(frame: Frame, nest: Nest, width: int) -> str:
    """`tile` computes some rows by some columns: a thread's block in C, and one vector in CUDA."""
    body = Body(frame, nest.column, width)
    body.decode(nest.outer, "outer")
    with body.block(f"EACH_ROW({body.variable(nest.row)})"):
        interior, unpadded = _interior(nest) if frame.language == "c" else ([], nest.value)
        # Away from the borders the bounds are tested once for the row, and not for each term of each vector.
        quick = (" && ".join(map(body.holds, interior)), lambda: body.store(nest.place, unpadded)) if interior else None
        _sweep(body, "end", lambda: body.store(nest.place, nest.value), quick)
    return body.function("void tile(const Frame* f, count outer, offset top, offset bottom, offset begin, offset end)")


def reused_values(row_wise: RowWise, loads_too: bool) -> list[Value]:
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
    """Memory would idle while a row is swept again. So pass 2 fetches the next row, and pass 1 the output."""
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


def _interior(nest: Nest) -> tuple[list[Bound], Value]:
    """Bounds under which a whole row needs no padding from its windows, and its value there."""
    own, tests = {*nest.outer, nest.row}, list[Bound]()

    def unpadded(part: Value) -> Value:
        if not isinstance(part, Guard) or any(nest.column in where.indices for where in part.affines):
            return part
        for where, size in part.bounds:
            window = Affine.of((term for term in where.terms if term[0] not in own), where.constant)
            row = [term for term in where.terms if term[0] in own]
            tests.extend((Affine.of(row, end), size) for end in (window.lowest, window.highest))
        return part.body

    value = rewritten(nest.value, unpadded) if nest.value.depth else nest.value
    return list(dict.fromkeys(tests)), value


def _sweep(
    body: Body, end: str, vector: Callable[[], None], quick: tuple[str, Callable[[], None]] | None = None
) -> None:
    """In C the whole vectors and the ragged one get a copy each, so that the first need no masks."""
    column = body.variable(body.along)
    ragged = f"first({end} - {column}, U)"
    if body.frame.language == "c":
        loops = [(f"{'else ' * bool(quick)}EACH_WHOLE", "ALL", vector), ("THE_REST", ragged, vector)]
        loops[:0] = [(f"if ({quick[0]}) EACH_WHOLE", "ALL", quick[1])] if quick else []
    else:
        loops = [("EACH_VECTOR", ragged, vector)]
    for loop, mask, lines in loops:
        with body.block(f"{loop}({column}, {end})"):
            body.add(f"const lanes mask = {mask};")
            lines()
