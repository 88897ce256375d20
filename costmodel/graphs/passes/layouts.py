"""Images with their channels last, so that vectors run along channels."""

from dataclasses import replace

import torch

from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, View
from costmodel.tasks.affine import plain


def reordered(tensor: torch.Tensor) -> torch.Tensor:
    """A library node's result is copied if it does not lie as its buffer should, and that is all this needs."""
    return tensor


def propagate_layouts(graph: Graph) -> None:
    """Convolutions and pools write channels last, as does what follows them, until a reshape needs the old order."""
    readers, writers, copies = graph.readers(), graph.writers(), dict[tuple[Buffer, tuple[int, ...]], Buffer]()
    kernels = [node for node in graph.nodes if isinstance(node, KernelNode)]
    for node in kernels:
        follows = [
            graph.orders[b]
            for b in node.reads
            if b in graph.orders and not b.static and len(b.shape) == len(node.output.shape)
        ]
        result = next(
            (
                origin.results[0]
                for origin in node.origins
                if origin.results[0] and len(origin.results[0].shape) == len(node.output.shape)
            ),
            None,
        )
        order = _order(result, last=[1]) if result and _is_windowed(node) else next(iter(follows), None)
        if order and not graph.is_pinned(node.output, readers[node.output]):
            graph.orders[node.output] = order
    for node in filter(_is_windowed, kernels):
        x, *weights = node.operands
        depthwise = bool(weights) and weights[0].shape[1] == 1 < x.shape[1]
        for view, last in ((x, [1]), *((w, [1, 0] if depthwise else [1]) for w in weights[:1])):
            order, current = _order(view, last), graph.writers()[node.output]
            if (
                not order
                or view.buffer in graph.orders
                or view.buffer not in current.reads
                or graph.is_pinned(view.buffer, [current])
            ):
                continue
            if not isinstance(writers.get(view.buffer), KernelNode) or node.kinds[0] == "convolution":
                if (view.buffer, order) not in copies:
                    copy = copies[view.buffer, order] = view.buffer.like()
                    whole, graph.orders[copy] = View.whole(view.buffer), order
                    graph.substitute(
                        current,
                        LibraryNode(function=reordered, arguments=(whole,), results=(replace(whole, buffer=copy),)),
                        current,
                    )
                graph.redirect(view.buffer, copies[view.buffer, order], only=current)
    graph.fold(*(copy for copy in copies.values() if copy.static))


def _is_windowed(node: KernelNode) -> bool:
    return node.kinds[0] in ("convolution", "pool") and bool(node.operands) and len(node.operands[0].shape) > 2


def _order(view: View, last: list[int]) -> tuple[int, ...] | None:
    """Of the buffer's axes, so that the view's `last` ones end it. None if it lies so already, or is not whole."""
    if not view.is_whole:
        return None
    wanted = [*(axis for axis in range(len(view.shape)) if axis not in last), *last]
    order = tuple(view.subscripts.index(plain(view.indices[axis])) for axis in wanted)
    return None if order == tuple(range(len(order))) else order
