"""Replays a compiled network as one CUDA graph, since launching its kernels one by one takes longer than they run."""

import gc
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakValueDictionary

import torch

from costmodel.graphs.execution import Binding, Execution, Lane
from costmodel.graphs.graph import Buffer, Graph, LibraryNode
from costmodel.graphs.observing import graph_event
from costmodel.graphs.operators import OPERATORS
from costmodel.graphs.steps import Values, flat
from costmodel.graphs.streams import current_stream, is_capturing

# A capture that fails can leave PyTorch's allocator and generator unusable. So only operators that are known never
# to wait for the GPU are captured: ATen's core and pointwise ones, those that we cover, and those named here.
CAPTURABLE_TAGS = frozenset({torch.Tag.core, torch.Tag.pointwise})
CAPTURABLE_PREFIXES = (
    "_fused_rms_norm", "_scaled_dot_product", "_thnn_fused", "_transformer_encoder", "_native_multi_head",
    "_upsample", "_weight_norm", "adaptive_", "all", "arange", "avg_pool", "baddbmm", "dot", "eye", "fill", "glu",
    "lift_fresh", "linalg_vector_norm", "linspace", "log_sigmoid", "logsumexp", "masked_fill", "max_pool", "mv",
    "new_", "ones", "pixel_", "_prelu", "reflection_pad", "replication_pad", "roll", "stack", "std", "tril", "triu",
    "upsample", "var", "zero",
)  # fmt: skip
# These take a CPU tensor of one value as a kernel argument, with no copy to the GPU.
TAKE_HOST_SCALARS = frozenset({"add", "sub", "rsub", "mul", "div"})

_capture_lock = threading.Lock()  # PyTorch allows one capture at a time in a process
_pools: WeakValueDictionary[tuple[torch.device, int], "GraphPool"] = WeakValueDictionary()


class GraphPool:
    """The memory pool of all the graphs that replay on one stream.

    They cannot overlap, so they share their temporaries. That is safe only while `lock` is held from a replay until
    its outputs are copied out.
    """

    def __init__(self, device: torch.device) -> None:
        self.lock = threading.Lock()
        self._device = device
        # Nothing is warmed up on this stream, so cuBLAS allocates its workspace for it inside the pool.
        self._capture_stream = torch.cuda.Stream(device)
        self._first_graph: torch.cuda.CUDAGraph | None = None  # PyTorch forgets a pool with its last graph

    def capture(self, work: Callable[[], Values]) -> tuple[torch.cuda.CUDAGraph, Values]:
        """Records what `work` queues, without running it. Unlike `torch.cuda.graph`, it never waits for the GPU."""
        with _capture_lock, _no_collection(), torch.cuda.device(self._device), torch.cuda.stream(self._capture_stream):
            graph = torch.cuda.CUDAGraph()
            pool = None if self._first_graph is None else self._first_graph.pool()
            graph.capture_begin(pool=pool, capture_error_mode="thread_local")
            try:
                values = work()
            finally:
                graph.capture_end()
            if self._first_graph is None:
                self._first_graph = graph
        return graph, values


@dataclass(frozen=True)
class Recording:
    """One captured call, with the static tensors that it reads and writes."""

    graph: torch.cuda.CUDAGraph
    pool: GraphPool
    inputs: list[tuple[int, Buffer, torch.Tensor]]  # each with its position among the arguments
    outputs: Values

    def replay(self, arguments: Sequence[Any]) -> Values:
        """Returns copies of the outputs, so that a later call never overwrites an earlier result."""
        for position, buffer, static in self.inputs:
            static.copy_(flat(buffer, arguments[position]))
        with self.pool.lock, graph_event():
            self.graph.replay()
            return Values({buffer: static.clone() for buffer, static in self.outputs.items()})


