"""How far each index of a statement runs, from the tensors that it subscripts."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from costmodel.tasks.affine import Affine, Index
from costmodel.tasks.syntax import Text

Variable = tuple[str, ast.AST]  # an index's name, and the statement or reduction that it belongs to


@dataclass(frozen=True)
class Subscript:
    node: ast.expr
    tensor: str
    axis: int
    size: int
    factors: Mapping[Variable, int]
    constant: int


def infer_extents(text: Text, subscripts: Sequence[Subscript], given: Mapping[Variable, int]) -> dict[Variable, int]:
    """An index that stands alone takes its axis's size. Failing that, it runs as far as a convolution's would."""
    extents, first_use = dict(given), dict[Variable, Subscript]()
    for use in (use for use in subscripts if isinstance(use.node, ast.Name)):
        (variable,) = use.factors
        first, extent = first_use.setdefault(variable, use), extents.setdefault(variable, use.size)
        if extent > use.size or (extent < use.size and variable not in given):
            source = "is given as" if variable in given else f"in axis {first.axis} of {first.tensor} runs over"
            cause = f"axis {use.axis} of {use.tensor} has size {use.size}, but {variable[0]} {source} {extent}"
            raise text.error(use.node, cause)
    while windows := _windows(subscripts, extents):
        (variable, *_), *_ = windows
        extents[variable] = min(
            _fitting(text, key[0], uses, extents) for key, uses in windows.items() if key[0] == variable
        )
    return extents


def _windows(
    subscripts: Sequence[Subscript], extents: Mapping[Variable, int]
) -> dict[tuple[Variable, str, int, int], list[Subscript]]:
    """The subscripts with one unknown index, by the axis that they slide along.

    A window's width is never guessed, since with a stride several widths give the same output.
    """
    windows = defaultdict(list)
    for use in subscripts:
        unknown = [variable for variable in use.factors if variable not in extents]
        if len(unknown) == 1 and (isinstance(unknown[0][1], ast.stmt) or len(use.factors) == 1):
            windows[unknown[0], use.tensor, use.axis, use.factors[unknown[0]]].append(use)
    return windows


def _fitting(text: Text, variable: Variable, uses: Sequence[Subscript], extents: Mapping[Variable, int]) -> int:
    """What hangs over the start of the axis may hang over its end too."""
    others = [
        Affine.of(
            ((Index(v[0], extents[v]), factor) for v, factor in use.factors.items() if v != variable), use.constant
        )
        for use in uses
    ]
    lowest, highest = min(other.lowest for other in others), max(other.highest for other in others)
    stride, last = uses[0].factors[variable], uses[0].size - 1
    room = last - highest + max(0, -lowest) if stride > 0 else lowest + max(0, highest - last)
    if room < 0:
        raise text.error(uses[0].node, f"this window does not fit in axis {uses[0].axis} of {uses[0].tensor}")
    return room // abs(stride) + 1
