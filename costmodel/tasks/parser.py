"""From an expression's text and shapes to its formula."""

import ast
import difflib
import math
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.errors import TaskError
from costmodel.tasks.extents import Subscript, Variable, infer_extents
from costmodel.tasks.formula import Constant, Formula, Load, Position, Reduce, Shape, Statement, Value, call
from costmodel.tasks.functions import FUNCTIONS, INFIX, REDUCTIONS
from costmodel.tasks.syntax import Text

MAX_SIZE = 2**31 - 2**16  # kernels hold sizes in 32 bits, and round them up to whole tiles
LARGEST_TENSOR = 2**48
MAX_AXES = 8
MOST_INPUTS = 64
WIDEST_PADDING = 1024  # beyond the axis's own size
MAX_NUMBER = 3.4028235e38

NUMBERS = {"inf": math.inf, "pi": math.pi}
BINARY = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow"}
# The function, and whether its arguments change places.
COMPARISONS = {
    ast.Lt: ("lt", 1),
    ast.LtE: ("le", 1),
    ast.Gt: ("lt", -1),
    ast.GtE: ("le", -1),
    ast.Eq: ("eq", 1),
    ast.NotEq: ("ne", 1),
}
OF_TWO = {"max": "maximum", "min": "minimum"}
NAMED = sorted({*FUNCTIONS, *REDUCTIONS} - {*INFIX, "neg"})

Scope = Mapping[str, Variable]


def parse(source: str, shapes: Mapping[str, Any]) -> Formula:
    text = Text(source)
    if not isinstance(shapes, Mapping):
        raise TaskError(f"shapes maps each input's name to its shape, and cannot be a {type(shapes).__name__}")
    given = {name: _shape(name, shape) for name, shape in shapes.items()}
    targets = [_target(text, statement)[0].id for statement in text.statements]
    known = {name: shape for name, shape in given.items() if name not in targets}
    used, statements = set(targets), []
    for statement in text.statements:
        reader = _Reader(text, known, given, targets)
        statements.append(reader.read(statement))
        known[statements[-1].name] = statements[-1].shape
        used |= reader.used
    if unused := [name for name in given if name not in used and name not in _index_names(text)]:
        raise TaskError(f"shapes has {str(unused[0])[:40]!r}, which the expression does not use")
    inputs = tuple((name, shape) for name, shape in given.items() if name in used and name not in targets)
    if len(inputs) > MOST_INPUTS:
        raise TaskError(f"the expression has {len(inputs)} inputs, and the limit is {MOST_INPUTS}")
    return Formula(inputs, tuple(statements)).without_unused()


def _index_names(text: Text) -> set[str]:
    subscripts = (n.slice for statement in text.statements for n in ast.walk(statement) if isinstance(n, ast.Subscript))
    return {node.id for subscript in subscripts for node in ast.walk(subscript) if isinstance(node, ast.Name)}


def _shape(name: str, shape: Any) -> Shape:
    try:
        listed = list(shape) if isinstance(shape, Iterable) else [shape]
        sizes = tuple(operator.index(size) for size in listed if not isinstance(size, bool))
    except TypeError:
        listed, sizes = [shape], ()
    if len(sizes) != len(listed) or not all(1 <= size <= MAX_SIZE for size in sizes):
        raise TaskError(f"the shape of {name} is {str(shape)[:80]}, but must be whole numbers from 1 to {MAX_SIZE:,}")
    if len(sizes) > MAX_AXES or math.prod(sizes) > LARGEST_TENSOR:
        raise TaskError(f"the shape of {name} is past the limits of {MAX_AXES} axes and 2^48 values")
    return sizes


def _target(text: Text, statement: ast.stmt) -> tuple[ast.Name, list[ast.expr]]:
    match statement:
        case ast.Assign(targets=[ast.Name() as name]):
            return name, []
        case ast.Assign(targets=[ast.Subscript(value=ast.Name() as name) as target]):
            return name, _axes(target)
    hint = "; a reduction is written sum(...)" * isinstance(statement, ast.AugAssign)
    raise text.error(statement, f"a statement sets one tensor, as in Y[i,j] = X[i,j] + b[j]{hint}")


def _axes(node: ast.Subscript) -> list[ast.expr]:
    return node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]


