"""Places buffers in one arena, so that those never alive together share memory and stay in cache."""

from collections.abc import Collection, Sequence

from costmodel.graphs.graph import Buffer, KernelNode, LibraryNode, Node
from costmodel.graphs.passes.layouts import reordered

ALIGNMENT = 1024


def arena_offsets(nodes: Sequence[Node], returned: Collection[Buffer]) -> tuple[dict[Buffer, int], int]:
    """Of our kernels' outputs, each in the first gap that holds it; and the arena's size."""
    last = {buffer: at for at, node in enumerate(nodes) for buffer in node.reads}
    # These may hand their argument on, or keep it.
    lent = {b for n in nodes if isinstance(n, LibraryNode) and (n.function is reordered or not n.pure) for b in n.reads}
    offsets: dict[Buffer, int] = {}
    alive: list[Buffer] = []
    for at, node in enumerate(nodes):
        alive = [buffer for buffer in alive if last[buffer] >= at]
        if (
            isinstance(node, KernelNode)
            and node.output in last
            and node.output not in returned
            and node.output not in lent
        ):
            start = 0
            for other in sorted(alive, key=offsets.__getitem__):
                if start + node.output.size_bytes <= offsets[other]:
                    break
                start = offsets[other] + -(-other.size_bytes // ALIGNMENT) * ALIGNMENT
            offsets[node.output] = start
            alive.append(node.output)
    return offsets, max((start + buffer.size_bytes for buffer, start in offsets.items()), default=0)
