"""Any expression as a task."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np

from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Call, Formula, Load, Reduce, Shape, call
from costmodel.tasks.operators import Conv2d, Linear, Operator
from costmodel.tasks.parser import parse
from costmodel.tasks.printer import canonical, text_of

PREFIX = "expression-"
DTYPE_SPELLINGS = {"fp16": "float16", "half": "float16", "bf16": "bfloat16", "fp32": "float32"}


@dataclass(frozen=True, kw_only=True, repr=False)
class Expression(Operator):
    spelt: Formula  # canonically
    frozen_inputs: frozenset[int] = frozenset()
    label: str = ""  # of a named operator
    arrays: tuple[tuple[str, Shape], ...] = field(default=(), compare=False)  # the caller's names, then the output

    @classmethod
    def of(cls, formula: Formula, dtype: str | None, frozen: Iterable[int] = (), **others: Any) -> "Expression":
        others.setdefault("arrays", (*formula.inputs, (formula.output.name, formula.output.shape)))
        return cls(spelt=canonical(formula), dtype=dtype, frozen_inputs=frozenset(frozen), **others)

    @cached_property
    def name(self) -> str:
        return self.label or PREFIX + hashlib.sha256(self.definition.encode()).hexdigest()[:16]

    @cached_property
    def definition(self) -> str:
        """As records store it: the arguments of `expression`, in JSON."""
        frozen = [self.spelt.inputs[at][0] for at in sorted(self.frozen)]
        return json.dumps({"text": text_of(self.spelt), "shapes": self.spelt.shapes, "frozen": frozen})

    @property
    def recorded_sizes(self) -> str | None:
        return None if self.label else self.definition

    @property
    def formula(self) -> Formula:
        return self.spelt

    @property
    def frozen(self) -> frozenset[int]:
        return self.frozen_inputs

    @property
    def input_shapes(self) -> dict[str, Shape]:
        return dict(self.arrays[:-1])

    @property
    def output_shape(self) -> Shape:
        return self.arrays[-1][1]

    def __repr__(self) -> str:
        return f"<{self.name} in {self.dtype}: {text_of(self.spelt)}>"


def expression(text: str, shapes: Mapping[str, Any], dtype: Any = None, *, frozen: Iterable[str] = ()) -> Operator:
    """The task that computes the last statement of `text`, as in `Y[i,j] = relu(sum(X[i,k] * W[j,k]) + b[j])`.

    Its kernel takes the inputs in the order of `shapes`. `frozen` names those that stay the same from call to call,
    such as weights: work on them alone is not timed, and `kernel.freeze` does it once.
    """
    formula = parse(text, shapes)
    names, chosen = [name for name, _ in formula.inputs], [frozen] if isinstance(frozen, str) else list(frozen)
    if unknown := [name for name in chosen if name not in names]:
        raise TaskError(f"frozen has {unknown[0]!r}, but the inputs are {', '.join(names)}")
    return formula_task(formula, dtype_name(dtype), map(names.index, chosen))


def formula_task(formula: Formula, dtype: str | None, frozen: Iterable[int] = ()) -> Operator:
    """A plain product or convolution is that operator, and so shares its records and kept results."""
    task = Expression.of(formula, dtype, frozen)
    if not task.frozen and len(formula.statements) == 1 and len(formula.inputs) == 2:
        with suppress(TaskError):
            return next((product for product in _products(task) if _terms(product) & _terms(task)), task)
    return task


def dtype_name(dtype: Any) -> str | None:
    """Takes a name, or a NumPy or torch dtype."""
    if dtype is None:
        return None
    name = np.dtype(dtype).name if isinstance(dtype, type) else str(dtype).strip().lower().removeprefix("torch.")
    return DTYPE_SPELLINGS.get(name, name)


def _products(task: Expression) -> Iterator[Operator]:
    """The one that it could be, going by its shapes."""
    (x, w), value = task.input_shapes.values(), task.formula.output.value
    if len(x) == len(w) == 2:
        yield Linear(m=x[0], n=w[0], k=x[1], dtype=task.dtype)
    if len(x) == len(w) == 4 and len(task.output_shape) == 4 and isinstance(value, Reduce):
        for image in (part for part in value.body.operands if isinstance(part, Load) and part.tensor == "x0"):
            top = image.subscripts[1]
            sizes = dict(zip(("batch", "height", "width", "channels"), x, strict=True), outputs=w[0], filter=w[1])
            yield Conv2d(
                **sizes, stride=top.factor(task.formula.output.indices[1]), padding=-top.constant, dtype=task.dtype
            )


def _terms(task: Operator) -> set[object]:
    """Its sum, with the factors in either order."""
    match task.formula.output.value:
        case Reduce("sum", indices, Call("mul", (a, b))):
            return {(task.formula.inputs, task.output_shape, indices, call("mul", *pair)) for pair in ((a, b), (b, a))}
    return set()