class Replayer:
    """Runs an `Execution` as a CUDA graph, with one graph for each stream and set of weights.

    Weights are read in place, and other inputs are copied into static tensors. A set of weights is captured at its
    second call, so weights that move or change at every call cost no captures.
    """

    def __init__(self, execution: Execution) -> None:
        self.replays = 0
        self._execution = execution
        self._failed = False
        graph = execution.graph
        read = graph.readers()
        self._copied_inputs = [
            (position, buffer)
            for position, buffer in graph.inputs.items()
            if buffer in read and position not in graph.weights.positions
        ]
        self._written_outputs = graph.returned - set(graph.inputs.values())
        self._recordings: WeakKeyDictionary[Binding, Recording | None] = WeakKeyDictionary()

    def __call__(self, arguments: Sequence[Any]) -> list[Any]:
        execution = self._execution
        if self._failed or is_capturing(execution.device):
            return execution(arguments)
        lane = execution.lane()
        with lane.lock, torch.no_grad(), torch._C._DisableAutocast():
            binding = execution.binding(lane, arguments)
            if recording := self._recordings.get(binding):
                values = recording.replay(arguments)
                self.replays += 1
            else:
                # This also warms up: it loads the kernels and makes this thread's cuBLAS and cuDNN handles.
                values = execution.run(lane, binding.values, arguments)
                seen_before = binding in self._recordings
                self._recordings[binding] = self._record(lane, binding, arguments) if seen_before else None
            return execution.outputs(values, arguments)

    def _record(self, lane: Lane, binding: Binding, arguments: Sequence[Any]) -> Recording | None:
        execution = self._execution
        pool = _current_pool(execution.device)
        # What is made in inference mode cannot be written outside it, as a later call may have to.
        with torch.inference_mode(False), torch.no_grad():
            inputs = []
            static_arguments = list(arguments)
            for position, buffer in self._copied_inputs:
                static_arguments[position] = torch.empty(buffer.size, dtype=buffer.dtype, device=buffer.device)
                inputs.append((position, buffer, static_arguments[position]))
            try:
                graph, values = pool.capture(lambda: execution.run(lane, binding.values, static_arguments))
            except RuntimeError as error:
                self._failed = True
                warnings.warn(f"costmodel cannot capture a CUDA graph, so it launches plainly: {error}", stacklevel=2)
                return None
            outputs = Values({buffer: flat(buffer, values[buffer]) for buffer in self._written_outputs})
        return Recording(graph, pool, inputs, outputs)


def capture_obstacle(graph: Graph, device: torch.device) -> str | None:
    """Why this graph cannot be captured on this device, or None if it can."""
    # A replay repeats the value that a host scalar had at the capture, so that value must follow from no input.
    fixed_scalars = {buffer for buffer in graph.constants if buffer.static and _is_host_scalar(buffer, device)}
    for node in graph.nodes:
        if not isinstance(node, LibraryNode):
            continue
        if not _never_waits(node):
            return f"{node.label} may wait for the GPU"
        if fixed_scalars.issuperset(node.reads) and all(_is_host_scalar(buffer, device) for buffer in node.writes):
            fixed_scalars.update(node.writes)
            continue
        allowed = fixed_scalars if node.label in TAKE_HOST_SCALARS else set()
        # Only the first result counts, since attention also returns an unused seed on the host.
        for buffer in (*node.reads, *node.writes[:1]):
            if buffer.device != device and buffer not in allowed:
                return f"{node.label} uses a tensor on {buffer.device}"
    return None


def _is_host_scalar(buffer: Buffer, device: torch.device) -> bool:
    return buffer.device != device and buffer.device.type == "cpu" and not buffer.shape


def _never_waits(node: LibraryNode) -> bool:
    if not isinstance(node.function, torch._ops.OpOverload):
        return True  # one of the passes' own helpers
    if not node.pure:
        return False
    if "index_put" in node.label:  # with a mask, it counts the selected values on the host
        return all(view.buffer.dtype not in (torch.bool, torch.uint8) for view in node.views)
    return (
        node.label in OPERATORS
        or node.label.startswith(CAPTURABLE_PREFIXES)
        or not CAPTURABLE_TAGS.isdisjoint(node.function.tags)
    )


def _current_pool(device: torch.device) -> GraphPool:
    key = device, current_stream(device)
    with _capture_lock:
        pool = _pools.get(key)
        if pool is None:
            pool = _pools[key] = GraphPool(device)
    return pool


@contextmanager
def _no_collection() -> Iterator[None]:
    """The garbage collector could destroy another CUDA graph, which CUDA forbids during a capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
