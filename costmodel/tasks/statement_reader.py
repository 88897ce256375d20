"""Reads one statement of an expression, such as `Y[i,j] = sum(X[i,k] * W[j,k])`."""

import ast
import difflib
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.extents import Extents, Subscript, infer_extents
from costmodel.tasks.formula import Constant, Load, Position, Reduce, Shape, Statement, Value, call
from costmodel.tasks.functions import FUNCTIONS, INFIX, REDUCTIONS
from costmodel.tasks.limits import MAX_NUMBER, MAX_PADDING, MAX_SIZE
from costmodel.tasks.subscripts import Scope, Variable, read_subscript
from costmodel.tasks.syntax import SyntaxTree, axes_of

NAMED_NUMBERS = {"inf": math.inf, "pi": math.pi}
ARITHMETIC = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
COMPARISONS = {ast.Lt: "lt", ast.LtE: "le", ast.Eq: "eq", ast.NotEq: "ne"}
MIRRORED_COMPARISONS = {ast.Gt: "lt", ast.GtE: "le"}  # a > b is b < a
PAIRWISE = {"max": "maximum", "min": "minimum"}  # what a reduction's name means with two arguments
FUNCTION_NAMES = sorted({*FUNCTIONS, *REDUCTIONS} - {*INFIX, "neg"})


@dataclass(frozen=True)
class Context:
    tree: SyntaxTree
    given: Mapping[str, Shape]  # the user's `shapes`
    readable: Mapping[str, Shape]  # the inputs, and the tensors of earlier statements
    targets: Sequence[str]  # the tensors of all statements


class LeftSide(NamedTuple):
    name: ast.Name
    axes: list[ast.expr]


def target_of(tree: SyntaxTree, node: ast.stmt) -> LeftSide:
    match node:
        case ast.Assign(targets=[ast.Name() as name]):
            return LeftSide(name, [])
        case ast.Assign(targets=[ast.Subscript(value=ast.Name() as name) as target]):
            return LeftSide(name, axes_of(target))
    hint = "; a reduction is written sum(...)" if isinstance(node, ast.AugAssign) else ""
    raise tree.error(node, f"a statement sets one tensor, as in Y[i,j] = X[i,j] + b[j]{hint}")


def read_statement(node: ast.stmt, context: Context) -> Statement:
    """Reads it twice: first for its subscripts, which give the indices' extents, and then for its value."""
    survey = _Reader(context, extents=None)
    name = survey.statement(node).name
    extents = infer_extents(context.tree, survey.subscripts, survey.given_extents)
    for variable, first_use in survey.first_uses.items():
        if variable not in extents:
            if variable.owner is node:
                fix = f"give the shape of {name} in shapes"
            else:
                fix = f"give it, as in sum(..., {variable.name}=3)"
            raise context.tree.error(first_use, f"nothing says how far {variable.name} runs; {fix}")
    return _Reader(context, extents).statement(node)


