"""Replaces the library calls that we cover with kernel nodes."""

import inspect
import math
from collections.abc import Callable, Collection
from functools import cache
from typing import Any

from costmodel.graphs.graph import Buffer, Graph, LibraryNode, Node, View
from costmodel.graphs.operators import OPERATORS
from costmodel.graphs.sketch import NotCovered, Sketch
from costmodel.tasks.parser import MAX_AXES

_signature = cache(inspect.signature)


def call_key(node: LibraryNode) -> str:
    """Equal for calls that differ only in their data."""

    def described(view: View) -> Any:
        return view.shape, [view.offset.factor(index) for index in view.indices], view.buffer.dtype

    shaped = node.with_views(described)
    return repr((node.function, shaped.arguments, shaped.keywords))


def translate(graph: Graph, covers: Callable[[Buffer], bool], library: Collection[str] = ()) -> Graph:
    """`library` has the keys of calls that stay with PyTorch. So does work on weights alone, which can run once."""
    used, nodes = graph.returned | graph.readers().keys(), list[Node]()
    for node in graph.nodes:
        assert isinstance(node, LibraryNode)
        result, *others = node.results or [None]
        wanted = node.label in OPERATORS and node.pure and not (library and call_key(node) in library)
        if wanted and result and covers(result.buffer) and not any(other and other.buffer in used for other in others):
            nodes += _translated(node, result)
        else:
            nodes.append(node)
    graph.nodes = nodes
    return graph


def _translated(node: LibraryNode, result: View) -> list[Node]:
    if result.buffer.static or not result.is_whole or not math.prod(result.shape) or len(result.shape) > MAX_AXES:
        return [node]
    (kind, meaning), sketch = OPERATORS[node.label], Sketch(result)
    try:
        _signature(meaning).bind(sketch, *node.arguments, **node.keywords)
    except TypeError:  # an option that we lack, such as a rounding mode
        return [node]
    try:
        value = meaning(sketch, *node.arguments, **node.keywords)
    except NotCovered:
        return [node]
    return [*sketch.before, sketch.node(value, kind, [node])]
