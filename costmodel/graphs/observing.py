"""Lets a profiler see each node of a compiled graph as it runs."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from typing import Any

import torch

from costmodel.graphs.graph import Node

Observer = Callable[[Node], AbstractContextManager[Any]]  # each node runs inside the context that it returns

_observer: ContextVar[Observer | None] = ContextVar("observer", default=None)


def current_observer() -> Observer | None:
    return _observer.get() or (_profiler_event if torch.autograd._profiler_enabled() else None)


@contextmanager
def observing(observer: Observer) -> Iterator[None]:
    token = _observer.set(observer)
    try:
        yield
    finally:
        _observer.reset(token)


def graph_event() -> AbstractContextManager[Any]:
    """Around the launch of a CUDA graph, whose nodes the host does not see."""
    return torch.profiler.record_function("costmodel::graph") if torch.autograd._profiler_enabled() else nullcontext()


def _profiler_event(node: Node) -> AbstractContextManager[Any]:
    return torch.profiler.record_function(f"costmodel::{node.label} {node.module}".rstrip())
