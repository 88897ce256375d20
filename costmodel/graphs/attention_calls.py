"""Turns attention into calls of the CPU's fused routine, and drops the copies around them, which it does not need."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

import torch

from costmodel.graphs.graph import Buffer, Graph, KernelNode, LibraryNode, Node, View, axes_of
from costmodel.graphs.routines.attention import DTYPES, MASK_DTYPES, fused_attention
from costmodel.tasks.affine import Affine, Index, plain, row_major
from costmodel.tasks.symbols import are_equal

PYTORCHS_ATTENTION = "_scaled_dot_product_flash_attention_for_cpu"
REPEATED_RANK = 5  # Hugging Face copies shared key heads as [batches, key heads, repeats, keys, depth]

Writers = Mapping[Buffer, Node]


def use_attention_routine(graph: Graph) -> Graph:
    """Rewrites PyTorch's own attention in a traced graph, and lets `match_attention` use the routine too."""
    graph.fuses_attention = True
    used = graph.returned | graph.readers().keys()
    for node in list(graph.nodes):
        if not isinstance(node, LibraryNode) or node.label != PYTORCHS_ATTENTION:
            continue
        q, k, v, *settings = node.arguments
        dropout, causal = (*settings, False, False)[:2]
        mask = node.keywords.get("attn_mask")
        if dropout or not used.isdisjoint(node.writes[1:]) or not routine_takes(q, k, v, mask):
            continue
        keywords = {"scale": node.keywords.get("scale"), "causal": causal, "safe": True}
        call = replace(
            node, function=fused_attention, arguments=(q, k, v, mask), keywords=keywords, results=node.results[:1]
        )
        graph.substitute(node, call)
        bypass_copies(graph, call)
    graph.drop_unused()
    return graph


def routine_takes(q: View, k: View, v: View, mask: View | None) -> bool:
    if any(view.size == 0 or view.buffer.device.type != "cpu" for view in (q, k, v)):
        return False
    if mask and mask.buffer.dtype not in MASK_DTYPES:
        return False
    same_heads = are_equal(q.shape[:1], k.shape[:1]) and are_equal(k.shape[:-1], v.shape[:-1])
    return same_heads and q.buffer.dtype in DTYPES and q.buffer.dtype == k.buffer.dtype == v.buffer.dtype


def bypass_copies(graph: Graph, call: LibraryNode) -> None:
    """Makes a call of the routine read what its operands were copied from, and write where its result is copied to."""
    writers = graph.writers()
    q, k, v, mask = call.arguments
    k, v = (_before_copy(view, writers) for view in (k, v))
    shared_k, shared_v = (_before_repeating(view, writers) for view in (k, v))
    if shared_k.shape[1] == shared_v.shape[1]:
        k, v = shared_k, shared_v
    direct = replace(call, arguments=(_before_copy(q, writers), k, v, mask and _before_conversion(mask, writers)))
    graph.substitute(call, direct)
    _write_in_place_of_copy(graph, direct)


def as_call(node: Node | None) -> LibraryNode | None:
    """The call into PyTorch that a node stands for, on the views that it reads now. None if it stands for several."""
    if not isinstance(node, KernelNode):
        return node
    origin = node.origins[0]
    if len(node.origins) > 1 or node.output not in origin.writes or len(node.operands) != len(origin.views):
        return None
    return origin.with_views(dict(zip(origin.views, node.operands, strict=True)).__getitem__)


def reindexed(view: View, indices: Sequence[Index], positions: Sequence[Affine]) -> View:
    """The view over `indices` of another view's values at `positions`."""
    subscripts = view.load(positions).subscripts
    if view.flat:
        return View.from_offset(view.buffer, tuple(indices), subscripts[0])
    return View(view.buffer, tuple(indices), subscripts)


def _writing_call(view: View, writers: Writers, label: str) -> LibraryNode | None:
    call = as_call(writers.get(view.buffer))
    return call if call and call.label == label else None


def _through(view: View, call: LibraryNode) -> View | None:
    """For a view of an elementwise call's result, the view of the same positions in its first operand."""
    result = call.results[0]
    source = call.arguments[0]
    if view.flat or result is None or not result.is_whole:
        return None
    positions = dict(zip(result.subscripts, view.subscripts, strict=True))
    aligned = zip(source.shape, result.indices[len(result.shape) - len(source.shape) :], strict=True)
    return reindexed(
        source, view.indices, [Affine() if size == 1 else positions[plain(axis)] for size, axis in aligned]
    )


def _before_copy(view: View, writers: Writers) -> View:
    """A copy that makes each row contiguous is worth keeping."""
    copy = _writing_call(view, writers, "clone")
    source = copy and _through(view, copy)
    return source if source and source.offset.factor(source.indices[-1]) == 1 else view


def _before_repeating(view: View, writers: Writers) -> View:
    """Keys or values with each shared head only once."""
    shape = view.buffer.shape
    may_be_copied = len(shape) == REPEATED_RANK and view.shape[1] == shape[1] * shape[2]
    heads = shape[1:3] if may_be_copied else (1, view.shape[1])  # a single head is repeated by a stride of 0
    indices = axes_of((view.shape[0], *heads, *view.shape[2:]))
    batch, head, repeat, key, column = indices
    split = reindexed(view, indices, [plain(batch), row_major([head, repeat]), plain(key), plain(column)])
    source = _before_copy(split, writers)
    if source.offset.factor(repeat) != 0:
        return view
    kept = axes_of((batch.extent, head.extent, key.extent, column.extent))
    return reindexed(source, kept, [*map(plain, kept[:2]), Affine(), *map(plain, kept[2:])])


def _before_conversion(mask: View, writers: Writers) -> View:
    """The mask of bool from which PyTorch made one of zeros and minus infinity."""
    where = _writing_call(mask, writers, "where")
    if not where or [_number(value, writers) for value in where.arguments[1:]] != [0, -math.inf]:
        return mask
    condition = _through(mask, where)
    return condition if condition and condition.buffer.dtype == torch.bool else mask


def _number(value: View | float, writers: Writers) -> float | None:
    if not isinstance(value, View):
        return value
    call = _writing_call(value, writers, "scalar_tensor")
    return call.arguments[0] if call else None


def _write_in_place_of_copy(graph: Graph, call: LibraryNode) -> None:
    """Where only a copy with its axes in another order reads the result, the routine writes that copy."""
    (result,) = call.results
    assert result is not None
    readers = graph.readers()[result.buffer]
    copy = as_call(readers[0]) if len(readers) == 1 and result.buffer not in graph.returned else None
    if not copy or copy.label != "clone":
        return
    source = copy.arguments[0]
    (target,) = copy.results
    if source.flat or source.size != result.size or target is None:
        return
    written_at = dict(zip(source.subscripts, result.subscripts, strict=True))
    positions = [Affine() if index.extent == 1 else written_at.get(plain(index)) for index in source.indices]
    found = [position for position in positions if position is not None]
    if len(found) < len(positions):
        return
    moved = reindexed(target, result.indices, found)
    graph.substitute(call, replace(call, results=(moved,), operations=call.operations + copy.operations))
    graph.nodes.remove(readers[0])
