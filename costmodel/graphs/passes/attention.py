"""Finds attention that was written out as a GEMM, a softmax and a GEMM."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from costmodel.graphs.graph import Buffer, Graph, KernelNode, Node, View
from costmodel.graphs.node_builder import NodeBuilder
from costmodel.graphs.operators import EXACT_EXP, POINTWISE_KINDS, QUICK_EXP
from costmodel.graphs.passes.fusion import fused
from costmodel.tasks.affine import Index, row_major
from costmodel.tasks.formula import Call, Reduce, Value, call

PATH_KINDS = POINTWISE_KINDS | {"softmax", "bmm"}


def match_attention(graph: Graph) -> None:
    """Makes one task of each, so that the scale and mask go into the first GEMM and the scores stay in scratch."""
    while path := next(attention_paths(graph), None):
        _fuse_path(graph, path)


def attention_paths(graph: Graph) -> Iterator[list[KernelNode]]:
    """The nodes from each first GEMM to its second. Nothing else reads what lies between them."""
    readers = graph.readers()
    returned = graph.returned
    private_writers = {
        buffer: node for buffer, node in graph.writers().items() if len(readers[buffer]) == 1 and buffer not in returned
    }
    for last in graph.kernels:
        if last.kinds == ("bmm",) and _reads_all_in_order(last):
            path = _path_to(last, private_writers)
            if any("softmax" in node.kinds for node in path):
                yield path


def _reads_all_in_order(gemm: KernelNode) -> bool:
    """Whether a GEMM's left operand is all of a buffer, with at most its batch axes merged."""
    left, right = gemm.operands[:2]
    terms = left.offset.terms
    dense_terms = tuple(term for term in row_major(left.indices).terms if term in terms or term[0].extent > 1)
    return (
        terms == dense_terms
        and left.buffer.shape[-2:] == left.shape[-2:]
        and left.buffer.size == left.size
        and left.buffer is not right.buffer
    )


def _path_to(last: KernelNode, private_writers: Mapping[Buffer, Node]) -> list[KernelNode]:
    """Walks back from the second GEMM's left operand to an earlier GEMM. The path is empty if there is none."""
    probabilities = last.operands[0].buffer
    path = [last]
    candidates = [probabilities]
    while True:
        writers = [private_writers.get(buffer) for buffer in candidates if buffer.size == probabilities.size]
        suitable = [node for node in writers if isinstance(node, KernelNode) and PATH_KINDS.issuperset(node.kinds)]
        if not suitable:
            return []
        node = suitable[0]
        path.insert(0, node)
        if node.kinds[0] == "bmm":
            return path
        candidates = [buffer for buffer in node.reads if not node.reads_flat(buffer)]


def _fuse_path(graph: Graph, path: Sequence[KernelNode]) -> None:
    *earlier, last = path
    *scoring, closing = earlier
    if closing.kinds == ("softmax",):
        closing = closing.with_values(_with_quick_exp)
    probabilities = reduce(fused, [*scoring, closing])
    values = last.operands[1]
    # The second GEMM is written anew, with the batch axes that the softmax has.
    output = last.output.like((*probabilities.output.shape[:-1], values.shape[-1]))
    builder = NodeBuilder(View.whole(output))
    *batch, i, d = builder.indices
    j = Index("j", values.shape[-2])
    probability = builder.read(View.whole(probabilities.output), [*batch, i, j])
    value = builder.read(values, [row_major(batch), j, d])
    second_gemm = builder.node(Reduce("sum", (j,), call("mul", probability, value)), "bmm", last.origins)
    graph.substitute(last, replace(fused(probabilities, second_gemm), kinds=("attention",)))
    graph.nodes = [node for node in graph.nodes if node not in earlier]
    graph.redirect(last.output, output, lambda view: View.from_offset(output, view.indices, view.offset))


def _with_quick_exp(value: Value) -> Value:
    match value:
        case Call(function, (argument,)) if function == EXACT_EXP:
            return call(QUICK_EXP, argument)
    return value
