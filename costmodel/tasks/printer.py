"""Formulas in one spelling, so that the same computation has one name however its parts were called."""

import itertools
from collections.abc import Iterator, Mapping

from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.formula import Call, Constant, Formula, Load, Position, Reduce, Shape, Statement, Value
from costmodel.tasks.functions import INFIX

INDEX_LETTERS = "ijklmnpqrs"


def canonical(formula: Formula) -> Formula:
    """Tensors and indices are named in their order."""
    names = {name: f"x{at}" for at, (name, _) in enumerate(formula.inputs)}
    names |= {statement.name: f"t{at}" for at, statement in enumerate(formula.statements[:-1])}
    names[formula.output.name] = "y"

    def renamed(value: Value, new: Mapping[Index, Affine], fresh: Iterator[str]) -> Value:
        if isinstance(value, Reduce):
            own = tuple(Index(next(fresh), index.extent) for index in value.indices)
            inside = {**new, **dict(zip(value.indices, map(plain, own), strict=True))}
            return Reduce(value.kind, own, renamed(value.body, inside, fresh))
        affines = tuple(affine.substituted(new) for affine in value.affines)
        if isinstance(value, Load):
            return Load(names[value.tensor], affines)
        return value.rebuilt(tuple(renamed(operand, new, fresh) for operand in value.operands), affines)

    statements = []
    for statement in formula.statements:
        fresh = itertools.chain(INDEX_LETTERS, (f"u{number}" for number in itertools.count()))
        own = tuple(Index(next(fresh), index.extent) for index in statement.indices)
        value = renamed(statement.value, dict(zip(statement.indices, map(plain, own), strict=True)), fresh)
        statements.append(Statement(names[statement.name], own, value))
    return Formula(tuple((names[name], shape) for name, shape in formula.inputs), tuple(statements))


def text_of(formula: Formula) -> str:
    """With `formula.shapes`, it parses to the same formula."""
    return "; ".join(
        f"{_text(statement.load, formula.shapes)} = {_text(statement.value, formula.shapes)}"
        for statement in formula.statements
    )


def _text(value: Value, shapes: Mapping[str, Shape]) -> str:
    parts = [_text(operand, shapes) for operand in value.operands]
    match value:
        case Constant(number):
            return repr(number)
        case Position(where):
            return f"({_affine_text(where)})"
        case Load(tensor, subscripts):
            # A bare index that outruns its axis would be taken for a mistake.
            axes = (
                _affine_text(where) + "+0" * (_affine_text(where).isidentifier() and not where.within(size))
                for where, size in zip(subscripts, shapes[tensor], strict=True)
            )
            return f"{tensor}[{','.join(axes)}]" if subscripts else tensor
        case Reduce(kind, indices):
            return f"{kind}({parts[0]}, {', '.join(f'{index.name}={index.extent}' for index in indices)})"
        case Call("neg"):
            return f"(-{parts[0]})"
        case Call(function) if function in INFIX:
            return f"({parts[0]} {INFIX[function]} {parts[1]})"
    assert isinstance(value, Call)
    return f"{value.function}({', '.join(parts)})"


def _affine_text(where: Affine) -> str:
    terms = [index.name if factor == 1 else f"{factor}*{index.name}" for index, factor in where.terms]
    return "+".join(terms + [str(where.constant)] * (where.constant != 0 or not terms)).replace("+-", "-")
