"""Turns the ATen calls of one run into a graph of library nodes."""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only
from torch.utils.flop_counter import flop_registry

from costmodel.graphs.decompositions import DECOMPOSITIONS
from costmodel.graphs.graph import Buffer, Graph, LibraryNode, View, axes_of
from costmodel.graphs.side_effects import may_have_effects
from costmodel.tasks.affine import Affine, plain
from costmodel.tasks.symbols import hint, is_symbolic

aten = torch.ops.aten

DATA_DEPENDENT_TAGS = frozenset({torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape})
NUMBERS = (int, float, complex, torch.SymInt, torch.SymFloat, torch.SymBool)
CHANNELS_LAST = [0, 2, 3, 1]
CHANGES_INPUTS = "it changes its inputs or its buffers"


class Geometry(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int


class Untraceable(Exception):
    """A recorded graph could not stand for other calls. The message says why."""


class Recorder(TorchDispatchMode):
    """Records calls that have been functionalised.

    A strict recorder raises `Untraceable` before it would run a call with an effect. Any other notes the first such
    reason in `refusal` and records what it can, which is enough to list a network's layers.
    """

    def __init__(self, strict: bool, size: Callable[[Any], Any] | None = None) -> None:
        """With `size`, which converts PyTorch's symbolic sizes to ours, the run is on fake tensors."""
        super().__init__()
        self.module = ""  # whose calls are now being recorded
        self._size = size
        self._strict = strict
        self.refusal: str | None = None
        self.graph = Graph({}, {}, [], [])
        self.given: dict[LibraryNode, tuple[Any, Any]] = {}  # each node's real arguments and keywords
        self._views: dict[int, View] = {}  # by the tensor's id
        self._alive: list[torch.Tensor] = []  # so that no id is used twice
        self._storage_offsets: dict[Buffer, int] = {}
        self._known_scalars: dict[Buffer, Any] = {}
        self._viewed: dict[Buffer, Buffer] = {}  # for each view that became a copy, the buffer that it is a view of

    @contextmanager
    def refusing(self) -> Iterator[None]:
        """Around whatever may raise `Untraceable`."""
        try:
            yield
        except Untraceable as refusal:
            if self._strict:
                raise
            self.refusal = self.refusal or str(refusal)

    def add_input(self, position: int, tensor: torch.Tensor, static: bool, known_scalar: bool) -> None:
        """`known_scalar` says that the graph is used only for this value of the tensor, so it may be read."""
        require_plain_input(tensor)
        buffer = self._new_buffer(tensor, static).buffer
        self.graph.inputs[position] = buffer
        if known_scalar:
            self._known_scalars[buffer] = tensor.item()

    def view(self, tensor: torch.Tensor, literal: bool = False) -> View:
        """A tensor not seen before is a constant. Unless it is a literal, its owner may write to it between calls."""
        if id(tensor) not in self._views:
            if isinstance(tensor, FakeTensor):
                raise Untraceable("it has a tensor that no recorded call made")
            self.graph.constants[self._new_buffer(tensor, static=literal).buffer] = tensor
        return self._views[id(tensor)]

    def memory_of(self, buffer: Buffer) -> Buffer:
        """The buffer whose memory this one has in PyTorch."""
        return self._viewed.get(buffer, buffer)

    def __torch_dispatch__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        keywords = keywords or {}
        if function is torch.ops.prim.device.default:  # a fake tensor is asked for its device in this way
            return function(*arguments)
        with self:
            if function in DECOMPOSITIONS and (result := DECOMPOSITIONS[function](*arguments, **keywords)) is not None:
                return result
            # In inference mode, composite operations arrive whole.
            if (result := function.decompose(*arguments, **keywords)) is not NotImplemented:
                return result
        if function is aten._assert_tensor_metadata.default:  # it reads no value, and so holds at each call
            return function(*arguments, **keywords)
        if function is aten._local_scalar_dense.default and self.view(arguments[0]).buffer in self._known_scalars:
            return self._known_scalars[self.view(arguments[0]).buffer]
        with self.refusing():
            _require_repeatable(function, arguments, keywords)
        result = function(*arguments, **keywords)
        with self.refusing():
            self._record(function, arguments, keywords, result)
        return result

    def _record(self, function: Any, arguments: Any, keywords: Any, result: Any) -> None:
        results = list(result) if isinstance(result, list | tuple) else [result]
        # Attention also returns sequence lengths, which follow from the shapes.
        if "attention" not in function.__name__ and any(isinstance(item, NUMBERS) for item in results):
            raise Untraceable(f"{function.__name__} gives a number, which may depend on the data")
        leaves = tree_leaves((arguments, keywords))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        literal = function in (aten.lift_fresh.default, aten.lift_fresh_copy.default)
        views = [self.view(tensor, literal) for tensor in tensors]
        pure = not may_have_effects(function) and any(isinstance(item, torch.Tensor) for item in results)
        static = pure and all(view.buffer.static for view in views) and not self._has_symbols(leaves)

        written: list[View | None] = []
        call = function
        for item in results:
            base = _base(item, tensors) if isinstance(item, torch.Tensor) else None
            if not isinstance(item, torch.Tensor):
                written.append(None)
            elif base is None:
                written.append(self._new_buffer(item, static))
            elif _reads_alike(item, base):
                self._add_view(item, base)
                written.append(None)
            else:  # a buffer has one dtype, so this view becomes a copy
                call = _copying(function)
                copy = self._new_buffer(item, static)
                self._viewed[copy.buffer] = self.memory_of(self.view(base).buffer)
                written.append(copy)
        if pure and not any(written):
            return
        listed = tuple(list(argument) if isinstance(argument, tuple) else argument for argument in arguments)
        node = LibraryNode(
            function=call,
            arguments=tree_map(self._recorded, listed),
            keywords=tree_map(self._recorded, keywords),
            results=tuple(written),
            pure=pure,
            flops=_gemm_flops(function, arguments, keywords, result),
            operations=1,
            module=self.module,
        )
        self.graph.nodes.append(node)
        if self._size is None:
            self.given[node] = arguments, keywords

    def number(self, value: Any) -> Any:
        """Anything but a tensor, as the graph holds it."""
        return self._size(value) if self._size else value

    def _recorded(self, argument: Any) -> Any:
        return self.view(argument) if isinstance(argument, torch.Tensor) else self.number(argument)

    def _has_symbols(self, arguments: Sequence[Any]) -> bool:
        if self._size is None:
            return False
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                shape, strides, offset = self._geometry(argument)
                if any(map(is_symbolic, (*shape, *strides, offset))):
                    return True
            elif is_symbolic(self._size(argument)):
                return True
        return False

    def _geometry(self, tensor: torch.Tensor) -> Geometry:
        shape, strides = (tuple(map(self.number, sizes)) for sizes in (tensor.shape, tensor.stride()))
        return Geometry(shape, strides, self.number(tensor.storage_offset()))

    def _new_buffer(self, tensor: torch.Tensor, static: bool) -> View:
        require_plain(tensor)
        geometry = self._geometry(tensor)
        indices = axes_of(geometry.shape)
        order = _dense_order(geometry)
        if order is None:  # it has gaps or repeats, so the buffer is the stretch of memory that it spans
            offset = Affine.of(zip(indices, geometry.strides, strict=True))
            buffer = Buffer((offset.highest + 1,), tensor.dtype, tensor.device, static)
            view = View(buffer, indices, (offset,), flat=True)
        else:
            buffer = Buffer(tuple(geometry.shape[axis] for axis in order), tensor.dtype, tensor.device, static)
            view = View(buffer, indices, tuple(plain(indices[axis]) for axis in order))
        self._storage_offsets[buffer] = geometry.offset
        self._remember(tensor, view)
        return view

    def _add_view(self, tensor: torch.Tensor, base: torch.Tensor) -> None:
        view = self.view(base)
        geometry = self._geometry(tensor)
        if geometry != self._geometry(base):
            indices = axes_of(geometry.shape)
            start = geometry.offset - self._storage_offsets[view.buffer]
            offset = Affine.of(zip(indices, geometry.strides, strict=True), start)
            if all(geometry.shape) and not offset.within(view.buffer.size):
                raise Untraceable("it reads memory outside a tensor")
            view = View.from_offset(view.buffer, indices, offset)
        self._remember(tensor, view)

    def _remember(self, tensor: torch.Tensor, view: View) -> None:
        self._alive.append(tensor)
        self._views[id(tensor)] = view


def _require_repeatable(function: Any, arguments: Any, keywords: Any) -> None:
    name = function.__name__
    schema = function._schema
    given = {parameter.name: parameter.default_value for parameter in schema.arguments}
    given |= dict(zip(list(given), arguments, strict=False)) | keywords
    # Several of the batch norms update their running statistics although their schemas say that they do not.
    updates_statistics = given.get("running_mean") is not None and (given.get("training") or "stats" in name)
    if schema.is_mutable or updates_statistics:
        raise Untraceable(CHANGES_INPUTS)
    if torch.Tag.nondeterministic_seeded in function.tags:
        switched_off = given.get("dropout_p") == 0 or given.get("train") is False or given.get("training") is False
        if not switched_off:
            raise Untraceable("it draws random numbers")
    if function is aten.index.Tensor:  # only a mask makes its size depend on the data
        depends = any(index is not None and index.dtype in (torch.bool, torch.uint8) for index in arguments[1])
    else:
        depends = not DATA_DEPENDENT_TAGS.isdisjoint(function.tags)
    if depends:
        raise Untraceable(f"the size or value that {name} gives depends on the data")


def is_plain(tensor: Any) -> bool:
    """Whether a tensor is nothing but strided memory."""
    ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter, FakeTensor) and tensor.layout == torch.strided
    return ordinary and not (tensor.is_nested or tensor.is_quantized or tensor._is_zerotensor())


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether a tensor has neither gaps nor repeats."""
    return is_plain(tensor) and _dense_order(Geometry(tensor.shape, tensor.stride(), 0)) is not None


def require_plain(tensor: torch.Tensor) -> None:
    if not is_plain(tensor):
        raise Untraceable("it has tensors that are sparse, nested, quantised or of a subclass")


def require_plain_input(tensor: torch.Tensor) -> None:
    if tensor.is_neg() or tensor.is_conj():
        raise Untraceable("it is given a lazily negated or conjugated tensor")
    require_plain(tensor)


def _base(result: torch.Tensor, arguments: Sequence[torch.Tensor]) -> torch.Tensor | None:
    """The argument whose memory a result shares."""
    require_plain(result)
    return next((tensor for tensor in arguments if tensor.untyped_storage() is result.untyped_storage()), None)


def _reads_alike(view: torch.Tensor, base: torch.Tensor) -> bool:
    """Whether two tensors take the same bytes for the same number."""
    return view.dtype == base.dtype and view.is_conj() == base.is_conj() and view.is_neg() == base.is_neg()


def _copying(view_function: Any) -> Any:
    def copy(*arguments: Any, **keywords: Any) -> torch.Tensor:
        return view_function(*arguments, **keywords).clone()

    copy.__name__ = view_function.__name__
    return copy


def _dense_order(geometry: Geometry) -> list[int] | None:
    """An order of its axes in which a tensor is contiguous, if there is one. The usual ones are preferred."""
    rank = len(geometry.shape)
    orders = [list(range(rank))]
    if rank == len(CHANNELS_LAST):
        orders.append(CHANNELS_LAST)
    orders.append(sorted(range(rank), key=lambda axis: -hint(geometry.strides[axis])))
    return next((order for order in orders if _is_dense(geometry, order)), None)


def _is_dense(geometry: Geometry, order: Sequence[int]) -> bool:
    sizes = [geometry.shape[axis] for axis in order]
    return not all(sizes) or all(
        sizes[position] == 1 or geometry.strides[axis] == math.prod(sizes[position + 1 :])
        for position, axis in enumerate(order)
    )


def _gemm_flops(function: Any, arguments: Any, keywords: Any, result: Any) -> int:
    """The FLOPs of a GEMM, convolution or attention, and 0 for any other call."""
    is_attention = "scaled_dot_product" in function.__name__
    if function.overloadpacket not in flop_registry and not is_attention:
        return 0
    arguments, keywords, result = tree_map_only(torch.Tensor, _hinted_shape, (arguments, keywords, result))
    if is_attention:
        queries, keys = arguments[:2]
        return 4 * math.prod(queries) * keys[-2]  # two GEMMs, with a multiplication and an addition for each term
    return int(flop_registry[function.overloadpacket](*arguments, **keywords, out_val=result))


def _hinted_shape(tensor: torch.Tensor) -> torch.Size:
    return torch.Size(size.node.hint if isinstance(size, torch.SymInt) else size for size in tensor.shape)
