"""A contraction's operands and epilogue as functions of flat positions, which the GEMM kernels call."""

from functools import lru_cache
from typing import NamedTuple

from costmodel.kernels.codegen.body import Body
from costmodel.kernels.codegen.dialects import Dialect
from costmodel.kernels.codegen.frame import Frame, GeneratedCode, generate
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import ACCUMULATOR, Access
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.lowering.stage import Stage
from costmodel.tasks.formula import Guard, Load, walk

# `start` is a position in the group that vectors run along, and `step` goes on from it within its run.
POSITIONS = "const Frame* f, count batch, count across, count start, offset step"


class Accessor(NamedTuple):
    """Asks for an operand's functions."""

    name: str  # their prefix: `a` or `b`
    access: Access
    width: int = 1  # the vectors that one call computes


@lru_cache(maxsize=256)
def gemm_code(
    stage: Stage,
    dialect: Dialect,
    fixed: bool,
    operands: tuple[Accessor, ...],
    epilogue_width: int = 1,
    kernel_sizes: tuple[int, ...] = (),
) -> GeneratedCode:
    """The functions of these operands, and of the stage's epilogue."""

    def write(frame: Frame) -> str:
        functions = [_operand_functions(frame, *operand) for operand in operands]
        return "".join(functions) + _epilogue_functions(frame, gemm_of(stage).epilogue_access, epilogue_width)

    return generate(stage, dialect, fixed, write, kernel_sizes)


def _operand_functions(frame: Frame, name: str, access: Access, width: int) -> str:
    """`NAME_values` computes a vector, and `NAME_address` is where it lies if `NAME_inside` says so."""
    values = _body(frame, access, width)
    address = _body(frame, access, width)
    inside = _body(frame, access, width)
    values.add(f"EACH out[u] = {values.value(access.values[0])};")
    load = access.in_memory or next(iter(loads(*access.values)), None)
    address.add(f"return {address.address(load) if load else 0};")
    inside.add(f"return {_is_inside(inside, access)};")
    return (
        _run_function(frame, name, access)
        + values.function(f"void {name}_values({POSITIONS}, lanes mask, vec* out)")
        + address.function(f"const void* {name}_address({POSITIONS})")
        + inside.function(f"int {name}_inside({POSITIONS}, offset length)")
    )


def _is_inside(body: Body, access: Access) -> str:
    """The test that `length` values lie in memory as they are, with no padding among them."""
    if not access.in_memory:
        return "0"
    guards = [part for part in walk(*access.values) if isinstance(part, Guard)]
    tests = []
    for where, size in (bound for guard in guards for bound in guard.bounds):
        tests.append(body.holds((where, size)))
        if access.along[-1] in where.indices:
            tests.append(body.holds((where, size), lane="length - 1"))
    return " && ".join(tests) or "1"


def _epilogue_functions(frame: Frame, access: Access, width: int) -> str:
    """In device code, `finished` applies the epilogue to accumulators in place, and `finish` also stores them."""
    epilogue, place = access.values
    assert isinstance(place, Load)
    # Decoding consumes the positions, so the function that passes them on saves them first.
    save_positions = "const count given[] = {batch, across, start};"
    apply = _body(frame, access, width)
    store = _body(frame, access, width, first_line=save_positions)
    prefetch = _body(frame, access, width)

    apply.known[ACCUMULATOR] = "sums[u]"
    apply.add(f"EACH sums[u] = {apply.value(epilogue)};")

    store.known[ACCUMULATOR] = "sums[u]"
    store.add("finished(f, given[0], given[1], given[2], step, mask, sums);")
    store.store(place, ACCUMULATOR)

    for load in loads(epilogue, place):
        if {access.across[-1], access.along[-1]} <= load.free:
            prefetch.add(f"PREFETCH({prefetch.address(load)});")

    functions = (
        _run_function(frame, "finish", access)
        + apply.function(f"void finished({POSITIONS}, lanes mask, vec* sums)")
        + store.function(f"void finish({POSITIONS}, lanes mask, vec* sums)")
    )
    if frame.dialect.prefetches:
        functions += prefetch.function(f"void prefetch_finish({POSITIONS})")
    return functions


def _body(frame: Frame, access: Access, width: int, first_line: str | None = None) -> Body:
    """A function that has decoded its `POSITIONS` into indices."""
    body = Body(frame, access.along[-1], width)
    if first_line:
        body.add(first_line)
    body.add(f"enum {{ U = {width} }};")
    body.decode(access.batch, "batch")
    body.decode(access.across, "across")
    body.decode(access.along, "start")
    body.add(f"{body.variable(access.along[-1])} += step;")
    return body


def _run_function(frame: Frame, name: str, access: Access) -> str:
    """`NAME_run` says how many of `length` positions from `start` lie in one run."""
    run = f"(count){frame.size(access.run)}"
    rest = f"least(length, {run} - start % {run})" if len(access.along) > 1 else "length"
    return f"INLINE offset {name}_run(const Frame* f, count start, offset length) {{ return {rest}; }}\n"
