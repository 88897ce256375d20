"""What a graph's structure says about each pass, before any has run."""

import math
from collections import Counter
from collections.abc import Iterable

from costmodel.graphs.graph import Graph, KernelNode, LibraryNode, Node
from costmodel.graphs.operators import PRODUCTS
from costmodel.graphs.passes.attention import written_out
from costmodel.graphs.passes.fusing import LIGHT
from costmodel.graphs.passes.weights import foldable_batch_norms, parallel_linears

FLOPS_PER_BYTE = 8  # the two take about as long
NODE_FLOPS = 1e6  # as long as a node's own overhead


def effort(node: Node) -> float:
    return NODE_FLOPS + node.flops + FLOPS_PER_BYTE * sum(buffer.size_bytes for buffer in (*node.reads, *node.writes))


def structure(graph: Graph) -> dict[str, float]:
    """For each pass, the share of the graph's effort that it could touch. And the graph's size, as `forms`."""
    writers, readers, total = graph.writers(), graph.readers(), sum(map(effort, graph.nodes)) or 1.0
    kernels = [node for node in graph.nodes if isinstance(node, KernelNode)]
    products = [node for node in kernels if PRODUCTS.intersection(node.kinds)]

    def share(nodes: Iterable[Node]) -> float:
        return sum(map(effort, nodes)) / total

    def producers(node: KernelNode) -> list[KernelNode]:
        return [p for b in node.reads if isinstance(p := writers.get(b), KernelNode) and len(readers[b]) == 1]

    epilogues: set[KernelNode] = set()
    for node in kernels:
        if LIGHT.issuperset(node.kinds) and any(
            p in epilogues or PRODUCTS.intersection(p.kinds) for p in producers(node)
        ):
            epilogues.add(node)
    light = [n for n in kernels if n not in products and any(PRODUCTS.isdisjoint(p.kinds) for p in producers(n))]
    calls = Counter(_call(node) for node in graph.nodes)
    stored = FLOPS_PER_BYTE * sum(node.output.size_bytes for node in kernels) / total
    return {
        "fold_constants": share(node for node in graph.nodes if node.writes and node.writes[0].static),
        "share_subexpressions": share(node for node in graph.nodes if calls[_call(node)] > 1),
        "fold_batch_norms": share(norm for _, norm in foldable_batch_norms(graph)),
        "merge_linears": share(node for group in parallel_linears(graph) for node in group),
        "match_attention": share(node for path in written_out(graph) for node in path),
        "propagate_layouts": share(node for node in kernels if node.kinds[0] in ("convolution", "pool")),
        "fuse_epilogues": share(epilogues),
        "fuse_elementwise": share(node for node in light if node not in epilogues)
        + share(n for n in light if n in epilogues) / 4,
        "pack_weights": math.sqrt(
            FLOPS_PER_BYTE * sum(b.size_bytes for n in products for b in n.reads if b.static) / total
        ),
        "reuse_buffers": stored,
        "tune": share(products),
        "forms": len({(node.kinds, node.output.shape, *(buffer.shape for buffer in node.reads)) for node in kernels}),
    }


def _call(node: Node) -> object:
    origin = node if isinstance(node, LibraryNode) else node.origins[0]
    return origin.function, *origin.views, *(a for a in origin.arguments if isinstance(a, int | float))
