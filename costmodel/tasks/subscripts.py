"""Reads a subscript, such as `2*p + r - 1`, before the extents of its indices are known."""

import ast
from collections.abc import Mapping
from typing import NamedTuple

from costmodel.tasks.limits import MAX_TENSOR_VALUES
from costmodel.tasks.syntax import SyntaxTree


class Variable(NamedTuple):
    """An index whose extent is not known yet."""

    name: str
    owner: ast.AST  # the statement or the reduction that it belongs to


class LinearForm(NamedTuple):
    factors: Mapping[Variable, int]
    constant: int

    def scaled(self, scale: int) -> "LinearForm":
        factors = {variable: factor * scale for variable, factor in self.factors.items()}
        return LinearForm(factors, self.constant * scale)

    def plus(self, other: "LinearForm") -> "LinearForm":
        factors = dict(self.factors)
        for variable, factor in other.factors.items():
            factors[variable] = factors.get(variable, 0) + factor
        return LinearForm(factors, self.constant + other.constant)


Scope = Mapping[str, Variable]


def read_subscript(tree: SyntaxTree, node: ast.expr, scope: Scope) -> LinearForm:
    form = _read(tree, node, scope)
    if max(map(abs, [form.constant, *form.factors.values()])) > MAX_TENSOR_VALUES:
        raise tree.error(node, "this number is too large for a subscript")
    return form


def _read(tree: SyntaxTree, node: ast.expr, scope: Scope) -> LinearForm:
    def operand(child: ast.expr) -> LinearForm:
        return read_subscript(tree, child, scope)

    match node:
        case ast.Constant(value=int() as number) if not isinstance(number, bool):
            return LinearForm({}, number)
        case ast.Name(id=name) if name in scope:
            return LinearForm({scope[name]: 1}, 0)
        case ast.Name(id=name):
            raise tree.error(node, f"{name} is not on the left, so a sum or max must enclose it")
        case ast.UnaryOp(op=ast.UAdd()):
            return operand(node.operand)
        case ast.UnaryOp(op=ast.USub()):
            return operand(node.operand).scaled(-1)
        case ast.BinOp(op=ast.Add()):
            return operand(node.left).plus(operand(node.right))
        case ast.BinOp(op=ast.Sub()):
            return operand(node.left).plus(operand(node.right).scaled(-1))
        case ast.BinOp(op=ast.Mult()):
            left = operand(node.left)
            right = operand(node.right)
            if left.factors and right.factors:
                raise tree.error(node, "a subscript is affine, so it cannot multiply two indices")
            return left.scaled(right.constant) if left.factors else right.scaled(left.constant)
    raise tree.error(node, "a subscript is affine: whole multiples of indices, plus a whole number")
