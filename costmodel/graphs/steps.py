"""The steps of a compiled graph: each runs one node on the tensors of one call."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from costmodel.graphs.graph import Buffer, Graph, LibraryNode, Node, View
from costmodel.tasks.symbols import Point, is_symbolic


class Values(dict[Any, torch.Tensor]):
    """The tensor of each buffer, and of each packed operand. It starts at the buffer's first value, in any shape."""

    point = Point(())  # the call's sizes, if the graph has symbols


Step = Callable[[Values], None]


def kernel_step(launch: Callable[..., None], keys: Sequence[Any], allocated: Buffer | None, dead: list[Buffer]) -> Step:
    """Allocates the output unless it lies in the arena, launches on the tensors of `keys`, and frees `dead`."""

    def step(values: Values) -> None:
        if allocated:
            values[allocated] = torch.empty(allocated.shape, dtype=allocated.dtype, device=allocated.device)
        launch(*[values[key].data_ptr() for key in keys])
        for buffer in dead:
            values.pop(buffer, None)

    return step


def library_step(graph: Graph, node: LibraryNode, dead: list[Buffer]) -> Step:
    """Calls PyTorch, copies a result that does not lie as its buffer should, and frees `dead`."""
    call = library_call(graph, node)
    layouts = [
        (position, view.buffer, _sizes(view.shape), _sizes(graph.strides(view)[0]))
        for position, view in enumerate(node.results)
        if view
    ]

    def step(values: Values) -> None:
        results = call(values)
        for position, buffer, shape, strides in layouts:
            values[buffer] = _with_strides(results[position], shape(values), strides(values))
        for buffer in dead:
            values.pop(buffer, None)

    return step


def library_call(graph: Graph, node: LibraryNode) -> Callable[[Values], Sequence[Any]]:
    """Returns a function that makes the node's call on some tensors, and gives its results."""
    arguments = [getter(graph, argument) for argument in node.arguments]
    keywords = {name: getter(graph, argument) for name, argument in node.keywords.items()}

    def call(values: Values) -> Sequence[Any]:
        result = node.function(
            *[get(values) for get in arguments], **{name: get(values) for name, get in keywords.items()}
        )
        return result if isinstance(result, list | tuple) else [result]

    return call


def getter(graph: Graph, argument: Any) -> Callable[[Values], Any]:
    """Returns a function that gives a call's own tensor for a view, and its own number for a symbolic size."""
    if isinstance(argument, View):
        return _viewer(graph, argument)
    if isinstance(argument, list):
        parts = [getter(graph, part) for part in argument]
        return lambda values: [get(values) for get in parts]
    if is_symbolic(argument):
        return lambda values: values.point(argument)
    return lambda _: argument


def last_reads(nodes: Sequence[Node], kept: Collection[Buffer]) -> list[list[Buffer]]:
    """For each node, the buffers that no later node reads, apart from those in `kept`."""
    last_reader = {buffer: position for position, node in enumerate(nodes) for buffer in node.reads}
    dead: list[list[Buffer]] = [[] for _ in nodes]
    for buffer, position in last_reader.items():
        if buffer not in kept:
            dead[position].append(buffer)
    return dead


def flat(buffer: Buffer, tensor: torch.Tensor) -> torch.Tensor:
    """All of a buffer's memory as one axis, with any gaps that its tensor skips."""
    return tensor.as_strided((buffer.size,), (1,))


def _viewer(graph: Graph, view: View) -> Callable[[Values], torch.Tensor]:
    buffer = view.buffer
    view_strides, offset = graph.strides(view)
    shape = _sizes(view.shape)
    strides = _sizes(view_strides)

    def tensor_of(values: Values) -> torch.Tensor:
        base = values[buffer]
        return base.as_strided(shape(values), strides(values), base.storage_offset() + values.point(offset))

    return tensor_of


def _sizes(sizes: Sequence[int]) -> Callable[[Values], tuple[int, ...]]:
    if any(map(is_symbolic, sizes)):
        return lambda values: tuple(map(values.point, sizes))
    fixed = tuple(sizes)
    return lambda _: fixed


def _with_strides(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    actual = tensor.stride()
    if actual == strides or all(size <= 1 or a == b for size, a, b in zip(shape, strides, actual, strict=True)):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
