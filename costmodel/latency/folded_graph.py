"""A forward pass as the graph model reads it: equal launches, such as those of repeated layers, are one node."""

import math
from dataclasses import dataclass

import numpy as np

from costmodel.kernels.library import (
    Attention,
    Convolution,
    Elementwise,
    Gemm,
    LibraryKernel,
    RowWise,
    WindowKernel,
)
from costmodel.latency.launch_graph import LaunchGraph
from costmodel.latency.lowering import Launch
from costmodel.latency.operations import Operation, TensorSpec
from costmodel.models.library.lowering import operator_of

WIDEST_ALIGNMENT = 64  # in values; more makes no difference
LONGEST_RUN = 4096  # of contiguous values; likewise
MAX_32_BIT_INDEX = 2**31  # kernels for larger tensors use slower 64-bit arithmetic
# None of them grows with the batch, so what is learned at timm's large batches serves small ones.
SHAPE_FEATURES = (
    *("n", "k", "alignment.n", "alignment.k", "alignment.m", "batched", "bias", "transposed.a", "transposed.b"),
    *("taps", "taps.width", "stride", "dilation", "width", "alignment.width", "groups", "channels_last"),
    *("keys", "queries", "inputs", "strided", "large", "operands"),
    *(f"{side}.{name}" for side in ("in", "out") for name in ("bytes", "rank", "contiguous", "channels_last", "dense")),
    *(f"{side}.{name}" for side in ("in", "out") for name in ("run", "alignment", "last")),
)


@dataclass(frozen=True)
class FoldedGraph:
    """Each field but the last two has an entry for each node. It holds for any GPU."""

    launches: list[Launch]
    shapes: np.ndarray  # a row of `SHAPE_FEATURES`
    counts: np.ndarray  # how often it runs
    edges: np.ndarray  # [2, edges], from the node that writes a tensor to one that reads it
    node_of_launch: np.ndarray

    @classmethod
    def of(cls, graph: LaunchGraph) -> "FoldedGraph":
        nodes: dict[tuple[Launch, Operation], int] = {}
        pairs = zip(graph.launches, graph.calls, strict=True)
        node_of = [nodes.setdefault((launch, call.operation), len(nodes)) for launch, call in pairs]
        edges = {(node_of[source], node_of[at]) for at, sources in enumerate(graph.producers) for source in sources}
        return cls(
            launches=[launch for launch, _ in nodes],
            shapes=np.array([_shape_row(launch.kernel, operation) for launch, operation in nodes], np.float32),
            counts=np.bincount(node_of),
            edges=np.array(sorted(edges), int).reshape(-1, 2).T,
            node_of_launch=np.array(node_of),
        )

    @property
    def kernels(self) -> list[LibraryKernel]:
        return [launch.kernel for launch in self.launches]

    @property
    def words(self) -> list[tuple[str, str]]:
        """What each node is to PyTorch, and what it is to the model of kernels."""
        return [(f"operator={each.operator}", f"kernel={operator_of(each.kernel)}") for each in self.launches]


def _shape_row(kernel: LibraryKernel, operation: Operation) -> list[float]:
    features = _kernel_features(kernel)
    features["operands"] = math.log2(1 + len(operation.inputs))
    features["large"] = any(spec.count >= MAX_32_BIT_INDEX for spec in (*operation.inputs, *operation.outputs))
    for side, specs in (("in", operation.inputs), ("out", operation.outputs)):
        if specs:
            largest = max(specs, key=lambda spec: spec.stored_bytes)
            features |= {f"{side}.{name}": value for name, value in _layout_features(largest).items()}
    return [features.get(name, math.nan) for name in SHAPE_FEATURES]


def _kernel_features(kernel: LibraryKernel) -> dict[str, float]:
    if isinstance(kernel, Gemm):
        transposed = {"transposed.a": kernel.layout[0] == "t", "transposed.b": kernel.layout[1] == "t"}
        flags = {"batched": kernel.batch > 1, "bias": kernel.bias, **transposed}
        rows = {"alignment.m": _alignment(kernel.m)} if kernel.batch > 1 else {}
        return _side("n", kernel.n) | _side("k", kernel.k) | flags | rows
    if isinstance(kernel, WindowKernel):
        return _window_features(kernel)
    if isinstance(kernel, Attention):
        return _side("k", kernel.depth) | {"keys": math.log2(kernel.keys), "queries": math.log2(kernel.queries)}
    if isinstance(kernel, RowWise):
        return _side("n", kernel.columns)
    assert isinstance(kernel, Elementwise)
    return {"inputs": math.log2(1 + kernel.inputs), "strided": kernel.strided}


def _window_features(kernel: WindowKernel) -> dict[str, float]:
    features = {
        "taps": math.log2(math.prod(kernel.filter)),
        "taps.width": math.log2(kernel.filter[1]),
        "stride": math.log2(kernel.stride[1]),
        "dilation": math.log2(kernel.dilation[1]),
        "channels_last": kernel.channels_last,
        **_side("width", kernel.output_sides[1]),
    }
    if not isinstance(kernel, Convolution) or kernel.groups == kernel.channels:
        return features | _side("n", kernel.channels)
    group = _side("n", kernel.outputs // kernel.groups) | _side("k", kernel.channels // kernel.groups)
    return features | group | {"groups": math.log2(kernel.groups)}


def _layout_features(spec: TensorSpec) -> dict[str, float]:
    unit_sizes = [size for size, stride in zip(spec.shape, spec.strides, strict=True) if stride == 1]
    run = max([1, *unit_sizes])
    return {
        "bytes": math.log2(spec.item_bytes),
        "rank": len(spec.shape),
        "contiguous": spec.is_contiguous,
        "channels_last": spec.is_channels_last,
        "dense": spec.is_dense,
        "run": math.log2(min(run, LONGEST_RUN)),
        "alignment": _alignment(run),
        "last": math.log2(min(max((1, *spec.shape[-1:])), LONGEST_RUN)),
    }


def _side(name: str, size: int) -> dict[str, float]:
    return {name: math.log2(size), f"alignment.{name}": _alignment(size)}


def _alignment(size: int) -> float:
    return math.log2(math.gcd(size, WIDEST_ALIGNMENT))
