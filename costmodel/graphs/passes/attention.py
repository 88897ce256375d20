"""Finds attention that was written out as a product, a softmax and a product."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import reduce

from costmodel.graphs.graph import Graph, KernelNode, View
from costmodel.graphs.passes.fusing import LIGHT, joined
from costmodel.graphs.sketch import Sketch
from costmodel.tasks.affine import Index, row_major
from costmodel.tasks.formula import Reduce, call


def written_out(graph: Graph) -> Iterator[list[KernelNode]]:
    """From the first product to the second. Nothing else reads what lies between them."""
    writers, readers, returned = graph.writers(), graph.readers(), graph.returned
    for last in graph.nodes:
        if not isinstance(last, KernelNode) or last.kinds != ("bmm",):
            continue
        shares, path = last.operands[0], [last]
        dense = shares.offset.terms == tuple(
            t for t in row_major(shares.indices).terms if t in shares.offset.terms or t[0].extent > 1
        )
        if (
            not dense
            or shares.buffer.shape[-2:] != shares.shape[-2:]
            or math.prod(shares.buffer.shape) != math.prod(shares.shape)
        ):
            continue
        candidates = [shares.buffer] * (shares.buffer is not last.operands[1].buffer)
        while len(path) == 1 or path[0].kinds[0] != "bmm":
            size = math.prod(shares.shape)
            own = [b for b in candidates if len(readers[b]) == 1 and b not in returned and math.prod(b.shape) == size]
            nodes = [
                n
                for b in own
                if isinstance(n := writers.get(b), KernelNode) and (len(path) == 1 or not path[0].reads_flat(b))
            ]
            if not (nodes := [node for node in nodes if set(node.kinds) <= {*LIGHT, "softmax", "bmm"}]):
                break
            path.insert(0, nodes[0])
            candidates = nodes[0].reads
        else:
            if any("softmax" in node.kinds for node in path):
                yield path


def match_attention(graph: Graph) -> None:
    """As one task its scale and mask go into the first product, and its scores stay in one workspace."""
    while path := next(written_out(graph), None):
        *before, last = path
        scores, values = reduce(joined, before), last.operands[1]
        sketch = Sketch(View.whole(output := last.output.like((*scores.output.shape[:-1], values.shape[-1]))))
        (*batch, i, d), j = sketch.out, Index("j", values.shape[-2])
        terms = call(
            "mul", sketch.read(View.whole(scores.output), [*batch, i, j]), sketch.read(values, [row_major(batch), j, d])
        )
        node = replace(
            joined(scores, sketch.node(Reduce("sum", (j,), terms), "bmm", last.origins)), kinds=("attention",)
        )
        graph.substitute(last, node)
        graph.nodes = [other for other in graph.nodes if other not in before]
        graph.redirect(last.output, output, lambda view: View.at(output, view.indices, view.offset))
