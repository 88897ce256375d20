"""Formulas in one spelling, so that the same computation has one name however its parts were called."""

import itertools
from collections.abc import Iterator, Mapping, Sequence

from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.formula import Call, Constant, Formula, Load, Position, Reduce, Shape, Statement, Value
from costmodel.tasks.functions import INFIX

INDEX_LETTERS = "ijklmnpqrs"


def canonical(formula: Formula) -> Formula:
    """The same formula with its tensors and indices named in their order: x0, x1; t0, t1; y; and i, j, k."""
    names = {name: f"x{position}" for position, (name, _) in enumerate(formula.inputs)}
    names |= {statement.name: f"t{position}" for position, statement in enumerate(formula.statements[:-1])}
    names[formula.output.name] = "y"
    inputs = tuple((names[name], shape) for name, shape in formula.inputs)
    return Formula(inputs, tuple(_renamed_statement(statement, names) for statement in formula.statements))


def _renamed_statement(statement: Statement, tensor_names: Mapping[str, str]) -> Statement:
    index_names: Iterator[str] = itertools.chain(INDEX_LETTERS, (f"u{number}" for number in itertools.count()))

    def declare(old: Sequence[Index]) -> tuple[tuple[Index, ...], dict[Index, Affine]]:
        new = tuple(Index(next(index_names), index.extent) for index in old)
        return new, dict(zip(old, map(plain, new), strict=True))

    def renamed(value: Value, scope: Mapping[Index, Affine]) -> Value:
        if isinstance(value, Reduce):
            indices, own_scope = declare(value.indices)
            return Reduce(value.kind, indices, renamed(value.body, {**scope, **own_scope}))
        affines = tuple(affine.substituted(scope) for affine in value.affines)
        if isinstance(value, Load):
            return Load(tensor_names[value.tensor], affines)
        return value.rebuilt(tuple(renamed(operand, scope) for operand in value.operands), affines)

    indices, scope = declare(statement.indices)
    return Statement(tensor_names[statement.name], indices, renamed(statement.value, scope))


def text_of(formula: Formula) -> str:
    """The formula as an expression. With `formula.shapes`, it parses to the same formula."""
    return "; ".join(
        f"{_text(statement.load, formula.shapes)} = {_text(statement.value, formula.shapes)}"
        for statement in formula.statements
    )


def _text(value: Value, shapes: Mapping[str, Shape]) -> str:
    operands = [_text(operand, shapes) for operand in value.operands]
    match value:
        case Constant(number):
            return repr(number)
        case Position(where):
            return f"({_affine_text(where)})"
        case Load(tensor, ()):
            return tensor
        case Load(tensor, subscripts):
            return f"{tensor}[{','.join(map(_subscript_text, subscripts, shapes[tensor]))}]"
        case Reduce(kind, indices):
            extents = ", ".join(f"{index.name}={index.extent}" for index in indices)
            return f"{kind}({operands[0]}, {extents})"
        case Call("neg"):
            return f"(-{operands[0]})"
        case Call(function) if function in INFIX:
            return f"({operands[0]} {INFIX[function]} {operands[1]})"
    assert isinstance(value, Call)
    return f"{value.function}({', '.join(operands)})"


def _subscript_text(where: Affine, size: int) -> str:
    text = _affine_text(where)
    # A bare index that outruns its axis would be taken for a mistake.
    return f"{text}+0" if text.isidentifier() and not where.within(size) else text


def _affine_text(where: Affine) -> str:
    terms = [index.name if factor == 1 else f"{factor}*{index.name}" for index, factor in where.terms]
    if where.constant or not terms:
        terms.append(str(where.constant))
    return "+".join(terms).replace("+-", "-")
