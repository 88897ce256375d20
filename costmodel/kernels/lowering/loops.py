"""Offsets and strides of loads, and the joining of nested loops into few, long ones."""

from collections.abc import Mapping, Sequence

from costmodel.tasks.affine import Affine, Index, flattened, plain
from costmodel.tasks.formula import Guard, Load, Shape, Value, rewritten, substituted, walk

MAX_UNROLLED_TERMS = 9  # of a reduction's innermost loops: a 3x3 window

Group = tuple[Index, ...]  # nested loops, the outermost first


def with_offsets(value: Value, shapes: Mapping[str, Shape]) -> Value:
    """Gives each load one subscript: its offset in the tensor."""

    def flat(part: Value) -> Value:
        return Load(part.tensor, (flattened(part.subscripts, shapes[part.tensor]),)) if isinstance(part, Load) else part

    return rewritten(value, flat)


def loads(*values: Value) -> list[Load]:
    return [part for part in walk(*values) if isinstance(part, Load)]


def stride(load: Load, index: Index) -> int:
    """How far a load's offset moves with one step of the index."""
    return load.subscripts[0].factor(index)


def coalesced(
    group: Group, values: Sequence[Value], name: str, through_guards: bool = False
) -> tuple[Group, list[Value]]:
    """Joins the neighbouring loops that every offset steps through as one.

    For example, `for i in 0..4: for j in 0..8: x[8*i + j]` becomes `for n in 0..32: x[n]`.

    Args:
        name: What the joined indices are called.
        through_guards: Also joins a filter's columns with its channels, whose bound then cuts across vectors.

    Returns:
        The new loops, in the same order and at least one, and the values in terms of them.
    """
    values = list(values)
    if not group:
        return (Index(name, 1),), values
    loops = [group[0]]
    for number, inner in enumerate(group[1:]):
        outer = loops[-1]
        joined = Index(f"{name}.{number}", outer.extent * inner.extent)
        if inner.extent == 1:
            replacements = {outer: plain(joined), inner: Affine()}
        else:
            replacements = {outer: Affine(), inner: plain(joined)}
        if outer.extent > 1 and inner.extent > 1:
            joinable = [_with_joint_bounds(value, outer, inner) for value in values] if through_guards else values
            if not _step_as_one(joinable, outer, inner):
                loops.append(inner)
                continue
            values = joinable
        values = [substituted(value, replacements) for value in values]
        loops[-1] = joined
    return tuple(loops), values


def _step_as_one(values: Sequence[Value], outer: Index, inner: Index) -> bool:
    affines = (affine for part in walk(*values) for affine in part.affines)
    return all(affine.factor(outer) == affine.factor(inner) * inner.extent for affine in affines)


def _with_joint_bounds(value: Value, outer: Index, inner: Index) -> Value:
    """Rewrites `0 <= outer + rest < size` as `0 <= (outer + rest) * extent + inner < size * extent`, its equal."""

    def rewrite(part: Value) -> Value:
        if not isinstance(part, Guard):
            return part
        bounds = []
        for where, size in part.bounds:
            if where.factor(outer) == 1 and where.factor(inner) == 0:
                bounds.append((Affine.total([(where, inner.extent), (plain(inner), 1)]), size * inner.extent))
            else:
                bounds.append((where, size))
        return Guard(tuple(bounds), part.body, part.fill)

    return rewritten(value, rewrite)
