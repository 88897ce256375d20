"""Passes that make one kernel of two, so that the tensor between them is never stored."""

from collections.abc import Callable
from dataclasses import replace
from functools import lru_cache

from costmodel.graphs.graph import Graph, KernelNode, read_by
from costmodel.graphs.operators import GEMM_KINDS, POINTWISE_KINDS, WINDOW_KINDS
from costmodel.kernels.lowering.fusion import fuses_whole
from costmodel.tasks.formula import Formula
from costmodel.tasks.printer import canonical
from costmodel.tasks.symbols import hint

MAX_STATEMENTS = 24  # of one fused kernel


def has_gemm(node: KernelNode) -> bool:
    return not GEMM_KINDS.isdisjoint(node.kinds)


def is_pointwise(node: KernelNode) -> bool:
    return POINTWISE_KINDS.issuperset(node.kinds)


def fused(producer: KernelNode, consumer: KernelNode) -> KernelNode:
    """One node with the statements of both, which writes the consumer's output."""
    statements = producer.statements + consumer.statements
    return replace(
        consumer,
        statements=statements,
        reads=read_by(statements, [*producer.reads, *consumer.reads]),
        kinds=producer.kinds + consumer.kinds,
        origins=producer.origins + consumer.origins,
        operands=producer.operands if producer.kinds[0] in WINDOW_KINDS else (),
        packed=producer.packed or consumer.packed,
    )


def fuse_epilogues(graph: Graph) -> None:
    """Moves elementwise work into the GEMM before it."""

    def is_epilogue(producer: KernelNode, consumer: KernelNode) -> bool:
        return has_gemm(producer) and is_pointwise(consumer)

    _fuse_pairs(graph, is_epilogue)
    # A written-out activation reads the GEMM several times, so its parts must be joined first.
    products = {node.output for node in graph.kernels if has_gemm(node)}

    def is_activation(producer: KernelNode, consumer: KernelNode) -> bool:
        is_chain = is_pointwise(producer) and is_pointwise(consumer) and producer.output.size == consumer.output.size
        return is_chain and not products.isdisjoint(producer.reads)

    _fuse_pairs(graph, is_activation)
    _fuse_pairs(graph, is_epilogue)


def fuse_elementwise(graph: Graph) -> None:
    """Joins elementwise work and reductions along rows, such as the parts of an RMS norm."""

    def suits(producer: KernelNode, consumer: KernelNode) -> bool:
        if has_gemm(producer) or has_gemm(consumer):
            return False
        # A broadcast or a pool would compute the producer's values several times.
        broadcasts = is_pointwise(producer) and hint(producer.output.size) < hint(consumer.output.size)
        return not broadcasts and "pool" not in consumer.kinds

    _fuse_pairs(graph, suits)


def _fuse_pairs(graph: Graph, suits: Callable[[KernelNode, KernelNode], bool]) -> None:
    """Fuses producers into their only consumers until no pair suits."""
    returned = graph.returned
    changed = True
    while changed:
        changed = False
        writers = graph.writers()
        readers = graph.readers()
        for consumer in graph.kernels:
            for buffer in consumer.reads:
                producer = writers.get(buffer)
                if not isinstance(producer, KernelNode) or len(readers[buffer]) > 1 or buffer in returned:
                    continue
                if not suits(producer, consumer) or consumer.reads_flat(buffer):
                    continue
                node = fused(producer, consumer)
                if _is_worth_fusing(graph, node):
                    graph.substitute(consumer, node)  # where the consumer stood, all that either reads is ready
                    graph.nodes.remove(producer)
                    writers[node.output] = node
                    changed = True
                    break


def _is_worth_fusing(graph: Graph, node: KernelNode) -> bool:
    if "attention" in node.kinds:
        # Attention is several kernels anyway. It takes only a copy, which becomes the layout of its output.
        return node.origins[-1].label == "clone" and node.kinds[-2] == "attention"
    if len(node.statements) > MAX_STATEMENTS:
        return False
    formula, _ = graph.formula(node)
    return _is_one_kernel(canonical(formula.with_sizes(hint) if graph.scope else formula))


@lru_cache(maxsize=4096)
def _is_one_kernel(formula: Formula) -> bool:
    stage = fuses_whole(formula)
    return bool(stage and (stage.contraction or stage.nests_well or stage.row_wise))
