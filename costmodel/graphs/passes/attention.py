"""Finds attention that was written out as a GEMM, a softmax and a GEMM."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import reduce

from costmodel.graphs.attention_calls import as_call, bypass_copies, reindexed, routine_takes
from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node, View, axes_of
from costmodel.graphs.node_builder import NodeBuilder
from costmodel.graphs.operators import EXACT_EXP, POINTWISE_KINDS, QUICK_EXP
from costmodel.graphs.passes.fusion import fused
from costmodel.graphs.routines.attention import RANK, fused_attention
from costmodel.tasks.affine import Index, plain, row_major
from costmodel.tasks.formula import Call, Reduce, Value, call

PATH_KINDS = POINTWISE_KINDS | {"softmax", "bmm"}
SOFTMAXES = {"_softmax": False, "_safe_softmax": True}  # whether each gives zeros for a row of minus infinity


def match_attention(graph: Graph) -> None:
    """Makes a call of the fused routine of each, where the device has one that can do it.

    Any other becomes one task, so that the scale and mask go into the first GEMM and the scores stay in scratch.
    """
    while path := next(attention_paths(graph), None):
        if graph.fuses_attention and (call := _routine_call(path)):
            _replace_path(graph, path, call)
            bypass_copies(graph, call)
        else:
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
    return _is_all_in_order(left) and left.buffer.shape[-2:] == left.shape[-2:] and left.buffer is not right.buffer


def _is_all_in_order(view: View) -> bool:
    terms = view.offset.terms
    dense_terms = tuple(term for term in row_major(view.indices).terms if term in terms or term[0].extent > 1)
    return terms == dense_terms and view.buffer.size == view.size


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


def _routine_call(path: Sequence[KernelNode]) -> LibraryNode | None:
    """None unless the path is a GEMM, any factors, at most one added mask, a softmax of the rows, and a GEMM."""
    calls = [call for call in map(as_call, path) if call]
    if len(calls) < len(path) or not _passes_scores_in_order(calls):
        return None
    first, *steps, softmax, last = calls
    shape = softmax.arguments[0].shape
    if softmax.label not in SOFTMAXES or softmax.arguments[1] not in (-1, len(shape) - 1):
        return None
    mask = None
    if steps and steps[-1].label == "add" and not steps[-1].keywords:
        scores = path[len(steps) - 1].output
        addition = steps.pop()
        added = [view for view in addition.views if view.buffer is not scores]
        if len(added) != 1:
            return None
        mask = added[0]
        shape = next(view.shape for view in addition.views if view.buffer is scores)
    factors = [factor for factor in map(_factor, steps) if factor is not None]
    if len(factors) < len(steps) or len(shape) > RANK or (mask and len(mask.shape) > RANK):
        return None
    batches, heads = (1, 1, *shape[:-2])[-2:]
    q = _with_heads(first.arguments[0], batches, heads)
    k = _with_heads(first.arguments[1], batches, heads, transposed=True)
    v = _with_heads(last.arguments[1], batches, heads)
    if not routine_takes(q, k, v, mask):
        return None
    return LibraryNode(
        function=fused_attention,
        arguments=(q, k, v, mask),
        keywords={"scale": math.prod(factors, start=1.0), "causal": False, "safe": SOFTMAXES[softmax.label]},
        results=(View.whole(path[-1].output.like((*q.shape[:-1], v.shape[-1]))),),
        flops=first.flops + last.flops,
        operations=len(path),
    )


def _passes_scores_in_order(calls: Sequence[LibraryNode]) -> bool:
    """Whether each call reads the scores as the one before wrote them, with at most their batch axes regrouped."""
    views = []
    for writer, reader in itertools.pairwise(calls):
        views += [view for view in (*writer.results, *reader.views) if view and view.buffer in writer.writes]
    return all(view.shape[-2:] == views[0].shape[-2:] and _is_all_in_order(view) for view in views)


def _factor(call: LibraryNode) -> float | None:
    """The number by which a call multiplies its operand, if that is all it does."""
    match call.label, call.arguments:
        case "mul", (View(), int() | float() as number):
            return number
        case "div", (View(), int() | float() as number) if number:
            return 1 / number
    return None


def _with_heads(operand: View, batches: int, heads: int, transposed: bool = False) -> View:
    """A batched GEMM's operand, with its batch split into batches and heads."""
    order = -1 if transposed else 1
    indices = axes_of((batches, heads, *operand.shape[1:][::order]))
    return reindexed(operand, indices, [row_major(indices[:2]), *map(plain, indices[2:][::order])])


def _replace_path(graph: Graph, path: Sequence[KernelNode], node: Node) -> None:
    """`node` writes the values of the last GEMM in the same order, but with batch axes of its own."""
    *earlier, last = path
    (output,) = node.writes
    graph.substitute(last, node)
    graph.nodes = [other for other in graph.nodes if other not in earlier]
    graph.redirect(last.output, output, lambda view: View.from_offset(output, view.indices, view.offset))


def _fuse_path(graph: Graph, path: Sequence[KernelNode]) -> None:
    *scoring, closing, last = path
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
    _replace_path(graph, path, replace(fused(probabilities, second_gemm), kinds=("attention",)))


def _with_quick_exp(value: Value) -> Value:
    match value:
        case Call(function, (argument,)) if function == EXACT_EXP:
            return call(QUICK_EXP, argument)
    return value
