"""Passes that make one kernel of two, so that the tensor between them is never stored."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from costmodel.graphs.graph import Graph, KernelNode, read_by
from costmodel.graphs.operators import PRODUCTS
from costmodel.kernels.lowering.fusion import fuses_whole
from costmodel.tasks.formula import Formula
from costmodel.tasks.printer import canonical

LIGHT = frozenset({"elementwise", "batch_norm"})
MOST_STATEMENTS = 24


def joined(producer: KernelNode, consumer: KernelNode) -> KernelNode:
    statements = producer.statements + consumer.statements
    return replace(
        consumer,
        statements=statements,
        reads=read_by(statements, [*producer.reads, *consumer.reads]),
        kinds=producer.kinds + consumer.kinds,
        origins=producer.origins + consumer.origins,
        operands=producer.operands if producer.kinds[0] in ("convolution", "pool") else (),
        packed=producer.packed or consumer.packed,
    )


def fuse_epilogues(graph: Graph) -> None:
    """Elementwise work moves into the product before it."""
    _fuse(
        graph,
        lambda producer, consumer: bool(PRODUCTS.intersection(producer.kinds)) and LIGHT.issuperset(consumer.kinds),
    )


def fuse_elementwise(graph: Graph) -> None:
    """Elementwise work and reductions along rows join each other, as the parts of an RMS norm do."""

    def suits(producer: KernelNode, consumer: KernelNode) -> bool:
        # A broadcast or a pool would compute the producer's values several times.
        repeats = math.prod(producer.output.shape) < math.prod(consumer.output.shape) and LIGHT.issuperset(
            producer.kinds
        )
        return PRODUCTS.isdisjoint(producer.kinds + consumer.kinds) and "pool" not in consumer.kinds and not repeats

    _fuse(graph, suits)


def _fuse(graph: Graph, suits: Callable[[KernelNode, KernelNode], bool]) -> None:
    """The fused node stands where the consumer stood, so all that either reads is ready."""
    returned, changed = graph.returned, True
    while changed:
        changed, writers, readers = False, graph.writers(), graph.readers()
        for node in [node for node in graph.nodes if isinstance(node, KernelNode)]:
            for buffer in node.reads:
                producer = writers.get(buffer)
                if not isinstance(producer, KernelNode) or len(readers[buffer]) > 1 or buffer in returned:
                    continue
                if (
                    suits(producer, node)
                    and not node.reads_flat(buffer)
                    and _is_sound(graph, fused := joined(producer, node))
                ):
                    graph.substitute(node, fused)
                    graph.nodes.remove(producer)
                    writers[fused.output], changed = fused, True
                    break


def _is_sound(graph: Graph, node: KernelNode) -> bool:
    """Attention is several kernels anyway, and takes only a copy, which becomes the layout of its output."""
    if "attention" in node.kinds:
        return node.origins[-1].label == "clone" and node.kinds[-2] == "attention"
    return len(node.statements) <= MOST_STATEMENTS and _is_one_kernel(canonical(graph.formula(node)[0]))


@lru_cache(maxsize=4096)
def _is_one_kernel(formula: Formula) -> bool:
    stage = fuses_whole(formula)
    return bool(stage and (stage.contraction or stage.nests_well or stage.row_wise))
