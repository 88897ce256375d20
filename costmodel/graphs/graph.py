"""A network as dense buffers, and the nodes that write them: our kernels, and calls into PyTorch."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch

from costmodel.tasks.affine import Affine, Index, dense_strides, flattened, plain, unflattened
from costmodel.tasks.formula import Formula, Load, Shape, Statement, Value, rewritten

FLAT = ".flat"  # ends the name under which a formula reads a buffer by offset

_numbers = itertools.count()


def fresh_name(letter: str) -> str:
    return f"{letter}{next(_numbers)}"


@dataclass(eq=False)
class Buffer:
    shape: Shape  # in the order in which PyTorch stored it. Subscripts keep to this order
    dtype: torch.dtype
    device: torch.device
    static: bool  # it depends on weights alone
    name: str = field(default_factory=lambda: fresh_name("b"))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def size_bytes(self) -> int:
        return self.size * self.dtype.itemsize

    def like(self, shape: Shape | None = None) -> "Buffer":
        return Buffer(self.shape if shape is None else shape, self.dtype, self.device, self.static)


@dataclass(frozen=True)
class View:
    """A tensor, as the place in a buffer of each of its values."""

    buffer: Buffer
    indices: tuple[Index, ...]
    subscripts: tuple[Affine, ...]
    flat: bool = False  # the one subscript is an offset, which ties the buffer to its order

    @classmethod
    def at(cls, buffer: Buffer, indices: tuple[Index, ...], offset: Affine) -> "View":
        subscripts = unflattened(offset, buffer.shape) if math.prod(buffer.shape) else None
        return cls(buffer, indices, (offset,), flat=True) if subscripts is None else cls(buffer, indices, subscripts)

    @classmethod
    def whole(cls, buffer: Buffer) -> "View":
        return cls(buffer, indices := axes_of(buffer.shape), tuple(map(plain, indices)))

    @property
    def shape(self) -> Shape:
        return tuple(index.extent for index in self.indices)

    @property
    def offset(self) -> Affine:
        """In the order in which PyTorch stored the buffer."""
        return self.subscripts[0] if self.flat else flattened(self.subscripts, self.buffer.shape)

    @property
    def is_whole(self) -> bool:
        """Whether it is its buffer, perhaps with the axes in another order."""
        return not self.flat and sorted(self.subscripts) == sorted(map(plain, self.indices))

    def load(self, subscripts: Sequence[Affine]) -> Load:
        values = dict(zip(self.indices, subscripts, strict=True))
        return Load(self.buffer.name + FLAT * self.flat, tuple(where.substituted(values) for where in self.subscripts))


def axes_of(shape: Iterable[int], letter: str = "d") -> tuple[Index, ...]:
    return tuple(Index(f"{letter}{axis}", size) for axis, size in enumerate(shape))


@dataclass(frozen=True, eq=False, kw_only=True)
class LibraryNode:
    function: Callable[..., Any]
    arguments: tuple[Any, ...]  # with a view for each tensor, perhaps in a list
    keywords: dict[str, Any] = field(default_factory=dict)
    results: tuple[View | None, ...]
    pure: bool = True
    flops: int = 0
    operations: int = 0  # of the traced ones

    @property
    def views(self) -> list[View]:
        listed = (
            item
            for value in (*self.arguments, *self.keywords.values())
            for item in (value if isinstance(value, list) else [value])
        )
        return [item for item in listed if isinstance(item, View)]

    @property
    def reads(self) -> list[Buffer]:
        return list(dict.fromkeys(view.buffer for view in self.views))

    @property
    def writes(self) -> list[Buffer]:
        return [view.buffer for view in self.results if view]

    @property
    def label(self) -> str:
        return str(getattr(self.function, "__name__", self.function)).partition(".")[0]

    def with_views(self, change: Callable[[View], Any]) -> "LibraryNode":
        def changed(value: Any) -> Any:
            return (
                list(map(changed, value))
                if isinstance(value, list)
                else change(value)
                if isinstance(value, View)
                else value
            )

        return replace(
            self,
            arguments=tuple(map(changed, self.arguments)),
            keywords={k: changed(v) for k, v in self.keywords.items()},
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class KernelNode:
    statements: tuple[Statement, ...]  # the last has the name and the axes of `output`
    reads: list[Buffer]
    output: Buffer
    kinds: tuple[str, ...]  # of the operations that it does, in order
    origins: tuple[LibraryNode, ...]  # those operations, as PyTorch runs them
    operands: tuple[View, ...] = ()  # of a lone product or batch norm, for the passes that rewrite those
    packed: bool = False

    @property
    def writes(self) -> list[Buffer]:
        return [self.output]

    @property
    def flops(self) -> int:
        return sum(origin.flops for origin in self.origins)

    @property
    def label(self) -> str:
        return "+".join(self.kinds)

    def reads_flat(self, buffer: Buffer) -> bool:
        return any(buffer.name + FLAT in statement.reads for statement in self.statements)

    def with_values(self, change: Callable[[Value], Value], *buffers: Buffer) -> "KernelNode":
        """`buffers` are those that it may come to read."""
        statements = tuple(
            replace(statement, value=rewritten(statement.value, change)) for statement in self.statements
        )
        return replace(self, statements=statements, reads=read_by(statements, [*self.reads, *buffers]))


Node = LibraryNode | KernelNode


def read_by(statements: Sequence[Statement], buffers: Iterable[Buffer]) -> list[Buffer]:
    known, own = {buffer.name: buffer for buffer in buffers}, {statement.name for statement in statements}
    names = (name.removesuffix(FLAT) for statement in statements for name in statement.reads)
    return [known[name] for name in dict.fromkeys(names) if name not in own]


@dataclass
class Graph:
    inputs: dict[int, Buffer]  # by their position among the arguments
    constants: dict[Buffer, torch.Tensor]
    nodes: list[Node]
    outputs: list[Any]  # views, and whatever is not a tensor
    orders: dict[Buffer, tuple[int, ...]] = field(default_factory=dict)  # of the axes in memory, where a pass chose it
    folded: set[Buffer] = field(default_factory=set)  # computed once for each set of weights
    reuses_buffers: bool = False
    tunes: bool = False

    @property
    def returned(self) -> set[Buffer]:
        return {output.buffer for output in self.outputs if isinstance(output, View)}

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
        """These static buffers, and all that they come from."""
        writers, pending = self.writers(), list(buffers)
        while pending:
            if (node := writers.get(buffer := pending.pop())) and buffer not in self.folded:
                self.folded.update(node.writes)
                pending += node.reads

    def substitute(self, node: Node, *others: Node) -> None:
        at = self.nodes.index(node)
        self.nodes[at : at + 1] = others

    def drop_unused(self) -> None:
        needed, kept = self.returned, []
        for node in reversed(self.nodes):
            if not needed.isdisjoint(node.writes) or (isinstance(node, LibraryNode) and not node.pure):
                kept.append(node)
                needed.update(node.reads)
        self.nodes = kept[::-1]

    def is_pinned(self, buffer: Buffer, readers: Iterable[Node]) -> bool:
        """Whether something depends on how its values lie in memory."""
        return buffer in self.returned or any(
            node.reads_flat(buffer)
            if isinstance(node, KernelNode)
            else any(v.flat and v.buffer is buffer for v in node.views)
            for node in readers
        )

    def redirect(
        self, old: Buffer, new: Buffer, place: Callable[[View], View] | None = None, only: Node | None = None
    ) -> None:
        """Whatever reads `old` reads `new` instead, at the same subscripts or at their `place`."""

        def view(given: View) -> View:
            return given if given.buffer is not old else place(given) if place else replace(given, buffer=new)

        def value(part: Value) -> Value:
            if not isinstance(part, Load) or part.tensor.removesuffix(FLAT) != old.name:
                return part
            moved = view(View(old, (), part.subscripts, part.tensor.endswith(FLAT)))
            return Load(new.name + FLAT * moved.flat, moved.subscripts)

        for at, node in enumerate(self.nodes):
            if old in node.reads and only in (None, node):
                self.nodes[at] = (
                    node.with_views(view)
                    if isinstance(node, LibraryNode)
                    else replace(node.with_values(value, new), operands=tuple(map(view, node.operands)))
                )
        self.outputs = [view(output) if isinstance(output, View) and not only else output for output in self.outputs]

    def strides(self, view: View) -> tuple[list[int], int]:
        """And the offset of its first value."""
        offset = (
            view.subscripts[0]
            if view.flat
            else flattened(*(self._ordered(view.buffer, p) for p in (view.subscripts, view.buffer.shape)))
        )
        spare = dense_strides(view.shape)  # an axis of size 1 may have any stride
        return [
            offset.factor(i) or step * (i.extent == 1) for i, step in zip(view.indices, spare, strict=True)
        ], offset.constant

    def formula(self, node: KernelNode) -> tuple[Formula, list[Buffer]]:
        """Over the buffers as they now lie in memory, and the buffer of each input."""
        buffers = {buffer.name: buffer for buffer in node.reads}

        def stored(part: Value) -> Value:
            if isinstance(part, Load) and part.tensor in buffers:
                return Load(part.tensor, self._ordered(buffers[part.tensor], part.subscripts))
            return part

        *others, last = (replace(statement, value=rewritten(statement.value, stored)) for statement in node.statements)
        names = [
            n for n in dict.fromkeys(n for s in node.statements for n in s.reads) if n.removesuffix(FLAT) in buffers
        ]
        inputs = [buffers[name.removesuffix(FLAT)] for name in names]
        shapes = [
            (math.prod(b.shape),) if n.endswith(FLAT) else self._ordered(b, b.shape)
            for n, b in zip(names, inputs, strict=True)
        ]
        last = replace(last, indices=self._ordered(node.output, last.indices))
        return Formula(tuple(zip(names, shapes, strict=True)), (*others, last)), inputs

    def _ordered(self, buffer: Buffer, items: Sequence[Any]) -> tuple[Any, ...]:
        return tuple(items[axis] for axis in self.orders.get(buffer, range(len(items))))
