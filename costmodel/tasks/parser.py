"""From an expression's text and shapes to its formula."""

import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from costmodel.tasks.errors import TaskError, shown
from costmodel.tasks.formula import Formula, Shape
from costmodel.tasks.limits import MAX_AXES, MAX_INPUTS, MAX_SIZE, MAX_STORED_CHARACTERS, MAX_TENSOR_VALUES
from costmodel.tasks.statement_reader import Context, read_statement, target_of
from costmodel.tasks.syntax import SyntaxTree


def parse(text: str, shapes: Mapping[str, Any], stored: bool = False) -> Formula:
    """The formula of some statements. `shapes` has each input's shape, and may give other tensors' and indices' too.

    A `stored` text is one that `text_of` wrote. It may be longer, and may lack the statements that read some inputs.
    """
    tree = SyntaxTree(text, MAX_STORED_CHARACTERS) if stored else SyntaxTree(text)
    if not isinstance(shapes, Mapping):
        raise TaskError(f"shapes maps each input's name to its shape, and cannot be a {type(shapes).__name__}")
    given = {name: _checked_shape(name, shape) for name, shape in shapes.items()}
    targets = [target_of(tree, node).name.id for node in tree.statements]
    readable = {name: shape for name, shape in given.items() if name not in targets}

    statements = []
    for node in tree.statements:
        statement = read_statement(node, Context(tree, given, readable, targets))
        readable[statement.name] = _checked_shape(statement.name, statement.shape)
        statements.append(statement)

    read = {name for statement in statements for name in statement.reads}
    if stored:
        read.update(given)
    for name in given:
        if name not in read and name not in targets and name not in tree.index_names:
            raise TaskError(f"shapes has {shown(name)!r}, which the expression does not use")
    inputs = tuple((name, shape) for name, shape in given.items() if name in read and name not in targets)
    if len(inputs) > MAX_INPUTS:
        raise TaskError(f"the expression has {len(inputs)} inputs, and the limit is {MAX_INPUTS}")
    return Formula(inputs, tuple(statements)).without_unused()


def _checked_shape(name: str, shape: Any) -> Shape:
    """A single number is the shape of a vector."""
    try:
        sizes = tuple(map(_size, shape if isinstance(shape, Iterable) else [shape]))
    except (TypeError, ValueError):
        raise TaskError(
            f"the shape of {shown(name)} is {shown(shape)}, but must be whole numbers from 1 to {MAX_SIZE:,}"
        ) from None
    if len(sizes) > MAX_AXES or math.prod(sizes) > MAX_TENSOR_VALUES:
        raise TaskError(f"the shape of {shown(name)} is past the limits of {MAX_AXES} axes and 2^48 values")
    return sizes


def _size(size: Any) -> int:
    if isinstance(size, bool) or not 1 <= operator.index(size) <= MAX_SIZE:
        raise ValueError("not a size")
    return operator.index(size)
