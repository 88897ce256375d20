"""Inlines statements into their readers, until a statement is one value that reads only stored tensors."""

from collections.abc import Collection
from functools import reduce

from costmodel.tasks.affine import Affine, Index, plain, volume
from costmodel.tasks.formula import (
    Call,
    Constant,
    Formula,
    Guard,
    Load,
    Position,
    Reduce,
    Value,
    call,
    overhangs,
    own_loads,
    substituted,
)
from costmodel.tasks.functions import REDUCTIONS

MAX_MULTIPLIED_POWER = 8  # a whole power up to this is computed by multiplying


class Inliner:
    """Padding becomes guards, and a mean a sum. Reductions' indices are named by depth, so equal ones are shared."""

    def __init__(self, formula: Formula, stored: Collection[str]) -> None:
        self._shapes = formula.shapes
        self._stored = stored
        self._statements = {statement.name: statement for statement in formula.statements}
        self._done: dict[tuple[Value, bool], Value] = {}

    def value(self, name: str) -> Value:
        return self._inlined(self._statements[name].value, padded=True)

    def _inlined(self, value: Value, padded: bool) -> Value:
        """`padded` is false inside a max or min, which skips the terms that leave their tensors."""
        if (value, padded) not in self._done:
            if isinstance(value, Load):
                result = self._load(value, padded)
            elif isinstance(value, Reduce):
                result = self._reduction(value)
            else:
                operands = tuple(self._inlined(operand, padded) for operand in value.operands)
                result = _strength_reduced(value.rebuilt(operands, value.affines))
            self._done[value, padded] = result
        return self._done[value, padded]

    def _load(self, load: Load, padded: bool) -> Value:
        value: Value = load
        if load.tensor in self._statements and load.tensor not in self._stored:
            indices = self._statements[load.tensor].indices
            value = substituted(self.value(load.tensor), dict(zip(indices, load.subscripts, strict=True)))
        bounds = overhangs(load, self._shapes[load.tensor])
        return Guard(bounds, value, 0.0) if padded and bounds else value

    def _reduction(self, node: Reduce) -> Value:
        summed = node.kind in ("sum", "mean")
        body = self._inlined(node.body, padded=summed)
        bounds = [bound for load in own_loads(node.body) for bound in overhangs(load, self._shapes[load.tensor])]
        if bounds and not summed:
            body = Guard(tuple(dict.fromkeys(bounds)), body, REDUCTIONS[node.kind].identity)
        indices = tuple(Index(f"r{body.depth}.{level}", index.extent) for level, index in enumerate(node.indices))
        body = substituted(body, dict(zip(node.indices, map(plain, indices), strict=True)))
        result = Reduce("sum" if summed else node.kind, indices, body)
        if node.kind != "mean":
            return result
        count = Position(Affine((), volume(indices)))  # a run-time size, so that one binary serves every length
        return call("mul", result, call("div", 1, count))


def _strength_reduced(value: Value) -> Value:
    """Replaces a power or a division by cheaper operations where it can."""
    match value:
        case Call("pow", (base, Constant(0.5))):
            return call("sqrt", base)
        case Call("pow", (base, Constant(-0.5))):
            return call("rsqrt", base)
        case Call("pow", (base, Constant(power))) if abs(power) in range(1, MAX_MULTIPLIED_POWER + 1):
            squares, odd = divmod(int(abs(power)), 2)
            factors = [call("square", base)] * squares
            if odd:
                factors.append(base)
            result = reduce(lambda a, b: call("mul", a, b), factors)
            return result if power > 0 else call("div", 1, result)
        case Call("div", (dividend, divisor)) if divisor.depth and divisor.free < dividend.free:
            return call("mul", dividend, call("div", 1, divisor))  # one division for a whole row
    return value
