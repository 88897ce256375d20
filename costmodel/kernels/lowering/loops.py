"""Groups of indices as few, long loops."""

from collections.abc import Mapping, Sequence

from costmodel.tasks.affine import Affine, Index, flattened, plain
from costmodel.tasks.formula import Guard, Load, Shape, Value, rewritten, substituted, walk

Group = tuple[Index, ...]


def with_offsets(value: Value, shapes: Mapping[str, Shape]) -> Value:
    """Each load gets one subscript: its offset in the tensor."""

    def flat(part: Value) -> Value:
        return Load(part.tensor, (flattened(part.subscripts, shapes[part.tensor]),)) if isinstance(part, Load) else part

    return rewritten(value, flat)


def loads(*values: Value) -> list[Load]:
    return [part for part in walk(*values) if isinstance(part, Load)]


def stride(load: Load, index: Index) -> int:
    """Of a load that has an offset."""
    return load.subscripts[0].factor(index)


def coalesced(
    group: Group, values: Sequence[Value], name: str, through_guards: bool = False
) -> tuple[Group, list[Value]]:
    """Joins neighbours that every offset steps through as one. The group keeps its order, and at least one index.

    `through_guards` also joins a filter's columns with its channels, whose bound then cuts across vectors.
    """
    result, values = [*group[:1]] or [Index(name, 1)], list(values)
    for at, inner in enumerate(group[1:]):
        outer = result.pop()
        joined = Index(f"{name}.{at}", outer.extent * inner.extent)
        trial = [_bounding(value, outer, inner) for value in values] if through_guards else values
        affines = [affine for part in walk(*trial) for affine in part.affines]
        if 1 in (outer.extent, inner.extent):
            kept, dropped = (outer, inner) if inner.extent == 1 else (inner, outer)
        elif all(affine.factor(outer) == affine.factor(inner) * inner.extent for affine in affines):
            kept, dropped, values = inner, outer, trial
        else:
            result += [outer, inner]
            continue
        values = [substituted(value, {kept: plain(joined), dropped: Affine()}) for value in values]
        result.append(joined)
    return tuple(result), values


def _bounding(value: Value, outer: Index, inner: Index) -> Value:
    """0 <= outer + rest < size says the same as 0 <= (outer + rest) * extent + inner < size * extent."""

    def widened(part: Value) -> Value:
        if not isinstance(part, Guard):
            return part
        bounds = tuple(
            (Affine.total([(where, inner.extent), (plain(inner), 1)]), size * inner.extent)
            if (where.factor(outer), where.factor(inner)) == (1, 0)
            else (where, size)
            for where, size in part.bounds
        )
        return Guard(bounds, part.body, part.fill)

    return rewritten(value, widened)
