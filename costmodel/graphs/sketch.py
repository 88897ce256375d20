"""Writes one kernel node's statements."""

import math
from collections.abc import Callable, Sequence
from typing import Any

from costmodel.graphs.graph import Buffer, KernelNode, LibraryNode, View, axes_of, fresh_name, read_by
from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.formula import Constant, Load, Statement, Value
from costmodel.tasks.parser import MAX_NUMBER

Place = Index | Affine


class NotCovered(Exception):
    """This use of an operation stays with PyTorch."""


def affines(places: Sequence[Place]) -> tuple[Affine, ...]:
    return tuple(plain(place) if isinstance(place, Index) else place for place in places)


class Sketch:
    def __init__(self, result: View) -> None:
        self.result, self.out = result, result.indices
        self.before: list[LibraryNode] = []  # what must run first, such as a batch norm's scale
        self.operands: tuple[View, ...] = ()
        self._statements: list[Statement] = []
        self._buffers: list[Buffer] = []

    def read(self, view: View, places: Sequence[Place]) -> Value:
        """Zero outside the view, whatever lies there in its buffer."""
        own, wanted = self.result.buffer, affines(places)
        if (view.buffer.dtype, view.buffer.device) != (own.dtype, own.device) or not math.prod(view.shape):
            raise NotCovered
        self._buffers.append(view.buffer)
        if all(map(Affine.within, wanted, view.shape)):
            return view.load(wanted)
        return self.define(view.indices, view.load(affines(view.indices)))(wanted)

    def broadcast(self, operand: Any, places: Sequence[Place] | None = None) -> Value:
        """A number, or a tensor whose axes line up with the last ones."""
        if not isinstance(operand, View):
            if not isinstance(operand, int | float) or not (abs(operand) <= MAX_NUMBER or math.isinf(operand)):
                raise NotCovered
            return Constant(float(operand))
        places = self.out if places is None else places
        pairs = zip(operand.shape, places[len(places) - len(operand.shape) :], strict=True)
        return self.read(operand, [place if size > 1 else Affine() for size, place in pairs])

    def define(self, indices: Sequence[Index], value: Value) -> Callable[[Sequence[Place]], Load]:
        self._statements.append(Statement(name := fresh_name("t"), tuple(indices), value))
        return lambda places: Load(name, affines(places))

    def derive(self, function: Callable[..., Any], shape: Sequence[int], *arguments: Any) -> View:
        """A tensor that PyTorch computes first."""
        static = all(
            view.buffer.static for view in LibraryNode(function=function, arguments=arguments, results=()).views
        )
        view = View.whole(Buffer(tuple(shape), self.result.buffer.dtype, self.result.buffer.device, static))
        self.before.append(LibraryNode(function=function, arguments=arguments, results=(view,)))
        return view

    def reduced(
        self, axes: Sequence[int], shape: Sequence[int], places: Sequence[Place]
    ) -> tuple[tuple[Index, ...], list[Place]]:
        """New indices for some axes, and the places with those in them."""
        own = dict(zip(axes, axes_of([shape[axis] for axis in axes], "r"), strict=True))
        return tuple(own.values()), [own.get(axis, place) for axis, place in enumerate(places)]

    def node(self, value: Value, kind: str, origins: Sequence[LibraryNode]) -> KernelNode:
        indices = tuple(next(iter(where.indices)) for where in self.result.subscripts)
        statements = (*self._statements, Statement(self.result.buffer.name, indices, value))
        return KernelNode(
            statements=statements, reads=read_by(statements, self._buffers), output=self.result.buffer, kinds=(kind,),
            origins=tuple(origins), operands=self.operands,
        )  # fmt: skip
