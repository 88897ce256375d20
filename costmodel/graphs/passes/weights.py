"""Passes that rewrite frozen weights, once for each set of them."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial

import torch

from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, View
from costmodel.graphs.library_layouts import takes_spaced_rows
from costmodel.graphs.node_builder import NodeBuilder
from costmodel.graphs.operators import gemm
from costmodel.graphs.passes.fusion import has_gemm
from costmodel.tasks.formula import Call, Load, Value


def fold_batch_norms(graph: Graph) -> None:
    """Moves each batch norm's scale into the weights of the convolution before it, which leaves an addition."""
    scaled = []
    for convolution, norm in list(foldable_batch_norms(graph)):
        scale = norm.operands[1]
        unscaled = norm.with_values(partial(_without_factor, scale.buffer))
        addition = replace(unscaled, kinds=("elementwise",), operands=())
        # The scale is computed just before the norm, so the convolution moves down to there.
        graph.nodes.remove(convolution)
        graph.substitute(norm, convolution, addition)
        position = graph.nodes.index(convolution)
        for weight in convolution.operands[1:]:
            copy = weight.buffer.like()
            if weight.buffer in graph.orders:
                graph.orders[copy] = graph.orders[weight.buffer]
            graph.redirect(weight.buffer, copy, only=graph.nodes[position])
            result = replace(weight, buffer=copy)
            graph.nodes.insert(position, LibraryNode(function=scale_rows, arguments=(weight, scale), results=(result,)))
            position += 1
            scaled.append(copy)
    graph.fold(*scaled)


def foldable_batch_norms(graph: Graph) -> Iterator[tuple[KernelNode, KernelNode]]:
    """Each convolution with frozen weights, and the batch norm that alone reads it."""
    writers = graph.writers()
    readers = graph.readers()
    returned = graph.returned
    for norm in graph.kernels:
        if norm.kinds != ("batch_norm",) or not norm.operands:
            continue
        x, scale = norm.operands
        convolution = writers.get(x.buffer)
        if not isinstance(convolution, KernelNode) or convolution.kinds != ("convolution",):
            continue
        if x != convolution.origins[0].results[0] or len(readers[x.buffer]) > 1 or x.buffer in returned:
            continue
        if all(view.buffer.static and view.is_whole for view in (scale, *convolution.operands[1:])):
            yield convolution, norm


def scale_rows(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return weight * scale.view(-1, *[1] * (weight.ndim - 1))


def _without_factor(factor: Buffer, value: Value) -> Value:
    if isinstance(value, Call):
        last = value.arguments[-1]
        if isinstance(last, Load) and last.tensor == factor.name:
            return value.operands[0]
    return value


def merge_linears(graph: Graph) -> None:
    """Makes one wider GEMM of the linear layers that share an input. Each one's readers take their own columns."""
    # Merging one group may replace the nodes of another, so groups are remembered by their outputs.
    for outputs in [[node.output for node in group] for group in parallel_linears(graph)]:
        writers = {node.output: node for node in graph.kernels}
        _merge(graph, [writers[output] for output in outputs])


def parallel_linears(graph: Graph) -> list[list[KernelNode]]:
    """The groups of linear layers that have one input, such as attention's queries, keys and values."""
    groups = defaultdict(list)
    readers = graph.readers()
    frozen_inputs = {buffer for buffer in graph.inputs.values() if buffer.static}
    for node in graph.kernels:
        if node.kinds != ("linear",):
            continue
        x, weight, *bias = node.operands
        frozen = all(view.buffer in frozen_inputs for view in (weight, *bias))
        bias_is_a_row = all(view.shape == weight.shape[-1:] for view in bias)
        own_readers = readers[node.output]
        may_move = not graph.is_pinned(node.output, own_readers) and all(map(takes_spaced_rows, own_readers))
        if frozen and bias_is_a_row and may_move:
            groups[x, bool(bias)].append(node)
    return [group for group in groups.values() if len(group) > 1]


def join_transposed(weights: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([weight.t() for weight in weights])


def _merge(graph: Graph, group: Sequence[KernelNode]) -> None:
    first = group[0]
    x = first.operands[0]
    rows, depth = x.shape
    width = sum(node.output.shape[1] for node in group)
    merged = first.output.like((rows, width))
    builder = NodeBuilder(View.whole(merged))
    weight = builder.derive(join_transposed, (width, depth), [node.operands[1] for node in group])
    bias = None
    if len(first.operands) > 2:
        bias = builder.derive(join_transposed, (width,), [node.operands[2] for node in group])
    value = gemm(builder, x, replace(weight, indices=weight.indices[::-1]), bias)
    origins = [origin for node in group for origin in node.origins]
    graph.substitute(first, *builder.prologue, builder.node(value, "linear", origins))
    graph.nodes = [node for node in graph.nodes if node not in group]
    graph.fold(*(buffer for node in builder.prologue for buffer in node.writes))
    start = 0
    for node in group:
        graph.redirect(node.output, merged, partial(_columns_from, start, merged))
        start += node.output.shape[1]


def _columns_from(start: int, merged: Buffer, view: View) -> View:
    row, column = view.subscripts
    return replace(view, buffer=merged, subscripts=(row, column.shifted(start)))


def pack_weights(graph: Graph) -> None:
    """Tells each GEMM that its weights are frozen, so that their panels and Winograd transforms are made in advance."""
    gemms = set(filter(has_gemm, graph.kernels))
    graph.nodes = [replace(node, packed=True) if node in gemms else node for node in graph.nodes]
    graph.fold(*(buffer for node in gemms for buffer in node.reads if buffer.static))
