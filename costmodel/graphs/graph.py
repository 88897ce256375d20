"""A network as dense buffers, and the nodes that write them: our kernels, and calls into PyTorch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import torch

from costmodel.tasks.affine import Affine, Index, dense_strides, flattened, plain, unflattened
from costmodel.tasks.formula import Formula, Load, Shape, Statement, Value, rewritten
from costmodel.tasks.symbols import Point, Scope

FLAT = ".flat"  # ends the name under which a formula reads a buffer by offset

Item = TypeVar("Item")

_numbers = itertools.count()


def fresh_name(letter: str) -> str:
    return f"{letter}{next(_numbers)}"


def axes_of(shape: Iterable[int], letter: str = "d") -> tuple[Index, ...]:
    """An index for each axis of a shape."""
    return tuple(Index(f"{letter}{axis}", size) for axis, size in enumerate(shape))


@dataclass(eq=False)
class Buffer:
    """A dense block of memory that one node writes, or that the caller passes."""

    shape: Shape  # in the order in which PyTorch stored it. Subscripts keep to this order
    dtype: torch.dtype
    device: torch.device
    static: bool  # it depends on frozen weights alone
    name: str = field(default_factory=lambda: fresh_name("b"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def like(self, shape: Shape | None = None) -> "Buffer":
        """A new buffer of the same kind, and by default of the same shape."""
        return Buffer(self.shape if shape is None else shape, self.dtype, self.device, self.static)


@dataclass(frozen=True)
class View:
    """A tensor: an index for each of its axes, and the buffer's subscripts in terms of those indices."""

    buffer: Buffer
    indices: tuple[Index, ...]
    subscripts: tuple[Affine, ...]
    flat: bool = False  # the one subscript is an offset, which ties the buffer to its order

    @classmethod
    def from_offset(cls, buffer: Buffer, indices: tuple[Index, ...], offset: Affine) -> "View":
        """The view whose values lie at `offset`. It is flat only if an index runs across the buffer's axes."""
        subscripts = unflattened(offset, buffer.shape) if buffer.size else None
        if subscripts is None:
            return cls(buffer, indices, (offset,), flat=True)
        return cls(buffer, indices, subscripts)

    @classmethod
    def whole(cls, buffer: Buffer) -> "View":
        indices = axes_of(buffer.shape)
        return cls(buffer, indices, tuple(map(plain, indices)))

    @property
    def shape(self) -> Shape:
        return tuple(index.extent for index in self.indices)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def offset(self) -> Affine:
        """Each value's offset, in the order in which PyTorch stored the buffer."""
        return self.subscripts[0] if self.flat else flattened(self.subscripts, self.buffer.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is its buffer, perhaps with the axes in another order."""
        is_permutation = not self.flat and sorted(self.subscripts) == sorted(map(plain, self.indices))
        return is_permutation and self.size == self.buffer.size

    def load(self, subscripts: Sequence[Affine]) -> Load:
        """The formula that reads this view at the given subscripts."""
        values = dict(zip(self.indices, subscripts, strict=True))
        name = _load_name(self.buffer, self.flat)
        return Load(name, tuple(subscript.substituted(values) for subscript in self.subscripts))


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryNode:
    """A call into PyTorch."""

    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # with a view for each tensor, perhaps in a list
    keywords: dict[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...]  # None for a result that is no new tensor
    pure: bool = True  # it does nothing but compute its results, so it may be dropped or shared
    flops: int = 0
    operations: int = 0  # 1 if it was traced, and 0 if a pass added it
    module: str = ""  # the path of the innermost module that made the call

    @property
    def views(self) -> list[View]:
        return list(views_in([*self.arguments, *self.keywords.values()]))

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in self.views))

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.results if view]

    @property
    def label(self) -> str:
        """The operator's name without its overload, such as `add`."""
        return str(getattr(self.function, "__name__", self.function)).partition(".")[0]

    def reads_flat(self, buffer: Buffer) -> bool:
        return any(view.flat and view.buffer is buffer for view in self.views)

    def with_views(self, change: Callable[[View], Any]) -> "LibraryNode":
        """The same call, with `change` applied to each view among its arguments."""

        def changed(value: Any) -> Any:
            if isinstance(value, list):
                return list(map(changed, value))
            return change(value) if isinstance(value, View) else value

        keywords = {name: changed(value) for name, value in self.keywords.items()}
        return replace(self, arguments=tuple(map(changed, self.arguments)), keywords=keywords)


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelNode:
    """One task of ours, which does one or several of the traced operations."""

    statements: tuple[Statement, ...]  # the last has the name and the axes of `output`
    reads: list[Buffer]
    output: Buffer
    kinds: tuple[str, ...]  # of the operations that it does, in order
    origins: tuple[LibraryNode, ...]  # those operations, as PyTorch runs them
    operands: tuple[View, ...] = ()  # of a lone GEMM, pool, batch norm or elementwise call, for the passes
    packed: bool = False  # its static inputs are packed in advance

    @property
    def writes(self) -> list[Buffer]:
        return [self.output]

    @property
    def flops(self) -> int:
        return sum(origin.flops for origin in self.origins)

    @property
    def label(self) -> str:
        return "+".join(self.kinds)

    @property
    def module(self) -> str:
        """That of its largest operation."""
        return max(self.origins, key=lambda origin: origin.flops).module if self.origins else ""

    def reads_flat(self, buffer: Buffer) -> bool:
        return any(buffer.name + FLAT in statement.reads for statement in self.statements)

    def with_values(self, change: Callable[[Value], Value], *buffers: Buffer) -> "KernelNode":
        """The node with `change` applied to each part of its formula. It may come to read `buffers`."""
        statements = _rewritten(self.statements, change)
        return replace(self, statements=statements, reads=read_by(statements, [*self.reads, *buffers]))


Node = LibraryNode | KernelNode


def views_in(arguments: Iterable[Any]) -> Iterator[View]:
    for argument in arguments:
        if isinstance(argument, View):
            yield argument
        elif isinstance(argument, list):
            yield from views_in(argument)


def read_by(statements: Sequence[Statement], buffers: Iterable[Buffer]) -> list[Buffer]:
    """Those of `buffers` that the statements read and do not define, in the order of their first reads."""
    by_name = {buffer.name: buffer for buffer in buffers}
    defined = {statement.name for statement in statements}
    names = (name.removesuffix(FLAT) for statement in statements for name in statement.reads)
    return [by_name[name] for name in dict.fromkeys(names) if name not in defined]


@dataclass(frozen=True)
class SameTensor:
    """An output that is the very object that an argument or an earlier output is."""

    among: Literal["argument", "output"]
    position: int


@dataclass(frozen=True)
class Weights:
    """Which of a graph's arguments are parameters or buffers, by their positions."""

    positions: frozenset[int] = frozenset()  # they seldom move, so a CUDA graph reads them in place
    frozen: frozenset[int] = frozenset()  # those of them that are folded and packed in advance
    promised: bool = False  # the user changes the frozen ones only in ways that PyTorch counts
    addresses: tuple[tuple[int, int], ...] = ()  # each frozen one's position, and where it lay when it was traced


@dataclass
class Graph:
    """A network's nodes in the order in which they run, and what the passes have decided about it."""

    inputs: dict[int, Buffer]  # by their position among the arguments
    constants: dict[Buffer, torch.Tensor]
    nodes: list[Node]
    outputs: list[Any]  # a `View` or a `SameTensor` for each tensor, and whatever is not a tensor
    weights: Weights = Weights()
    updated: tuple[int, ...] = ()  # the positions of the inputs that it changes. Their new values end `outputs`
    scope: Scope | None = None  # of its symbolic sizes
    orders: dict[Buffer, tuple[int, ...]] = field(default_factory=dict)  # of the axes in memory, where a pass chose it
    folded: set[Buffer] = field(default_factory=set)  # computed once for each set of weights
    reuses_buffers: bool = False
    tunes: bool = False
    fuses_attention: bool = False  # its device has the routine for attention

    @property
    def returned(self) -> set[Buffer]:
        return {output.buffer for output in self.outputs if isinstance(output, View)}

    @property
    def results(self) -> list[Any]:
        """The outputs that the caller gets."""
        return self.outputs[: len(self.outputs) - len(self.updated)]

    @property
    def updates(self) -> list[tuple[int, View]]:
        """Each input that it changes, by position, with its new value."""
        return list(zip(self.updated, self.outputs[len(self.results) :], strict=True))

    @property
    def hints(self) -> Point:
        return Point(self.scope.hints if self.scope else ())

    @property
    def call_nodes(self) -> list[Node]:
        """Those that run at each call."""
        return [node for node in self.nodes if not self.is_folded(node)]

    @property
    def kernels(self) -> list[KernelNode]:
        return [node for node in self.nodes if isinstance(node, KernelNode)]

    def is_folded(self, node: Node) -> bool:
        return bool(node.writes) and self.folded.issuperset(node.writes)

    def readers(self) -> defaultdict[Buffer, list[Node]]:
        found = defaultdict(list)
        for node in self.nodes:
            for buffer in node.reads:
                found[buffer].append(node)
        return found

    def writers(self) -> dict[Buffer, Node]:
        return {buffer: node for node in self.nodes for buffer in node.writes}

    def fold(self, *buffers: Buffer) -> None:
        """Marks these static buffers, and all that they come from, to be computed once for each set of weights."""
        writers = self.writers()
        pending = list(buffers)
        while pending:
            buffer = pending.pop()
            if buffer in writers and buffer not in self.folded:
                self.folded.update(writers[buffer].writes)
                pending += writers[buffer].reads

    def substitute(self, node: Node, *others: Node) -> None:
        position = self.nodes.index(node)
        self.nodes[position : position + 1] = others

    def drop_unused(self) -> None:
        needed = self.returned
        kept = []
        for node in reversed(self.nodes):
            has_effects = isinstance(node, LibraryNode) and not node.pure
            if has_effects or not needed.isdisjoint(node.writes):
                kept.append(node)
                needed.update(node.reads)
        self.nodes = kept[::-1]

    def is_pinned(self, buffer: Buffer, readers: Iterable[Node]) -> bool:
        """Whether something depends on how the buffer's values lie in memory."""
        return buffer in self.returned or any(node.reads_flat(buffer) for node in readers)

    def redirect(
        self, old: Buffer, new: Buffer, move: Callable[[View], View] | None = None, only: Node | None = None
    ) -> None:
        """Makes whatever reads `old` read `new` instead.

        Args:
            move: turns a view of `old` into the view of `new` with the same values. By default subscripts stay.
            only: the one reader to change. By default all change, and so do the graph's outputs.
        """

        def moved_view(view: View) -> View:
            if view.buffer is not old:
                return view
            return move(view) if move else replace(view, buffer=new)

        def moved_load(value: Value) -> Value:
            if not isinstance(value, Load) or value.tensor.removesuffix(FLAT) != old.name:
                return value
            moved = moved_view(View(old, (), value.subscripts, value.tensor.endswith(FLAT)))
            return Load(_load_name(new, moved.flat), moved.subscripts)

        for position, node in enumerate(self.nodes):
            if only not in (None, node) or old not in node.reads:
                continue
            if isinstance(node, LibraryNode):
                self.nodes[position] = node.with_views(moved_view)
            else:
                operands = tuple(map(moved_view, node.operands))
                self.nodes[position] = replace(node.with_values(moved_load, new), operands=operands)
        if only is None:
            self.outputs = [moved_view(output) if isinstance(output, View) else output for output in self.outputs]

    def strides(self, view: View) -> tuple[list[int], int]:
        """A view's strides and the offset of its first value, as its buffer now lies in memory."""
        buffer = view.buffer
        if view.flat:
            offset = view.subscripts[0]
        else:
            offset = flattened(self._ordered(buffer, view.subscripts), self._ordered(buffer, buffer.shape))
        strides = [offset.factor(index) for index in view.indices]
        for axis, dense_stride in enumerate(dense_strides(view.shape)):
            if view.shape[axis] == 1 and not strides[axis]:  # any stride would do, and PyTorch expects this one
                strides[axis] = dense_stride
        return strides, offset.constant

    def formula(self, node: KernelNode) -> tuple[Formula, list[Buffer]]:
        """A node's formula over the buffers as they now lie in memory, and the buffer of each of its inputs."""
        buffers = {buffer.name: buffer for buffer in node.reads}

        def in_memory_order(value: Value) -> Value:
            if isinstance(value, Load) and value.tensor in buffers:
                return Load(value.tensor, self._ordered(buffers[value.tensor], value.subscripts))
            return value

        declarations = []
        inputs = []
        for name in dict.fromkeys(name for statement in node.statements for name in statement.reads):
            if buffer := buffers.get(name.removesuffix(FLAT)):
                shape = (buffer.size,) if name.endswith(FLAT) else self._ordered(buffer, buffer.shape)
                declarations.append((name, shape))
                inputs.append(buffer)
        *others, last = _rewritten(node.statements, in_memory_order)
        last = replace(last, indices=self._ordered(node.output, last.indices))
        return Formula(tuple(declarations), (*others, last)), inputs

    def _ordered(self, buffer: Buffer, items: Sequence[Item]) -> tuple[Item, ...]:
        return tuple(items[axis] for axis in self.orders.get(buffer, range(len(items))))


def _load_name(buffer: Buffer, flat: bool) -> str:
    return buffer.name + FLAT if flat else buffer.name


def _rewritten(statements: Iterable[Statement], change: Callable[[Value], Value]) -> tuple[Statement, ...]:
    return tuple(replace(statement, value=rewritten(statement.value, change)) for statement in statements)
