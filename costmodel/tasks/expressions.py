"""Any expression as a task."""

import hashlib
import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from costmodel.tasks.dtypes import dtype_name
from costmodel.tasks.errors import TaskError, shown
from costmodel.tasks.formula import Call, Formula, Load, Reduce, Shape
from costmodel.tasks.operators import Conv2d, Linear, Operator
from costmodel.tasks.parser import parse
from costmodel.tasks.printer import canonical, text_of

PREFIX = "expression-"
DIGEST_CHARACTERS = 16

NamedShapes = tuple[tuple[str, Shape], ...]


@dataclass(frozen=True, kw_only=True, repr=False)
class Expression(Operator):
    canonical_formula: Formula
    frozen_inputs: frozenset[int] = frozenset()
    label: str = ""  # the name of a named operator
    arrays: NamedShapes = field(default=(), compare=False)  # the inputs and then the output, as the caller sees them

    @classmethod
    def of(
        cls, formula: Formula, dtype: str | None, frozen: Iterable[int] = (), label: str = "", arrays: NamedShapes = ()
    ) -> "Expression":
        return cls(
            canonical_formula=canonical(formula),
            dtype=dtype,
            frozen_inputs=frozenset(frozen),
            label=label,
            arrays=arrays or (*formula.inputs, (formula.output.name, formula.output.shape)),
        )

    @cached_property
    def name(self) -> str:
        return self.label or PREFIX + hashlib.sha256(self.definition.encode()).hexdigest()[:DIGEST_CHARACTERS]

    @cached_property
    def definition(self) -> str:
        """The arguments of `stored_expression` that give this task, in JSON. Records store it."""
        frozen = [self.formula.inputs[position][0] for position in sorted(self.frozen)]
        return json.dumps({"text": text_of(self.formula), "shapes": self.formula.shapes, "frozen": frozen})

    @property
    def recorded_sizes(self) -> str | None:
        return None if self.label else self.definition

    @property
    def formula(self) -> Formula:
        return self.canonical_formula

    @property
    def frozen(self) -> frozenset[int]:
        return self.frozen_inputs

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return dict(self.arrays[:-1])

    @property
    def output_shape(self) -> Shape:
        _, shape = self.arrays[-1]
        return shape

    def __repr__(self) -> str:
        return f"<{self.name} in {self.dtype}: {text_of(self.formula)}>"


def expression(text: str, shapes: Mapping[str, Any], dtype: Any = None, *, frozen: Iterable[str] = ()) -> Operator:
    """The task that computes the last statement of `text`. docs/expressions.md describes the language.

    Args:
        text: Statements, separated by `;` or new lines.
        shapes: Each input's shape. The kernel takes the inputs in this order.
        dtype: Of all inputs and the output. Without one the task takes the device's when it is tuned.
        frozen: The inputs that stay the same from call to call, such as weights. Work on them alone is not timed, and
            `kernel.freeze` does it once.

    Example:
        >>> shapes = {"X": (8, 64), "W": (32, 64), "b": (32,)}
        >>> expression("Y[i,j] = relu(sum(X[i,k] * W[j,k]) + b[j])", shapes).output_shape
        (8, 32)
    """
    return _task_of(parse(text, shapes), dtype, frozen)


def stored_expression(text: str, shapes: Mapping[str, Any], dtype: Any, frozen: Iterable[str]) -> Operator:
    """The task whose `definition` had these fields."""
    return _task_of(parse(text, shapes, stored=True), dtype, frozen)


def _task_of(formula: Formula, dtype: Any, frozen: Iterable[str]) -> Operator:
    input_names = [name for name, _ in formula.inputs]
    frozen_names = [frozen] if isinstance(frozen, str) else list(frozen)
    for name in frozen_names:
        if name not in input_names:
            raise TaskError(f"frozen has {shown(name)!r}, but the inputs are {shown(', '.join(input_names))}")
    return formula_task(formula, dtype_name(dtype), map(input_names.index, frozen_names))


def formula_task(formula: Formula, dtype: str | None, frozen: Iterable[int] = ()) -> Operator:
    """The task of a formula. A plain GEMM or convolution is that operator, and so shares its records and results."""
    task = Expression.of(formula, dtype, frozen)
    if not task.frozen and len(formula.statements) == 1 and len(formula.inputs) == 2 and not formula.is_symbolic:
        with suppress(TaskError):  # the sizes are those of no convolution
            for operator in _possible_operators(task):
                if _is_same_contraction(operator.formula, task.formula):
                    return operator
    return task


def resized(task: Operator, change: Callable[[int], int]) -> Operator:
    """A task that has symbolic sizes, with `change` applied to each. Any other task stays as it is."""
    if not task.formula.is_symbolic:
        return task
    return formula_task(task.formula.with_sizes(change), task.dtype, task.frozen)


def _possible_operators(task: Expression) -> Iterator[Operator]:
    """The `linear` or `conv2d` that the task could be, going by its shapes."""
    x_shape, w_shape = task.input_shapes.values()
    output = task.formula.output
    if len(x_shape) == len(w_shape) == 2:
        yield Linear(m=x_shape[0], n=w_shape[0], k=x_shape[1], dtype=task.dtype)
    if len(x_shape) == len(w_shape) == len(output.shape) == 4 and isinstance(output.value, Reduce):
        batch, height, width, channels = x_shape
        for factor in output.value.body.operands:
            if isinstance(factor, Load) and factor.tensor == "x0":
                image_row = factor.subscripts[1]
                yield Conv2d(
                    batch=batch,
                    height=height,
                    width=width,
                    channels=channels,
                    outputs=w_shape[0],
                    filter=w_shape[1],
                    stride=image_row.factor(output.indices[1]),
                    padding=-image_row.constant,
                    dtype=task.dtype,
                )


def _is_same_contraction(a: Formula, b: Formula) -> bool:
    """Whether both are one sum of the same two factors, in either order."""
    if a.inputs != b.inputs or a.output.shape != b.output.shape:
        return False
    match a.output.value, b.output.value:
        case Reduce("sum", a_indices, Call("mul", a_factors)), Reduce("sum", b_indices, Call("mul", b_factors)):
            return a_indices == b_indices and set(a_factors) == set(b_factors)
    return False
