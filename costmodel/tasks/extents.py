"""How far each index of a statement runs, from the tensors that it subscripts."""

import ast
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from costmodel.tasks.affine import Affine, Index
from costmodel.tasks.subscripts import Variable
from costmodel.tasks.syntax import SyntaxTree

Extents = Mapping[Variable, int]


@dataclass(frozen=True)
class Subscript:
    node: ast.expr
    tensor: str
    axis: int
    size: int  # of that axis
    factors: Mapping[Variable, int]
    constant: int


def infer_extents(tree: SyntaxTree, subscripts: Sequence[Subscript], given: Extents) -> dict[Variable, int]:
    """An index that stands alone takes its axis's size. Failing that, it runs as far as a convolution's would."""
    extents = _extents_of_bare_indices(tree, subscripts, given)
    while windows := _windows(subscripts, extents):
        variable, axes = next(iter(windows.items()))
        extents[variable] = min(_window_positions(tree, variable, uses, extents) for uses in axes.values())
    return extents


def _extents_of_bare_indices(tree: SyntaxTree, subscripts: Sequence[Subscript], given: Extents) -> dict[Variable, int]:
    """A given extent may cover just the start of an axis. Otherwise all of an index's axes must agree."""
    extents = dict(given)
    first_uses: dict[Variable, Subscript] = {}
    for use in subscripts:
        if not isinstance(use.node, ast.Name):
            continue
        (variable,) = use.factors
        first = first_uses.setdefault(variable, use)
        extent = extents.setdefault(variable, use.size)
        if extent > use.size or (extent < use.size and variable not in given):
            source = "is given as" if variable in given else f"in axis {first.axis} of {first.tensor} runs over"
            cause = f"axis {use.axis} of {use.tensor} has size {use.size}, but {variable.name} {source} {extent}"
            raise tree.error(use.node, cause)
    return extents


def _windows(
    subscripts: Sequence[Subscript], extents: Extents
) -> dict[Variable, dict[tuple[str, int, int], list[Subscript]]]:
    """The subscripts that have one unknown index: by that index, then by their tensor, axis and stride.

    A window's width is never guessed, since with a stride several widths give the same output.
    """
    windows: dict[Variable, dict[tuple[str, int, int], list[Subscript]]] = defaultdict(lambda: defaultdict(list))
    for use in subscripts:
        unknown = [variable for variable in use.factors if variable not in extents]
        if len(unknown) != 1:
            continue
        (variable,) = unknown
        if isinstance(variable.owner, ast.stmt) or len(use.factors) == 1:
            windows[variable][use.tensor, use.axis, use.factors[variable]].append(use)
    return windows


def _window_positions(tree: SyntaxTree, variable: Variable, uses: Sequence[Subscript], extents: Extents) -> int:
    """How many steps a window can take along an axis. What hangs over the axis's start may hang over its end too."""
    offsets = []
    for use in uses:
        others = [other for other in use.factors if other != variable]
        terms = [(Index(other.name, extents[other]), use.factors[other]) for other in others]
        offsets.append(Affine.of(terms, use.constant))
    lowest = min(offset.lowest for offset in offsets)
    highest = max(offset.highest for offset in offsets)
    first = uses[0]
    stride = first.factors[variable]
    last = first.size - 1
    room = last - highest + max(0, -lowest) if stride > 0 else lowest + max(0, highest - last)
    if room < 0:
        raise tree.error(first.node, f"this window does not fit in axis {first.axis} of {first.tensor}")
    return room // abs(stride) + 1
