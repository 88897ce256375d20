"""What a graph's structure says about each pass, before any has run. These are the selector's features."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable

from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node
from costmodel.graphs.operators import WINDOW_KINDS
from costmodel.graphs.passes.attention import attention_paths
from costmodel.graphs.passes.fusion import has_gemm, is_pointwise
from costmodel.graphs.passes.weights import foldable_batch_norms, parallel_linears
from costmodel.tasks.symbols import hint

# A node's effort is counted in FLOPs.
FLOPS_PER_BYTE = 8  # moving a byte takes about as long as these
NODE_FLOPS = 1e6  # a node's own overhead takes about as long as these
SHARED_FUSION_WEIGHT = 0.25  # `fuse_elementwise` gets this much credit for a node that `fuse_epilogues` could take


def structure(graph: Graph) -> dict[str, float]:
    """For each pass, the share of the graph's effort that it could touch. `forms` counts the distinct kernels."""
    total_effort = sum(map(_effort, graph.nodes)) or 1.0

    def share(nodes: Iterable[Node]) -> float:
        return sum(map(_effort, nodes)) / total_effort

    def share_of_bytes(size_bytes: int) -> float:
        return FLOPS_PER_BYTE * size_bytes / total_effort

    kernels = graph.kernels
    gemms = list(filter(has_gemm, kernels))
    epilogues, chained = _fusable(graph)
    calls = Counter(map(_call, graph.nodes))
    weight_bytes = _bytes(buffer for node in gemms for buffer in node.reads if buffer.static)
    return {
        "fold_constants": share(node for node in graph.nodes if node.writes and node.writes[0].static),
        "share_subexpressions": share(node for node in graph.nodes if calls[_call(node)] > 1),
        "fold_batch_norms": share(norm for _, norm in foldable_batch_norms(graph)),
        "merge_linears": share(node for group in parallel_linears(graph) for node in group),
        "match_attention": share(node for path in attention_paths(graph) for node in path),
        "propagate_layouts": share(node for node in kernels if node.kinds[0] in WINDOW_KINDS),
        "fuse_epilogues": share(epilogues),
        "fuse_elementwise": share(chained - epilogues) + SHARED_FUSION_WEIGHT * share(chained & epilogues),
        "pack_weights": math.sqrt(share_of_bytes(weight_bytes)),
        "reuse_buffers": share_of_bytes(_bytes(node.output for node in kernels)),
        "tune": share(gemms),
        "forms": len({(node.kinds, node.output.shape, *(buffer.shape for buffer in node.reads)) for node in kernels}),
    }


def _effort(node: Node) -> float:
    return NODE_FLOPS + node.flops + FLOPS_PER_BYTE * _bytes([*node.reads, *node.writes])


def _bytes(buffers: Iterable[Buffer]) -> int:
    return sum(hint(buffer.size_bytes) for buffer in buffers)


def _fusable(graph: Graph) -> tuple[set[KernelNode], set[KernelNode]]:
    """The kernels that could join a GEMM's epilogue, and those that could join a producer that is no GEMM."""
    readers = graph.readers()
    writers = {node.output: node for node in graph.kernels}
    epilogues: set[KernelNode] = set()
    chained: set[KernelNode] = set()
    for node in graph.kernels:
        producers = [writers[buffer] for buffer in node.reads if buffer in writers and len(readers[buffer]) == 1]
        if is_pointwise(node) and any(producer in epilogues or has_gemm(producer) for producer in producers):
            epilogues.add(node)
        if not has_gemm(node) and not all(map(has_gemm, producers)):
            chained.add(node)
    return epilogues, chained


def _call(node: Node) -> Hashable:
    origin = node if isinstance(node, LibraryNode) else node.origins[0]
    numbers = (argument for argument in origin.arguments if isinstance(argument, int | float))
    return origin.function, *origin.views, *numbers
