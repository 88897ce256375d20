"""Which calls into PyTorch may be given tensors that lie otherwise than they did when the graph was traced.

Some ATen operators trust their callers to have made a tensor contiguous, as `native_group_norm` does. Others address
its whole storage, as `as_strided_scatter` does, and a custom operator may even keep it.
"""

import torch

from costmodel.graphs.graph import KernelNode, Node
from costmodel.graphs.operators import OPERATORS
from costmodel.graphs.routines.registry import WRITERS

# Besides the pointwise operators and those that we cover.
ANY_LAYOUT_PREFIXES = (
    "_adaptive_avg_pool", "adaptive_max_pool", "avg_pool", "max", "reflection_pad", "replication_pad", "upsample",
    "var",
)  # fmt: skip
NEED_CONTIGUITY = frozenset({"native_group_norm"})  # of the operators that we cover


def takes_any_layout(node: Node) -> bool:
    if isinstance(node, KernelNode):  # a group norm's kernel is right in any layout, but its rows should be contiguous
        return NEED_CONTIGUITY.isdisjoint(origin.label for origin in node.origins)
    if not node.operations:  # the calls that passes add are ours too
        return True
    if not node.pure or node.label in NEED_CONTIGUITY or _is_attention(node):
        return False
    is_pointwise = torch.Tag.pointwise in getattr(node.function, "tags", ())
    is_covered = node.label in OPERATORS or node.label in WRITERS
    return is_pointwise or is_covered or node.label.startswith(ANY_LAYOUT_PREFIXES)


def takes_spaced_rows(node: Node) -> bool:
    """Whether a node may be given some of the columns of a wider matrix, or a part of the arena."""
    return takes_any_layout(node) or _is_attention(node)


def _is_attention(node: Node) -> bool:
    """PyTorch's attention needs only its last axis to be contiguous."""
    return node.label in OPERATORS and OPERATORS[node.label].kind == "attention"
