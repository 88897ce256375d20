"""Graph passes. Each rewrites a graph in place and keeps its outputs, whichever passes ran before it."""

from collections.abc import Callable, Iterable

from costmodel.graphs.graph import Graph
from costmodel.graphs.passes import attention, constants, fusion, layouts, weights


def reuse_buffers(graph: Graph) -> None:
    graph.reuses_buffers = True


def tune(graph: Graph) -> None:
    graph.tunes = True


# In the fixed order.
PASSES: dict[str, Callable[[Graph], None]] = {
    "fold_constants": constants.fold_constants,
    "share_subexpressions": constants.share_subexpressions,
    "fold_batch_norms": weights.fold_batch_norms,
    "merge_linears": weights.merge_linears,
    "match_attention": attention.match_attention,
    "propagate_layouts": layouts.propagate_layouts,
    "fuse_epilogues": fusion.fuse_epilogues,
    "fuse_elementwise": fusion.fuse_elementwise,
    "pack_weights": weights.pack_weights,
    "reuse_buffers": reuse_buffers,
    "tune": tune,
}


def checked_names(names: Iterable[str] | str) -> tuple[str, ...]:
    """The passes that a user asked for: "all", "none", one name, or several."""
    if names == "all":
        return tuple(PASSES)
    if names == "none":
        return ()
    listed = (names,) if isinstance(names, str) else tuple(names)
    for name in listed:
        if name not in PASSES:
            raise ValueError(f"unknown pass {name!r}; use auto, all, none, or a list of {', '.join(PASSES)}")
    return listed


def apply(graph: Graph, names: Iterable[str]) -> Graph:
    for name in names:
        PASSES[name](graph)
        graph.drop_unused()
    return graph
