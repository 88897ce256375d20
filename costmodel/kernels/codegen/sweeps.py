"""The generated part of the nest and row families."""

from collections.abc import Callable, Collection, Sequence
from functools import lru_cache
from typing import NamedTuple

from costmodel.kernels.codegen.body import COMBINE, Body, literal
from costmodel.kernels.codegen.dialects import Dialect
from costmodel.kernels.codegen.frame import Frame, GeneratedCode, generate
from costmodel.kernels.family import row_wise_of
from costmodel.kernels.lowering.loops import loads, stride
from costmodel.kernels.lowering.nest import Nest
from costmodel.kernels.lowering.row_wise import RowPass, RowWise
from costmodel.kernels.lowering.stage import Stage
from costmodel.tasks.affine import Affine
from costmodel.tasks.formula import Bound, Guard, Load, Value, rewritten, walk
from costmodel.tasks.functions import REDUCTIONS

MAX_REUSED_VALUES = 2  # `Kept` in cuda/rows.cuh has room for so many
TILE_SIGNATURE = "void tile(const Frame* f, count outer, offset top, offset bottom, offset begin, offset end)"


class FastPath(NamedTuple):
    """A cheaper body for a loop's whole vectors, and the test under which it may be used."""

    test: str
    write: Callable[[], None]


@lru_cache(maxsize=256)
def nest_code(stage: Stage, dialect: Dialect, fixed: bool, axis: int, width: int = 1) -> GeneratedCode:
    """The function `tile`, which computes some rows by some columns: a thread's block in C, and one vector in CUDA."""
    return generate(stage, dialect, fixed, lambda frame: _tile_function(frame, stage.nests[axis], width))


@lru_cache(maxsize=256)
def row_code(stage: Stage, dialect: Dialect, fixed: bool, reused: tuple[Value, ...], width: int = 1) -> GeneratedCode:
    """The function `compute_row`. The first pass that computes a `reused` value saves it for the later ones."""
    return generate(stage, dialect, fixed, lambda frame: _row_function(frame, row_wise_of(stage), reused, width))


def reused_values(row_wise: RowWise, loads_too: bool) -> list[Value]:
    """What later passes would compute again. Reading a contiguous row again is free where there is a cache."""
    reused: list[Value] = []
    earlier: set[Value] = set()
    for row_pass in row_wise.passes:
        parts = _unguarded_parts(row_pass.value, earlier)
        for part in parts:
            if part not in earlier or row_pass.column not in part.free:
                continue
            is_contiguous_load = isinstance(part, Load) and stride(part, row_pass.column) == 1
            if loads_too or not is_contiguous_load:
                reused.append(part)
        earlier.update(parts)
    return list(dict.fromkeys(reused))[:MAX_REUSED_VALUES]


def _tile_function(frame: Frame, nest: Nest, width: int) -> str:
    body = Body(frame, nest.column, width)
    body.decode(nest.outer, "outer")
    with body.block(f"EACH_ROW({body.variable(nest.row)})"):
        fast_path = _interior_path(body, nest) if frame.dialect.splits_loops else None
        vector_loop(body, "end", lambda: body.store(nest.place, nest.value), fast_path)
    return body.function(TILE_SIGNATURE)


def _interior_path(body: Body, nest: Nest) -> FastPath | None:
    """Away from the borders, a window's bounds are tested once for the row, and not for each term of each vector."""
    if not nest.value.depth:
        return None
    row_indices = {*nest.outer, nest.row}
    bounds: list[Bound] = []

    def without_padding(part: Value) -> Value:
        if not isinstance(part, Guard) or any(nest.column in where.indices for where in part.affines):
            return part
        for where, size in part.bounds:
            row_terms = [(index, factor) for index, factor in where.terms if index in row_indices]
            window = Affine.of((term for term in where.terms if term not in row_terms), where.constant)
            bounds.append((Affine.of(row_terms, window.lowest), size))
            bounds.append((Affine.of(row_terms, window.highest), size))
        return part.body

    unpadded = rewritten(nest.value, without_padding)
    if not bounds:
        return None
    return FastPath(" && ".join(map(body.holds, dict.fromkeys(bounds))), lambda: body.store(nest.place, unpadded))