class _Reader:
    """One pass over a statement. Without `extents` it is a survey, whose values are only placeholders."""

    def __init__(self, context: Context, extents: Extents | None) -> None:
        self._context = context
        self._extents = extents
        self._error = context.tree.error
        self.subscripts: list[Subscript] = []
        self.first_uses: dict[Variable, ast.AST] = {}
        self.given_extents: dict[Variable, int] = {}

    def statement(self, node: ast.stmt) -> Statement:
        name, axes = target_of(self._context.tree, node)
        if name.id in self._context.readable:
            raise self._error(name, f"{name.id} is set twice; give this one another name")
        scope: dict[str, Variable] = {}
        for axis in axes:
            if not isinstance(axis, ast.Name) or axis.id in scope:
                raise self._error(axis, "the subscripts on the left must be different index names")
            scope[axis.id] = self._declare(axis.id, node, axis)
        if (shape := self._context.given.get(name.id)) is not None:
            if len(shape) != len(axes):
                raise self._error(name, f"{name.id} has {len(axes)} subscripts, but shapes gives it {shape}")
            self.given_extents |= zip(scope.values(), shape, strict=True)
        assert isinstance(node, ast.Assign)
        return Statement(name.id, tuple(map(self._index, scope.values())), self._value(node.value, scope))

    def _declare(self, name: str, owner: ast.AST, use: ast.AST) -> Variable:
        variable = Variable(name, owner)
        self.first_uses.setdefault(variable, use)
        given = self._context.given.get(name, ())
        if len(given) == 1 and name not in self._context.tree.subscripted_names:
            self.given_extents[variable] = given[0]
        return variable

    def _index(self, variable: Variable) -> Index:
        extents = self.given_extents if self._extents is None else self._extents
        return Index(variable.name, extents.get(variable, 1))

    def _value(self, node: ast.expr, scope: Scope) -> Value:
        readable = self._context.readable
        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                if abs(number) > MAX_NUMBER:
                    raise self._error(node, "this number is too large for float32")
                return Constant(float(number))
            case ast.Name(id=name) if name in scope and readable.get(name) != ():
                return Position(plain(self._index(scope[name])))
            case ast.Name(id=name) if name in NAMED_NUMBERS and name not in readable:
                return Constant(NAMED_NUMBERS[name])
            case ast.Name():
                return self._load(node, node, [], scope)
            case ast.Subscript(value=ast.Name() as tensor):
                return self._load(node, tensor, axes_of(node), scope)
            case ast.UnaryOp(op=ast.UAdd()):
                return self._value(node.operand, scope)
            case ast.UnaryOp(op=ast.USub()):
                value = self._value(node.operand, scope)
                return Constant(-value.number) if isinstance(value, Constant) else call("neg", value)
            case ast.BinOp() if type(node.op) in ARITHMETIC:
                return call(ARITHMETIC[type(node.op)], *self._values([node.left, node.right], scope))
            case ast.Compare(ops=[test], comparators=[right]) if type(test) in COMPARISONS:
                return call(COMPARISONS[type(test)], *self._values([node.left, right], scope))
            case ast.Compare(ops=[test], comparators=[right]) if type(test) in MIRRORED_COMPARISONS:
                return call(MIRRORED_COMPARISONS[type(test)], *reversed(self._values([node.left, right], scope)))
            case ast.IfExp():
                return call("where", *self._values([node.test, node.body, node.orelse], scope))
            case ast.Call(func=ast.Name(id=name)) if _is_reduction(node):
                return self._reduction(node, name, scope)
            case ast.Call(func=ast.Name(id=name)):
                return self._call(node, name, scope)
        is_caret = isinstance(node, ast.BinOp) and isinstance(node.op, ast.BitXor)
        hint = "; a power is written **" if is_caret else ""
        raise self._error(node, f"only numbers, tensors, + - * / **, comparisons and functions are allowed{hint}")

    def _values(self, nodes: Sequence[ast.expr], scope: Scope) -> list[Value]:
        return [self._value(node, scope) for node in nodes]

    def _call(self, node: ast.Call, name: str, scope: Scope) -> Value:
        if name not in FUNCTION_NAMES:
            hint = _suggestion(name, FUNCTION_NAMES) or ";"
            listed = ", ".join(FUNCTION_NAMES)
            raise self._error(node.func, f"unknown function {name}{hint} The functions are {listed}")
        function = PAIRWISE.get(name, name)
        if function in FUNCTIONS and not node.keywords and len(node.args) == FUNCTIONS[function].arity:
            return call(function, *self._values(node.args, scope))
        if name in PAIRWISE:
            raise self._error(node, f"{name} takes one value to reduce, or two to compare")
        if name in REDUCTIONS:
            raise self._error(node, f"{name} takes one value to reduce")
        raise self._error(node, f"{name} takes {FUNCTIONS[name].arity} plain arguments")

    def _reduction(self, node: ast.Call, kind: str, scope: Scope) -> Value:
        own: dict[str, Variable] = {}
        for keyword in node.keywords:
            extent = getattr(keyword.value, "value", None)
            if not keyword.arg or keyword.arg in scope or type(extent) is not int or not 1 <= extent <= MAX_SIZE:
                raise self._error(keyword, "this must give a reduced index its extent, as in r=3")
            own[keyword.arg] = self._declare(keyword.arg, node, keyword)
            self.given_extents[own[keyword.arg]] = extent
        for name in _own_indices(node.args[0]):
            if name.id not in scope and name.id not in own:
                own[name.id] = self._declare(name.id, node, name)
        if not own:
            raise self._error(
                node,
                f"this {kind} has no index to reduce: each is on the left, or belongs to another reduction; "
                "rename one, or use two statements",
            )
        indices = tuple(map(self._index, own.values()))
        if volume(indices) > MAX_SIZE:
            raise self._error(node, f"this {kind} has {volume(indices):,} terms, and the limit is {MAX_SIZE:,}")
        return Reduce(kind, indices, self._value(node.args[0], {**scope, **own}))

    def _load(self, node: ast.expr, tensor: ast.Name, axes: list[ast.expr], scope: Scope) -> Value:
        name = tensor.id
        shape = self._context.readable.get(name)
        if shape is None:
            cause = "is read before it is set" if name in self._context.targets else "is not in shapes"
            raise self._error(tensor, f"{name} {cause}{_suggestion(name, self._context.readable)}")
        if len(shape) != len(axes):
            raise self._error(node, f"{name} has shape {shape}, so it takes {len(shape)} subscripts, not {len(axes)}")
        subscripts = []
        for axis, (part, size) in enumerate(zip(axes, shape, strict=True)):
            form = read_subscript(self._context.tree, part, scope)
            factors = {variable: factor for variable, factor in form.factors.items() if factor}
            self.subscripts.append(Subscript(part, name, axis, size, factors, form.constant))
            where = Affine.of(((self._index(variable), factor) for variable, factor in factors.items()), form.constant)
            if self._extents is not None and _is_far_outside(where, size):
                cause = f"this runs from {where.lowest} to {where.highest}, far outside an axis of size {size}"
                raise self._error(part, cause)
            subscripts.append(where)
        return Load(name, tuple(subscripts))


def _is_far_outside(where: Affine, size: int) -> bool:
    padding = max(-where.lowest, where.highest + 1 - size)
    return where.highest < 0 or where.lowest >= size or padding > size + MAX_PADDING


def _is_reduction(node: ast.AST) -> bool:
    match node:
        case ast.Call(func=ast.Name(id=name), args=[_]):
            return name in REDUCTIONS
    return False


def _own_indices(node: ast.AST, in_subscript: bool = False) -> list[ast.Name]:
    """The names in subscripts, outside any further reduction."""
    if isinstance(node, ast.Name):
        return [node] if in_subscript else []
    if isinstance(node, ast.Subscript):
        return _own_indices(node.slice, in_subscript=True)
    if _is_reduction(node):
        return []
    return [name for child in ast.iter_child_nodes(node) for name in _own_indices(child, in_subscript)]


def _suggestion(name: str, names: Iterable[Any]) -> str:
    by_lower_case = {str(other).lower(): other for other in names}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return f"; did you mean {by_lower_case[matches[0]]}?" if matches else ""
