"""Passes that rewrite weights, once for each set of them."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import torch

from costmodel.graphs.graph import Graph, KernelNode, LibraryNode, View
from costmodel.graphs.operators import PRODUCTS, product
from costmodel.graphs.sketch import Sketch
from costmodel.tasks.formula import Call, Load, Value


def foldable_batch_norms(graph: Graph) -> Iterator[tuple[KernelNode, KernelNode]]:
    """Each convolution with the batch norm that alone reads it."""
    writers, readers, returned = graph.writers(), graph.readers(), graph.returned
    for norm in list(graph.nodes):
        if isinstance(norm, KernelNode) and norm.kinds == ("batch_norm",):
            (x, scale), layer = norm.operands, writers.get(norm.operands[0].buffer)
            if isinstance(layer, KernelNode) and layer.kinds == ("convolution",) and x == layer.origins[0].results[0]:
                fixed = all(view.buffer.static and view.is_whole for view in (scale, *layer.operands[1:]))
                if fixed and len(readers[x.buffer]) == 1 and x.buffer not in returned:
                    yield layer, norm


def scaled_outputs(weight: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return weight * scale.view(-1, *[1] * (weight.ndim - 1))


def fold_batch_norms(graph: Graph) -> None:
    """The scale goes into the convolution's weights, which leaves an addition."""
    scaled = []
    for layer, norm in list(foldable_batch_norms(graph)):
        scale = norm.operands[1]

        def unscaled(part: Value, name: str = scale.buffer.name) -> Value:
            last = part.arguments[-1] if isinstance(part, Call) else None
            return part.operands[0] if isinstance(last, Load) and last.tensor == name else part

        graph.substitute(norm, replace(norm.with_values(unscaled), kinds=("elementwise",), operands=()))
        # The scale is computed just before the norm, so the convolution moves down to there.
        graph.nodes.remove(layer)
        at = next(at for at, node in enumerate(graph.nodes) if norm.output in node.writes)
        graph.nodes.insert(at, layer)
        for view in layer.operands[1:]:
            scaled.append(new := view.buffer.like())
            graph.orders |= {new: graph.orders[view.buffer]} if view.buffer in graph.orders else {}
            graph.redirect(view.buffer, new, only=graph.nodes[at])
            result = replace(view, buffer=new)
            graph.nodes.insert(at, LibraryNode(function=scaled_outputs, arguments=(view, scale), results=(result,)))
            at += 1
    graph.fold(*scaled)


def parallel_linears(graph: Graph) -> list[list[KernelNode]]:
    """Those of one input, such as attention's queries, keys and values."""
    groups, readers = defaultdict(list), graph.readers()
    for node in graph.nodes:
        if isinstance(node, KernelNode) and node.kinds == ("linear",):
            x, *weights = node.operands
            plain = (
                all(w.buffer.static and w.buffer in graph.inputs.values() for w in weights)
                and weights[-1].shape[-1:] == node.output.shape[-1:]
            )
            if (
                plain
                and all(len(bias.shape) == 1 for bias in weights[1:])
                and not graph.is_pinned(node.output, readers[node.output])
            ):
                groups[x, len(weights)].append(node)
    return [group for group in groups.values() if len(group) > 1]


def joined_outputs(weights: list[torch.Tensor]) -> torch.Tensor:
    return torch.cat([weight.t() for weight in weights])


def merge_linears(graph: Graph) -> None:
    """One wider product, whose readers each take their columns."""
    for outputs in [[node.output for node in group] for group in parallel_linears(graph)]:
        group = [node for node in map(graph.writers().get, outputs) if isinstance(node, KernelNode)]
        (x, *weights), width = group[0].operands, sum(output.shape[1] for output in outputs)
        sketch = Sketch(View.whole(merged := outputs[0].like((x.shape[0], width))))
        w, *bias = (
            sketch.derive(joined_outputs, (width, *view.shape[:-1]), [node.operands[at] for node in group])
            for at, view in enumerate(weights, 1)
        )
        value = product(sketch, x, replace(w, indices=w.indices[::-1]), *bias)
        graph.substitute(
            group[0], *sketch.before, sketch.node(value, "linear", [o for node in group for o in node.origins])
        )
        graph.nodes = [node for node in graph.nodes if node not in group]
        graph.fold(*(view.buffer for view in (w, *bias)))
        start = 0
        for output in outputs:

            def place(view: View, start: int = start) -> View:
                return replace(view, buffer=merged, subscripts=(view.subscripts[0], view.subscripts[1].shifted(start)))

            graph.redirect(output, merged, place)
            start += output.shape[1]


def pack_weights(graph: Graph) -> None:
    """Products take their weights as frozen, so their panels and Winograd transforms are made in advance."""
    products = [node for node in graph.nodes if isinstance(node, KernelNode) and PRODUCTS.intersection(node.kinds)]
    graph.nodes = [replace(node, packed=True) if node in products else node for node in graph.nodes]
    graph.fold(*(buffer for node in products for buffer in node.reads if buffer.static))