def _row_function(frame: Frame, row_wise: RowWise, reused: Sequence[Value], width: int) -> str:
    body = Body(frame, row_wise.passes[0].column, width)
    body.add("const offset begin = 0;")
    body.decode(row_wise.rows, "row")
    saved: set[Value] = set()
    for number, row_pass in enumerate(row_wise.passes):
        body.along = row_pass.column
        parts = _unguarded_parts(row_pass.value, saved)
        for part in parts:
            if row_pass.column not in part.free:
                body.value(part)  # once for the row
        slots = {part: reused.index(part) for part in parts if part in reused}
        memory = _PassMemory(
            prefetches=_prefetches(row_wise, number) if frame.dialect.prefetches else [],
            restores={part: slot for part, slot in slots.items() if part in saved},
            saves={part: slot for part, slot in slots.items() if part not in saved},
        )
        _write_pass(body, row_pass, row_wise.place, memory)
        saved.update(slots)
    return body.function("void compute_row(const Frame* f, count row, Kept kept)")


class _PassMemory(NamedTuple):
    """What a pass does for each vector besides computing its value. Reused values come with their slots in `Kept`."""

    prefetches: list[Load]
    restores: dict[Value, int]
    saves: dict[Value, int]


def _write_pass(body: Body, row_pass: RowPass, place: Load, memory: _PassMemory) -> None:
    column = body.variable(row_pass.column)

    def prepare_vector() -> None:
        for load in memory.prefetches:
            body.add(f"EACH PREFETCH({body.address(load)} + u * LANES);")
        for value, slot in memory.restores.items():
            body.known[value] = f"{body.declare(f'KEPT({slot}, {column})')}[u]"
        for value, slot in memory.saves.items():
            body.add(f"EACH KEPT({slot}, {column}) = {body.value(value)};")

    def store_vector() -> None:
        prepare_vector()
        body.store(place, row_pass.value)

    if row_pass.kind is None:
        vector_loop(body, body.frame.size(row_pass.column.extent), store_vector)
        return

    identity = literal(REDUCTIONS[row_pass.kind].identity)
    accumulator = body.accumulator(row_pass.kind, cascaded=row_pass.is_long_sum)

    def reduce_vector() -> None:
        prepare_vector()
        body.accumulate(accumulator, f"only(mask, u, {body.value(row_pass.value)}, {identity})")

    vector_loop(body, body.frame.size(row_pass.column.extent), reduce_vector)
    total = body.total(accumulator)
    body.add(f"TOTAL({total}, {COMBINE[row_pass.kind]}_);")
    body.known[Load(row_pass.name, ())] = f"{total}[0]"


def _prefetches(row_wise: RowWise, pass_number: int) -> list[Load]:
    """Memory would idle while a row is swept again. So pass 0 fetches the output, and pass 1 the next row."""
    first = row_wise.passes[0]
    column = first.column
    if pass_number == 0 and row_wise.passes[-1].column == column and stride(row_wise.place, column) == 1:
        return [row_wise.place]
    if pass_number == 1 and row_wise.passes[1].column == column:
        row = row_wise.rows[-1]
        inputs = [load for load in loads(first.value) if row in load.free and stride(load, column) == 1]
        return [Load(load.tensor, (load.subscripts[0].shifted(stride(load, row)),)) for load in inputs]
    return []


def _unguarded_parts(value: Value, leaves: Collection[Value]) -> list[Value]:
    """The parts of a value that are outside any guard, and not inside one of the `leaves`."""
    return list(walk(value, enter=lambda part: part not in leaves and not isinstance(part, Guard)))


def vector_loop(body: Body, end: str, write: Callable[[], None], fast_path: FastPath | None = None) -> None:
    """A loop over the vectors up to `end`. In C the whole vectors get a copy of their own, which needs no masks."""
    column = body.variable(body.along)
    ragged_mask = f"first({end} - {column}, U)"

    def loop(opening: str, mask: str, write_vector: Callable[[], None]) -> None:
        with body.block(f"{opening}({column}, {end})"):
            body.add(f"const lanes mask = {mask};")
            write_vector()

    if not body.frame.dialect.splits_loops:
        loop("EACH_VECTOR", ragged_mask, write)
        return
    if fast_path:
        loop(f"if ({fast_path.test}) EACH_WHOLE", "ALL", fast_path.write)
        loop("else EACH_WHOLE", "ALL", write)
    else:
        loop("EACH_WHOLE", "ALL", write)
    loop("THE_REST", ragged_mask, write)
