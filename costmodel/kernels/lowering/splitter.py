"""Splits statements into finer ones, so that a kernel can end wherever it might pay to store a tensor."""

import math
from functools import partial, reduce

from costmodel.kernels.lowering.contraction import is_worth_tiling
from costmodel.kernels.lowering.long_sums import is_long_for_gemm
from costmodel.kernels.lowering.loops import Group, loads
from costmodel.tasks.affine import Affine, Index, volume
from costmodel.tasks.formula import Call, Formula, Position, Reduce, Statement, Value, call, factors, substituted
from costmodel.tasks.functions import REDUCTIONS

# A reduction with this many terms for each of this few outputs leaves most of a device idle.
MIN_TWO_LEVEL_TERMS = 4096
MAX_TWO_LEVEL_OUTPUTS = 1024
MAX_SHARES = 256
GEMM_SHARE_TERMS = 4096  # at most, where a GEMM is too long for one accumulator


def separated(formula: Formula) -> Formula:
    """Gives each reduction, and each computed operand of a GEMM, a statement of its own.

    For example, `y[i,j] = relu(sum(exp(x[i,k]) * w[j,k]))` becomes
    `s0[i,k] = exp(x[i,k]); s1[i,j] = sum(s0[i,k] * w[j,k]); y[i,j] = relu(s1[i,j])`.
    """
    statements: list[Statement] = []
    extracted: dict[tuple[Group, Value], Statement] = {}

    def extract(value: Value, scope: Group) -> Value:
        indices = tuple(index for index in scope if index in value.free)
        if (indices, value) not in extracted:
            statements.append(Statement(f"s{len(extracted)}", indices, value))
            extracted[indices, value] = statements[-1]
        return extracted[indices, value].load

    def extract_operands(value: Value, scope: Group) -> Value:
        if not isinstance(value, Call):
            return value
        if value.function == "mul":
            return call("mul", *(extract_operands(factor, scope) for factor in value.arguments))
        # Storing a window's values would multiply their number.
        is_window = any(len(where.terms) > 1 for load in loads(value) for where in load.subscripts)
        return extract(value, scope) if loads(value) and not is_window else value

    def split(value: Value, scope: Group, is_whole_statement: bool = False) -> Value:
        if not isinstance(value, Reduce):
            return value.rebuilt(tuple(split(operand, scope) for operand in value.operands), value.affines)
        inner_scope = (*scope, *value.indices)
        body = split(value.body, inner_scope)
        if is_worth_tiling(value):
            body = extract_operands(body, inner_scope)
        reduction = Reduce(value.kind, value.indices, body)
        if is_whole_statement and volume(reduction.free) == volume(scope):
            return reduction
        return extract(reduction, scope)

    for statement in formula.statements:
        value = split(statement.value, statement.indices, is_whole_statement=True)
        statements.append(Statement(statement.name, statement.indices, value))
    return Formula(formula.inputs, tuple(statements))


def in_two_levels(formula: Formula, dtype: str) -> tuple[Formula, frozenset[str]]:
    """Splits each long reduction in two: over each share of its terms, and then over the shares.

    It takes a `separated` formula. It also returns the names of the shares' tensors, which must be stored.
    """
    statements = []
    share_names = set()
    for statement in formula.statements:
        reduction = statement.value
        if not isinstance(reduction, Reduce):
            statements.append(statement)
            continue
        as_sum = Reduce("sum", reduction.indices, reduction.body)
        is_long_gemm = is_long_for_gemm(reduction, dtype) and is_worth_tiling(as_sum)
        if is_long_gemm or _leaves_device_idle(statement, reduction):
            shares, total = _two_levels(statement, reduction, is_long_gemm)
            statements += [shares, total]
            share_names.add(shares.name)
        else:
            statements.append(statement)
    return Formula(formula.inputs, tuple(statements)), frozenset(share_names)


def _leaves_device_idle(statement: Statement, reduction: Reduce) -> bool:
    return (
        volume(reduction.indices) >= MIN_TWO_LEVEL_TERMS
        and volume(statement.indices) <= MAX_TWO_LEVEL_OUTPUTS
        and not is_worth_tiling(reduction)
    )


def _two_levels(statement: Statement, reduction: Reduce, is_gemm: bool) -> tuple[Statement, Statement]:
    kind = "sum" if reduction.kind == "mean" else reduction.kind
    terms = volume(reduction.indices)
    longest = max(reduction.indices, key=lambda index: index.extent)
    share = Index("share", _share_count(terms, longest.extent, is_gemm))
    within = Index(longest.name, -(-longest.extent // share.extent))
    position = Affine.of([(share, within.extent), (within, 1)])
    body = substituted(reduction.body, {longest: position})
    if not position.within(longest.extent):
        # The subtraction is on whole numbers, since float32 cannot tell large neighbours apart.
        is_term = call("lt", Position(position.shifted(-longest.extent)), 0)
        # A GEMM stays one only if each of its factors is masked alone.
        parts = factors(body) if is_gemm else [body]
        body = reduce(partial(call, "mul"), (call("where", is_term, part, REDUCTIONS[kind].identity) for part in parts))
    indices = tuple(within if index == longest else index for index in reduction.indices)
    shares = Statement(f"{statement.name}.shares", (share, *statement.indices), Reduce(kind, indices, body))
    total: Value = Reduce(kind, (share,), shares.load)
    if reduction.kind == "mean":
        total = call("div", total, terms)
    return shares, Statement(statement.name, statement.indices, total)


def _share_count(terms: int, extent: int, is_gemm: bool) -> int:
    """A count that divides the extent is preferred, as it needs no mask."""
    if is_gemm:
        fewest = min(-(-terms // GEMM_SHARE_TERMS), extent)
        counts = range(fewest, 2 * fewest)
    else:
        most = min(MAX_SHARES, math.isqrt(terms) // 4, extent)
        counts = range(most, most // 2, -1)
    return next((count for count in counts if extent % count == 0), counts[0])