def _is_reduction(node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") in REDUCTIONS and len(node.args) == 1


def _suggestion(name: str, names: Iterable[Any]) -> str:
    folded = {str(other).lower(): other for other in names}
    return "".join(f"; did you mean {folded[near]}?" for near in difflib.get_close_matches(name.lower(), folded, 1))


class _Reader:
    """Reads one statement twice: for its subscripts, which give the indices' extents, and then for its value."""

    def __init__(self, text: Text, known: Mapping[str, Shape], given: Mapping[str, Shape], targets: list[str]) -> None:
        self._text, self._known, self._given, self._targets = text, known, given, targets
        self._subscripts: list[Subscript] = []
        self._variables: dict[Variable, ast.AST] = {}  # where each first appears
        self._extents: dict[Variable, int] = {}
        self._settled = False
        self.used: set[str] = set()

    def read(self, statement: Any) -> Statement:
        name, axes = _target(self._text, statement)
        if name.id in self._known:
            raise self._text.error(name, f"{name.id} is set twice; give this one another name")
        scope: dict[str, Variable] = {}
        for axis in axes:
            if not isinstance(axis, ast.Name) or axis.id in scope:
                raise self._text.error(axis, "the subscripts on the left must be different index names")
            scope[axis.id] = self._declare(axis.id, statement, axis)
        if name.id in self._given:
            if len(shape := self._given[name.id]) != len(axes):
                raise self._text.error(name, f"{name.id} has {len(axes)} subscripts, but shapes gives it {shape}")
            self._extents |= zip(scope.values(), shape, strict=True)
        self._value(statement.value, scope)
        self._extents, self._settled = infer_extents(self._text, self._subscripts, self._extents), True
        for (index, owner), node in self._variables.items():
            if (index, owner) not in self._extents:
                fix = (
                    f"give the shape of {name.id} in shapes"
                    if owner is statement
                    else f"give it, as in sum(..., {index}=3)"
                )
                raise self._text.error(node, f"nothing says how far {index} runs; {fix}")
        result = Statement(name.id, tuple(map(self._index, scope.values())), self._value(statement.value, scope))
        _shape(name.id, result.shape)
        return result

    def _declare(self, name: str, owner: ast.AST, node: ast.AST) -> Variable:
        self._variables.setdefault((name, owner), node)
        if not self._settled and len(self._given.get(name, ())) == 1 and not self._is_tensor(name):
            self._extents[name, owner] = self._given[name][0]
        return name, owner

    def _is_tensor(self, name: str) -> bool:
        nodes = (node for statement in self._text.statements for node in ast.walk(statement))
        return any(isinstance(node, ast.Subscript) and getattr(node.value, "id", "") == name for node in nodes)

    def _index(self, variable: Variable) -> Index:
        return Index(variable[0], self._extents.get(variable, 1))

    def _value(self, node: ast.expr, scope: Scope) -> Value:
        match node:
            case ast.Constant(value=int() | float() as number) if not isinstance(number, bool):
                if abs(number) > MAX_NUMBER:
                    raise self._text.error(node, "this number is too large for float32")
                return Constant(float(number))
            case ast.Name(id=name) if name in scope and self._known.get(name) != ():
                return Position(plain(self._index(scope[name])))
            case ast.Name(id=name) if name in NUMBERS and name not in self._known:
                return Constant(NUMBERS[name])
            case ast.Name():
                return self._load(node, node, [], scope)
            case ast.Subscript(value=ast.Name() as tensor):
                return self._load(node, tensor, _axes(node), scope)
            case ast.UnaryOp(op=ast.UAdd()):
                return self._value(node.operand, scope)
            case ast.UnaryOp(op=ast.USub()):
                value = self._value(node.operand, scope)
                return Constant(-value.number) if isinstance(value, Constant) else call("neg", value)
            case ast.BinOp() if type(node.op) in BINARY:
                return call(BINARY[type(node.op)], self._value(node.left, scope), self._value(node.right, scope))
            case ast.Compare(ops=[test], comparators=[right]) if type(test) in COMPARISONS:
                function, order = COMPARISONS[type(test)]
                return call(function, *[self._value(side, scope) for side in (node.left, right)][::order])
            case ast.IfExp():
                return call("where", *(self._value(part, scope) for part in (node.test, node.body, node.orelse)))
            case ast.Call(func=ast.Name(id=name)):
                return self._reduction(node, name, scope) if _is_reduction(node) else self._call(node, name, scope)
        hint = "; a power is written **" * isinstance(getattr(node, "op", None), ast.BitXor)
        raise self._text.error(node, f"only numbers, tensors, + - * / **, comparisons and functions are allowed{hint}")

    def _call(self, node: ast.Call, name: str, scope: Scope) -> Value:
        function = OF_TWO.get(name, name)
        if name not in NAMED:
            hint = _suggestion(name, NAMED) or ";"
            raise self._text.error(node.func, f"unknown function {name}{hint} The functions are {', '.join(NAMED)}")
        if node.keywords or len(node.args) != (arity := FUNCTIONS[function].arity if function in FUNCTIONS else 1):
            count = "one value to reduce" if name in REDUCTIONS else f"{FUNCTIONS[function].arity} plain arguments"
            raise self._text.error(node, f"{name} takes {count}{', or two to compare' * (name in OF_TWO)}")
        return call(function, *(self._value(argument, scope) for argument in node.args[:arity]))

    def _reduction(self, node: ast.Call, kind: str, scope: Scope) -> Value:
        own: dict[str, Variable] = {}
        for keyword in node.keywords:
            extent = getattr(keyword.value, "value", None)
            if not keyword.arg or keyword.arg in scope or type(extent) is not int or not 1 <= extent <= MAX_SIZE:
                raise self._text.error(keyword, "this must give a reduced index its extent, as in r=3")
            own[keyword.arg] = self._declare(keyword.arg, node, keyword)
            self._extents[own[keyword.arg]] = extent
        for name in _own_indices(node.args[0]):
            if name.id not in scope and name.id not in own:
                own[name.id] = self._declare(name.id, node, name)
        if not own:
            raise self._text.error(
                node,
                f"this {kind} has no index to reduce: each is on the left, or belongs to another reduction; "
                "rename one, or use two statements",
            )
        indices = tuple(map(self._index, own.values()))
        if volume(indices) > MAX_SIZE:
            raise self._text.error(node, f"this {kind} has {volume(indices):,} terms, and the limit is {MAX_SIZE:,}")
        return Reduce(kind, indices, self._value(node.args[0], {**scope, **own}))

    def _load(self, node: ast.expr, tensor: ast.Name, axes: list[ast.expr], scope: Scope) -> Value:
        if (shape := self._known.get(name := tensor.id)) is None:
            cause = "is read before it is set" if name in self._targets else "is not in shapes"
            raise self._text.error(tensor, f"{name} {cause}{_suggestion(name, self._known)}")
        if len(shape) != len(axes):
            raise self._text.error(
                node, f"{name} has shape {shape}, so it takes {len(shape)} subscripts, not {len(axes)}"
            )
        self.used.add(name)
        subscripts = []
        for axis, (part, size) in enumerate(zip(axes, shape, strict=True)):
            factors, constant = self._affine(part, scope)
            factors = {variable: factor for variable, factor in factors.items() if factor}
            self._subscripts.append(Subscript(part, name, axis, size, factors, constant))
            where = Affine.of(((self._index(variable), factor) for variable, factor in factors.items()), constant)
            overhang = max(-where.lowest, where.highest + 1 - size)
            if self._settled and (where.highest < 0 or where.lowest >= size or overhang > size + WIDEST_PADDING):
                raise self._text.error(
                    part, f"this runs from {where.lowest} to {where.highest}, far outside an axis of size {size}"
                )
            subscripts.append(where)
        return Load(name, tuple(subscripts))

    def _affine(self, node: ast.expr, scope: Scope) -> tuple[dict[Variable, int], int]:
        match node:
            case ast.Constant(value=int() as number) if not isinstance(number, bool):
                parts = [(dict[Variable, int](), number, 1)]
            case ast.Name(id=name) if name in scope:
                parts = [({scope[name]: 1}, 0, 1)]
            case ast.Name(id=name):
                raise self._text.error(node, f"{name} is not on the left, so a sum or max must enclose it")
            case ast.UnaryOp(op=ast.USub() | ast.UAdd()):
                parts = [(*self._affine(node.operand, scope), -1 if isinstance(node.op, ast.USub) else 1)]
            case ast.BinOp(op=ast.Add() | ast.Sub()):
                sign = -1 if isinstance(node.op, ast.Sub) else 1
                parts = [(*self._affine(node.left, scope), 1), (*self._affine(node.right, scope), sign)]
            case ast.BinOp(op=ast.Mult()):
                fixed, other = sorted(
                    (self._affine(side, scope) for side in (node.left, node.right)), key=lambda s: len(s[0])
                )
                if fixed[0]:
                    raise self._text.error(node, "a subscript is affine, so it cannot multiply two indices")
                parts = [(*other, fixed[1])]
            case _:
                raise self._text.error(node, "a subscript is affine: whole multiples of indices, plus a whole number")
        variables = dict.fromkeys(variable for factors, _, _ in parts for variable in factors)
        total = {v: sum(factors.get(v, 0) * scale for factors, _, scale in parts) for v in variables}
        constant = sum(number * scale for _, number, scale in parts)
        if max(map(abs, [constant, *total.values()])) > LARGEST_TENSOR:
            raise self._text.error(node, "this number is too large for a subscript")
        return total, constant


def _own_indices(node: ast.AST, in_subscript: bool = False) -> list[ast.Name]:
    """The names in subscripts, outside any further reduction."""
    if isinstance(node, ast.Name):
        return [node] * in_subscript
    if isinstance(node, ast.Subscript):
        return _own_indices(node.slice, True)
    children = () if _is_reduction(node) else ast.iter_child_nodes(node)
    return [name for child in children for name in _own_indices(child, in_subscript)]
