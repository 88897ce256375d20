"""Finer statements, so that a kernel can end wherever it might pay to store a tensor."""

import math

from costmodel.kernels.lowering.contraction import is_worth_tiling
from costmodel.kernels.lowering.loops import Group, loads
from costmodel.tasks.affine import Affine, Index, volume
from costmodel.tasks.formula import Call, Formula, Position, Reduce, Statement, Value, call, substituted
from costmodel.tasks.functions import REDUCTIONS

LONG_REDUCTION = 4096  # terms for each output, beyond which few outputs leave a device idle
FEW_OUTPUTS = 1024
MOST_SHARES = 256


def separated(formula: Formula) -> Formula:
    """Each reduction, and each computed operand of a product, as a statement of its own."""
    statements: list[Statement] = []
    named: dict[tuple[Group, Value], Statement] = {}

    def stored(value: Value, scope: Group) -> Value:
        key = tuple(index for index in scope if index in value.free), value
        if key not in named:
            named[key] = Statement(f"s{len(named)}", *key)
            statements.append(named[key])
        return named[key].load

    def operands(value: Value, scope: Group) -> Value:
        if isinstance(value, Call) and value.function == "mul":
            return call("mul", *(operands(factor, scope) for factor in value.arguments))
        # Storing a window's values would multiply their number.
        windowed = any(len(where.terms) > 1 for load in loads(value) for where in load.subscripts)
        return stored(value, scope) if isinstance(value, Call) and loads(value) and not windowed else value

    def split(value: Value, scope: Group, outermost: bool = False) -> Value:
        if not isinstance(value, Reduce):
            return value.rebuilt(tuple(split(operand, scope) for operand in value.operands), value.affines)
        inner = (*scope, *value.indices)
        body = split(value.body, inner)
        result = Reduce(value.kind, value.indices, operands(body, inner) if is_worth_tiling(value) else body)
        return result if outermost and volume(result.free) == volume(scope) else stored(result, scope)

    for statement in formula.statements:
        value = split(statement.value, statement.indices, outermost=True)
        statements.append(Statement(statement.name, statement.indices, value))
    return Formula(formula.inputs, tuple(statements))


def in_shares(formula: Formula) -> tuple[Formula, frozenset[str]]:
    """Long reductions with few outputs as two: over each share of the terms, then over the shares.

    It takes a separated formula, and also returns the names of the shares, which must be stored.
    """
    statements, names = [], set()
    for statement in formula.statements:
        node = statement.value
        if (
            isinstance(node, Reduce)
            and volume(node.indices) >= LONG_REDUCTION
            and volume(statement.indices) <= FEW_OUTPUTS
            and not is_worth_tiling(node)
        ):
            shares, statement = _shared(statement, node)
            statements.append(shares)
            names.add(shares.name)
        statements.append(statement)
    return Formula(formula.inputs, tuple(statements)), frozenset(names)


def _shared(statement: Statement, node: Reduce) -> tuple[Statement, Statement]:
    long = max(node.indices, key=lambda index: index.extent)
    most = min(MOST_SHARES, math.isqrt(volume(node.indices)) // 4, long.extent)
    count = next((count for count in range(most, most // 2, -1) if long.extent % count == 0), most)
    share, within = Index("share", count), Index(long.name, -(-long.extent // count))
    position = Affine.of([(share, within.extent), (within, 1)])
    kind, body = "sum" if node.kind == "mean" else node.kind, substituted(node.body, {long: position})
    if not position.within(long.extent):
        # As whole numbers, since float32 cannot tell large neighbours apart.
        body = call("where", call("lt", Position(position.shifted(-long.extent)), 0), body, REDUCTIONS[kind].identity)
    indices = tuple(within if index == long else index for index in node.indices)
    shares = Statement(f"{statement.name}.shares", (share, *statement.indices), Reduce(kind, indices, body))
    total: Value = Reduce(kind, (share,), shares.load)
    total = call("div", total, volume(node.indices)) if node.kind == "mean" else total
    return shares, Statement(statement.name, statement.indices, total)
