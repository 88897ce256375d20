"""Lays images out with their channels last, so that vectors run along channels."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node, View
from costmodel.graphs.library_layouts import takes_any_layout
from costmodel.graphs.operators import WINDOW_KINDS
from costmodel.tasks.affine import plain

Order = tuple[int, ...]  # a buffer's axes, from the outermost in memory to the innermost

CHANNELS = (1,)  # the axis of an image's channels, and of a filter's input channels
DEPTHWISE_CHANNELS = (1, 0)  # a depthwise filter has one input channel, so its output channels go last


def reordered(tensor: torch.Tensor) -> torch.Tensor:
    """Changes a layout. A library node's result is copied if it does not lie as its buffer should, which is enough."""
    return tensor


def propagate_layouts(graph: Graph) -> None:
    """Convolutions and pools write channels last, as does what follows them, until a reshape needs the old order."""
    _reorder_outputs(graph)
    _reorder_operands(graph)
    _restore_traced_orders(graph)


def _reorder_outputs(graph: Graph) -> None:
    readers = graph.readers()
    for node in graph.kernels:
        order = _output_order(graph, node)
        if order and not graph.is_pinned(node.output, readers[node.output]):
            graph.orders[node.output] = order


def _output_order(graph: Graph, node: KernelNode) -> Order | None:
    rank = len(node.output.shape)
    if _has_window(node):
        for origin in node.origins:
            result = origin.results[0]
            if result and len(result.shape) == rank:
                return _order_ending_with(result, CHANNELS)
    for buffer in node.reads:
        if buffer in graph.orders and not buffer.static and len(buffer.shape) == rank:
            return graph.orders[buffer]
    return None


def _reorder_operands(graph: Graph) -> None:
    """Gives each convolution and pool a channels-last copy of the operands that do not lie so already."""
    kernel_outputs = {node.output for node in graph.kernels}
    copies: dict[tuple[Buffer, Order], Buffer] = {}
    for original in filter(_has_window, graph.kernels):
        for view, order in _operand_orders(original):
            buffer = view.buffer
            node = graph.writers()[original.output]  # redirecting an operand replaces the node
            if not order or buffer in graph.orders or buffer not in node.reads or graph.is_pinned(buffer, [node]):
                continue
            if original.kinds[0] == "pool" and buffer in kernel_outputs:
                continue
            if (buffer, order) not in copies:
                copies[buffer, order] = _insert_copy(graph, buffer, order, before=node)
            graph.redirect(buffer, copies[buffer, order], only=node)
    graph.fold(*(copy for copy in copies.values() if copy.static))


def _restore_traced_orders(graph: Graph) -> None:
    """Gives each call that depends on how its arguments lie a copy of them in the old order."""
    for node in [node for node in graph.nodes if not takes_any_layout(node)]:
        for buffer in [buffer for buffer in node.reads if buffer in graph.orders]:
            copy = _insert_copy(graph, buffer, None, before=node)
            position = graph.nodes.index(node)
            graph.redirect(buffer, copy, only=node)
            node = graph.nodes[position]


def _operand_orders(node: KernelNode) -> list[tuple[View, Order | None]]:
    image = node.operands[0]
    orders = [(image, _order_ending_with(image, CHANNELS))]
    if node.kinds[0] == "convolution":
        filters = node.operands[1]
        depthwise = filters.shape[1] == 1 < image.shape[1]
        orders.append((filters, _order_ending_with(filters, DEPTHWISE_CHANNELS if depthwise else CHANNELS)))
    return orders


def _insert_copy(graph: Graph, buffer: Buffer, order: Order | None, before: Node) -> Buffer:
    copy = buffer.like()
    if order:
        graph.orders[copy] = order
    whole = View.whole(buffer)
    node = LibraryNode(function=reordered, arguments=(whole,), results=(replace(whole, buffer=copy),))
    graph.substitute(before, node, before)
    return copy


def _has_window(node: KernelNode) -> bool:
    return node.kinds[0] in WINDOW_KINDS and bool(node.operands) and len(node.operands[0].shape) > 2


def _order_ending_with(view: View, last_axes: Sequence[int]) -> Order | None:
    """The order of a buffer that puts these axes of its view last. None if it lies so, or the view is not whole."""
    if not view.is_whole:
        return None
    axes = [*(axis for axis in range(len(view.shape)) if axis not in last_axes), *last_axes]
    order = tuple(view.subscripts.index(plain(view.indices[axis])) for axis in axes)
    return None if order == tuple(range(len(order))) else order
