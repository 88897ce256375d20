"""Records the ATen operations of one real run. That is many times quicker than tracing with fake tensors."""

import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.flop_counter import flop_registry

from costmodel.graphs.decompositions import DECOMPOSITIONS
from costmodel.graphs.graph import Buffer, Graph, LibraryNode, View, axes_of
from costmodel.tasks.affine import Affine, plain

aten = torch.ops.aten
DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Trace:
    graph: Graph  # all of library nodes
    result: Any
    given: dict[LibraryNode, tuple[Any, Any]]  # each node's real arguments, to time the library with
    refusal: str | None  # why the graph cannot stand for other inputs

    def fresh(self) -> Graph:
        return Graph(self.graph.inputs, self.graph.constants, list(self.graph.nodes), list(self.graph.outputs))


def trace(function: Callable[..., Any], arguments: Sequence[Any], weights: Collection[int] = ()) -> Trace:
    """The run is a real one, with its side effects. `weights` are the positions of the arguments that seldom change."""
    recorder = _Recorder(arguments, weights)
    modes = torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
    with recorder:
        result = torch.func.functionalize(function)(*arguments)
    recorder.graph.outputs = [recorder.view(x) if isinstance(x, torch.Tensor) else x for x in tree_leaves(result)]
    if modes != (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")):
        recorder.refuse("it switches gradients or autocast on or off")
    recorder.graph.drop_unused()
    return Trace(recorder.graph, result, recorder.given, recorder.refusal)


def is_scalar_argument(value: Any) -> bool:
    """How torch.compile passes a Python float that varies."""
    return isinstance(value, torch.Tensor) and not value.ndim and value.dtype == torch.float64 and value.is_cpu


class _Recorder(TorchDispatchMode):
    def __init__(self, arguments: Sequence[Any], weights: Collection[int]) -> None:
        super().__init__()
        self.graph, self.given = Graph({}, {}, [], []), dict[LibraryNode, Any]()
        self.refusal: str | None = None
        self._views: dict[int, View] = {}
        self._starts: dict[Buffer, int] = {}  # in their storage
        self._alive: list[torch.Tensor] = []  # so that no id is used twice
        self._scalars = {id(argument) for argument in arguments if is_scalar_argument(argument)}
        for position, argument in enumerate(arguments):
            if isinstance(argument, torch.Tensor):
                if id(argument) in self._views:
                    self.refuse("it is given one tensor twice")
                self.graph.inputs[position] = self._new(argument, static=position in weights).buffer

    def refuse(self, cause: str) -> None:
        self.refusal = self.refusal or cause

    def view(self, tensor: torch.Tensor) -> View:
        if id(tensor) not in self._views:
            self.graph.constants[self._new(tensor, static=True).buffer] = tensor
        return self._views[id(tensor)]

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        with self:
            if function in DECOMPOSITIONS and (result := DECOMPOSITIONS[function](*arguments, **keywords)) is not None:
                return result
            # In inference mode, composite operations arrive whole.
            if (result := function.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        result = function(*arguments, **keywords)
        if not (function is aten._local_scalar_dense.default and id(arguments[0]) in self._scalars):
            self._record(function, arguments, keywords, result)
        return result

    def _record(self, function: Any, arguments: Any, keywords: Any, result: Any) -> None:
        results = list(result) if isinstance(result, list | tuple) else [result]
        self._judge(function, arguments, keywords, results)
        tensors = [leaf for leaf in tree_leaves((arguments, keywords)) if isinstance(leaf, torch.Tensor)]
        if not all(map(_is_plain, tensors + [r for r in results if isinstance(r, torch.Tensor)])):
            return self.refuse("it has tensors that are sparse, complex or of a subclass")
        views = list(map(self.view, tensors))
        pure = function.namespace == "aten" and any(isinstance(item, torch.Tensor) for item in results)
        static, written = pure and all(view.buffer.static for view in views), []
        for item in results:
            base = _base(item, tensors) if isinstance(item, torch.Tensor) else None
            if base is not None:
                self._alias(item, base)
            written.append(self._new(item, static) if isinstance(item, torch.Tensor) and base is None else None)
        if any(written) or not pure:
            listed = [list(a) if isinstance(a, tuple) else a for a in arguments]
            given, named = tree_map_only(torch.Tensor, self.view, (tuple(listed), keywords))
            flops = _flops(function, arguments, keywords, result)
            node = LibraryNode(
                function=function,
                arguments=given,
                keywords=named,
                results=tuple(written),
                pure=pure,
                flops=flops,
                operations=1,
            )
            self.graph.nodes.append(node)
            self.given[node] = arguments, keywords

    def _judge(self, function: Any, arguments: Any, keywords: Any, results: list[Any]) -> None:
        named = (
            dict(zip((argument.name for argument in function._schema.arguments), arguments, strict=False)) | keywords
        )
        masked = function is aten.index.Tensor and any(
            i is not None and i.dtype in (torch.bool, torch.uint8) for i in arguments[1]
        )
        if function._schema.is_mutable or ("batch_norm" in function.__name__ and named.get("training")):
            self.refuse("it changes its inputs or its buffers")
        elif torch.Tag.nondeterministic_seeded in function.tags and (
            "attention" not in function.__name__ or named.get("dropout_p")
        ):
            self.refuse("it draws random numbers")
        elif masked or (function is not aten.index.Tensor and not DATA_DEPENDENT.isdisjoint(function.tags)):
            self.refuse(f"the size or value that {function.__name__} gives depends on the data")
        elif "attention" not in function.__name__ and any(isinstance(item, int | float) for item in results):
            self.refuse(f"{function.__name__} gives a number, which may depend on the data")

    def _new(self, tensor: torch.Tensor, static: bool) -> View:
        indices = axes_of(tensor.shape)
        if not _is_plain(tensor):
            self.refuse("it has tensors that are sparse, complex or of a subclass")
            return View.whole(Buffer((), tensor.dtype, tensor.device, static))
        by_stride = sorted(range(tensor.ndim), key=lambda axis: -tensor.stride()[axis])
        orders = [list(range(tensor.ndim)), *[[0, 2, 3, 1]] * (tensor.ndim == 4), by_stride]
        order = next((order for order in orders if _is_dense(tensor, order)), None)
        offset = Affine.of(zip(indices, tensor.stride(), strict=True))
        shape = (offset.highest + 1,) if order is None else tuple(tensor.shape[axis] for axis in order)
        buffer = Buffer(shape, tensor.dtype, tensor.device, static)
        self._starts[buffer] = int(tensor.storage_offset())
        subscripts = (offset,) if order is None else tuple(plain(indices[axis]) for axis in order)
        return self._remember(tensor, View(buffer, indices, subscripts, flat=order is None))

    def _alias(self, tensor: torch.Tensor, base: torch.Tensor) -> None:
        known, indices = self.view(base), axes_of(tensor.shape)
        if tensor.dtype != base.dtype:
            self.refuse("it reads a tensor's bytes as another dtype")
        offset = Affine.of(
            zip(indices, tensor.stride(), strict=True), int(tensor.storage_offset()) - self._starts.get(known.buffer, 0)
        )
        same = (tensor.shape, tensor.stride(), tensor.storage_offset()) == (
            base.shape,
            base.stride(),
            base.storage_offset(),
        )
        self._remember(tensor, known if same else View.from_offset(known.buffer, indices, offset))

    def _remember(self, tensor: torch.Tensor, view: View) -> View:
        self._alive.append(tensor)
        self._views[id(tensor)] = view
        return view


def _base(result: torch.Tensor, arguments: Sequence[torch.Tensor]) -> torch.Tensor | None:
    return next((tensor for tensor in arguments if tensor.untyped_storage() is result.untyped_storage()), None)


def _is_plain(tensor: torch.Tensor) -> bool:
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor.is_complex() or tensor.is_neg())


def _is_dense(tensor: torch.Tensor, order: Sequence[int]) -> bool:
    sizes = [tensor.shape[axis] for axis in order]
    steps = (tensor.stride(axis) == math.prod(sizes[at + 1 :]) for at, axis in enumerate(order) if sizes[at] > 1)
    return not tensor.numel() or all(steps)


def _flops(function: Any, arguments: Any, keywords: Any, result: Any) -> int:
    """Of products alone."""
    if "scaled_dot_product" in function.__name__:
        return 4 * arguments[0].numel() * arguments[1].shape[-2]
    count = flop_registry.get(function.overloadpacket)
    return int(count(*arguments, **keywords, out_val=result)) if count else 0
