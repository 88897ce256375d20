"""A contraction's operands and epilogue as functions of flat positions, which the product kernels call."""

from costmodel.kernels.codegen.body import Body
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.lowering.contraction import ACCUMULATOR, Access
from costmodel.kernels.lowering.loops import loads
from costmodel.tasks.formula import Guard, Load, walk

# `start` is a position in the group that vectors run along, and `step` goes on from it within its run.
POSITIONS = "const Frame* f, count batch, count across, count start, offset step"


def operand_functions(frame: Frame, name: str, access: Access, width: int = 1) -> str:
    """`NAME_values` computes a vector, and `NAME_address` is where it lies if `NAME_inside` says so."""
    values, address, inside = (_body(frame, access, width) for _ in range(3))
    values.add(f"EACH out[u] = {values.value(access.values[0])};")
    first = access.in_memory or next(iter(loads(*access.values)), None)
    address.add(f"return {address.address(first) if first else 0};")
    bounds = [bound for part in walk(*access.values) if isinstance(part, Guard) for bound in part.bounds]
    ends = [(b, lane) for b in bounds for lane in ("", "length - 1")[: 1 + (access.along[-1] in b[0].indices)]]
    tests = (inside.holds(*end) for end in ends) if access.in_memory else ["0"]
    inside.add(f"return {' && '.join(tests) or 1};")
    return (
        _run(frame, name, access)
        + values.function(f"void {name}_values({POSITIONS}, lanes mask, vec* out)")
        + address.function(f"const void* {name}_address({POSITIONS})")
        + inside.function(f"int {name}_inside({POSITIONS}, offset length)")
    )


def epilogue_functions(frame: Frame, access: Access, width: int = 1) -> str:
    """`finished` turns sums into results in place, and `finish` stores them too."""
    epilogue, place = access.values
    assert isinstance(place, Load)
    finished, finish, fetch = (_body(frame, access, width) for _ in range(3))
    finished.known[ACCUMULATOR] = finish.known[ACCUMULATOR] = "sums[u]"
    finished.add(f"EACH sums[u] = {finished.value(epilogue)};")
    finish.add("finished(f, given[0], given[1], given[2], step, mask, sums);")
    finish.lines.insert(0, "  const count given[] = {batch, across, start};")
    finish.store(place, ACCUMULATOR)
    for load in loads(epilogue, place):
        if {access.across[-1], access.along[-1]} <= load.free:
            fetch.add(f"PREFETCH({fetch.address(load)});")
    return (
        _run(frame, "finish", access)
        + finished.function(f"void finished({POSITIONS}, lanes mask, vec* sums)")
        + finish.function(f"void finish({POSITIONS}, lanes mask, vec* sums)")
        + (fetch.function(f"void prefetch_finish({POSITIONS})") if frame.language == "c" else "")
    )


def _body(frame: Frame, access: Access, width: int) -> Body:
    body = Body(frame, access.along[-1], width)
    body.add(f"enum {{ U = {width} }};")
    for group, position in ((access.batch, "batch"), (access.across, "across"), (access.along, "start")):
        body.decode(group, position)
    body.add(f"{body.variable(access.along[-1])} += step;")
    return body


def _run(frame: Frame, name: str, access: Access) -> str:
    """How many of `length` positions from `start` lie in one run."""
    run = f"(count){frame.size(access.run)}"
    rest = f"least(length, {run} - start % {run})" if len(access.along) > 1 else "length"
    return f"INLINE offset {name}_run(const Frame* f, count start, offset length) {{ return {rest}; }}\n"
