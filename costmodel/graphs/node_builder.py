"""Collects the statements of one kernel node."""

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from costmodel.graphs.graph import Buffer, KernelNode, LibraryNode, View, axes_of, fresh_name, read_by, views_in
from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.formula import Constant, Load, Statement, Value
from costmodel.tasks.limits import MAX_AXES, MAX_NUMBER

Subscript = Index | Affine
Reader = Callable[[Sequence[Subscript]], Value]  # gives a tensor's value at some subscripts


class NotCovered(Exception):
    """This use of an operator stays with PyTorch."""


class NodeBuilder:
    """Builds the node that writes `result`. An operator's formula reads its operands through it."""

    def __init__(self, result: View) -> None:
        self.indices = result.indices  # one for each axis of the result
        self.prologue: list[LibraryNode] = []  # what must run first, such as a batch norm's scale
        self.operands: tuple[View, ...] = ()  # see `KernelNode.operands`
        self._result = result
        self._statements: list[Statement] = []
        self._buffers: list[Buffer] = []

    def read(self, view: View, subscripts: Sequence[Subscript]) -> Value:
        """A view's value. It is zero outside the view, whatever lies there in the buffer."""
        output = self._result.buffer
        if view.buffer.dtype != output.dtype or view.buffer.device != output.device or not view.size:
            raise NotCovered
        self._buffers.append(view.buffer)
        wanted = _affines(subscripts)
        if all(map(Affine.within, wanted, view.shape)):
            return view.load(wanted)
        return self.define(view.indices, view.load(_affines(view.indices)))(wanted)

    def broadcast(self, operand: Any, subscripts: Sequence[Subscript] | None = None) -> Value:
        """A number, or a tensor whose axes line up with the last `subscripts`. Those default to the result's."""
        if not isinstance(operand, View):
            return _constant(operand)
        if subscripts is None:
            subscripts = self.indices
        aligned = zip(operand.shape, subscripts[len(subscripts) - len(operand.shape) :], strict=True)
        return self.read(operand, [subscript if size > 1 else Affine() for size, subscript in aligned])

    def define(self, indices: Sequence[Index], value: Value) -> Reader:
        """Adds an intermediate tensor, and returns the function that reads it."""
        name = fresh_name("t")
        self._statements.append(Statement(name, tuple(indices), value))
        return lambda subscripts: Load(name, _affines(subscripts))

    def split(self, axis: int, parts: int) -> tuple[Index, Index]:
        """Makes two axes of one of the result's, and returns their indices: which part, and where in it.

        A subscript cannot divide, so this is how a formula finds a channel's group. The node then writes a new buffer,
        in which the values lie as they would have.
        """
        whole = self.indices[axis]
        pair = (Index(f"{whole.name}g", parts), Index(f"{whole.name}m", whole.extent // parts))
        self.indices = (*self.indices[:axis], *pair, *self.indices[axis + 1 :])
        if len(self.indices) > MAX_AXES:
            raise NotCovered
        stored = self._stored_indices()
        place = stored.index(whole)
        stored = (*stored[:place], *pair, *stored[place + 1 :])
        buffer = self._result.buffer.like(tuple(index.extent for index in stored))
        self._result = View(buffer, self.indices, _affines(stored))
        return pair

    def derive(self, function: Callable[..., Any], shape: Sequence[int], *arguments: Any) -> View:
        """Adds a tensor that PyTorch computes before the kernel runs."""
        output = self._result.buffer
        static = all(view.buffer.static for view in views_in(arguments))
        view = View.whole(Buffer(tuple(shape), output.dtype, output.device, static))
        self.prologue.append(LibraryNode(function=function, arguments=arguments, results=(view,)))
        return view

    def node(self, value: Value, kind: str, origins: Sequence[LibraryNode]) -> KernelNode:
        """The finished node, whose result is `value`."""
        output = self._result.buffer
        statements = (*self._statements, Statement(output.name, self._stored_indices(), value))
        return KernelNode(
            statements=statements,
            reads=read_by(statements, self._buffers),
            output=output,
            kinds=(kind,),
            origins=tuple(origins),
            operands=self.operands,
        )

    def _stored_indices(self) -> tuple[Index, ...]:
        """The result's indices in the order of its buffer's axes."""
        return tuple(next(iter(subscript.indices)) for subscript in self._result.subscripts)


def reduction_over(
    axes: Sequence[int], shape: Sequence[int], subscripts: Sequence[Subscript]
) -> tuple[tuple[Index, ...], list[Subscript]]:
    """New indices that run along some axes of a shape, and the subscripts with those in place of their own."""
    reduced = dict(zip(axes, axes_of([shape[axis] for axis in axes], "r"), strict=True))
    return tuple(reduced.values()), [reduced.get(axis, subscript) for axis, subscript in enumerate(subscripts)]


def _affines(subscripts: Iterable[Subscript]) -> tuple[Affine, ...]:
    return tuple(plain(subscript) if isinstance(subscript, Index) else subscript for subscript in subscripts)


def _constant(number: Any) -> Constant:
    if not isinstance(number, int | float) or not (abs(number) <= MAX_NUMBER or math.isinf(number)):
        raise NotCovered
    return Constant(float(number))
