"""The steps of a compiled graph: each runs one node on the tensors of one call."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch

from costmodel.graphs.graph import Buffer, Graph, LibraryNode, Node, View

# The tensor of each buffer, and of each packed operand. It starts at the buffer's first value, whatever its shape.
Values = dict[Any, torch.Tensor]
Step = Callable[[Values], None]


def kernel_step(launch: Callable[..., None], keys: Sequence[Any], allocated: Buffer | None, dead: list[Buffer]) -> Step:
    """Allocates the output unless it lies in the arena, launches on the tensors of `keys`, and frees `dead`."""

    def step(values: Values) -> None:
        if allocated:
            values[allocated] = torch.empty(allocated.shape, dtype=allocated.dtype, device=allocated.device)
        launch(*[values[key].data_ptr() for key in keys])
        for buffer in dead:
            del values[buffer]

    return step


def checked_step(routine: Step, fault: torch.Tensor, library: Step, dead: list[Buffer]) -> Step:
    """Runs a routine, and PyTorch after it if that found a fault, so that the error is PyTorch's own."""

    def step(values: Values) -> None:
        routine(values)
        if fault.any():
            fault.zero_()
            library(values)
        for buffer in dead:
            del values[buffer]

    return step


def library_step(graph: Graph, node: LibraryNode, dead: list[Buffer]) -> Step:
    """Calls PyTorch, copies a result that does not lie as its buffer should, and frees `dead`."""
    viewers = {view: viewer(graph, view) for view in node.views}
    layouts = [
        (position, view.buffer, view.shape, tuple(graph.strides(view)[0]))
        for position, view in enumerate(node.results)
        if view
    ]

    def step(values: Values) -> None:
        call = node.with_views(lambda view: viewers[view](values))
        result = node.function(*call.arguments, **call.keywords)
        results = result if isinstance(result, list | tuple) else [result]
        for position, buffer, shape, strides in layouts:
            values[buffer] = _with_strides(results[position], shape, strides)
        for buffer in dead:
            del values[buffer]

    return step


def viewer(graph: Graph, view: View) -> Callable[[Values], torch.Tensor]:
    """Returns a function that gives this view of a call's tensors."""
    buffer = view.buffer
    shape = view.shape
    strides, offset = graph.strides(view)

    def tensor_of(values: Values) -> torch.Tensor:
        base = values[buffer]
        return base.as_strided(shape, strides, base.storage_offset() + offset)

    return tensor_of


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


def _with_strides(tensor: torch.Tensor, shape: tuple[int, ...], strides: tuple[int, ...]) -> torch.Tensor:
    actual = tensor.stride()
    if actual == strides or all(size <= 1 or a == b for size, a, b in zip(shape, strides, actual, strict=True)):
        return tensor
    return tensor.new_empty_strided(shape, strides).copy_(tensor)
