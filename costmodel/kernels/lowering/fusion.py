"""The ways to cut a formula into kernels. Dependences say which are sound, and a cost model picks among those."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from costmodel.kernels.lowering.inliner import Inliner
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.lowering.splitter import in_shares, separated
from costmodel.kernels.lowering.stage import Stage, Tensor
from costmodel.tasks.formula import Call, Formula, Statement, walk
from costmodel.tasks.operators import Operator

MOST_FUSIONS = 8

Fusion = tuple[Stage, ...]
Stored = frozenset[str]


def fusions(task: Operator) -> tuple[Fusion, ...]:
    """The most fused comes first."""
    return _fusions(task.formula, task.dtype or "float32", task.frozen)


def fuses_whole(formula: Formula) -> Stage | None:
    """The formula as one kernel, if that is sound."""
    stage = _Cutter(formula, "float32", frozenset()).stage(formula.output, frozenset())
    return stage if stage.is_sound else None


@lru_cache(maxsize=4096)
def _fusions(formula: Formula, dtype: str, frozen: frozenset[int]) -> tuple[Fusion, ...]:
    found: dict[Fusion, None] = {}
    for cutter, stored in dict.fromkeys(_choices(formula, dtype, frozen)):
        found.setdefault(cutter.fusion(cutter.fewest(stored)))
        if len(found) == MOST_FUSIONS:
            break
    return tuple(found)


def _choices(formula: Formula, dtype: str, frozen: frozenset[int]) -> Iterator[tuple["_Cutter", Stored]]:
    """What each fusion stores by choice. It may have to store more."""
    fine = separated(formula)
    cutter, (shared, shares) = _Cutter(fine, dtype, frozen), in_shares(fine)
    yield cutter, frozenset()
    if shares:
        yield _Cutter(shared, dtype, frozen), shares
    needed = cutter.fewest(frozenset())
    optional = [s.name for s in fine.statements[:-1] if s.name not in needed and _computes(s)]
    operands = {name for s in fine.statements if s.value.depth for name in s.reads}
    yield cutter, frozenset(name for name in optional if name in cutter.constant)
    yield cutter, frozenset(name for name in optional if name in operands)
    yield cutter, frozenset(s.name for s in fine.statements if s.name in optional and s.value.depth)
    yield cutter, frozenset(name for name in optional if name in formula.shapes)
    yield from ((cutter, frozenset([name])) for name in optional[: 2 * MOST_FUSIONS] if name in operands)


def _computes(statement: Statement) -> bool:
    """A view is never worth a kernel."""
    return bool(statement.value.depth) or any(isinstance(part, Call) for part in walk(statement.value))


def _read_in_float32(stage: Stage) -> set[str]:
    """The tensors that a stage computes with, as opposed to those that it hands to a GEMM as they are."""
    if not stage.contraction or not stage.is_gemm:
        return {load.tensor for load in loads(stage.value)}
    computed = [operand.value for operand in (stage.contraction.x, stage.contraction.w) if operand.is_computed]
    return {load.tensor for load in loads(stage.contraction.epilogue, *computed)}


class _Cutter:
    def __init__(self, formula: Formula, dtype: str, frozen: frozenset[int]) -> None:
        self._formula, self._dtype = formula, dtype
        self._statements = {statement.name: statement for statement in formula.statements}
        self._inliners: dict[Stored, Inliner] = {}
        self.constant = {formula.inputs[at][0] for at in frozen}
        for statement in formula.statements[:-1]:
            if frozen and self.constant.issuperset(statement.reads):
                self.constant.add(statement.name)

    def stage(self, statement: Statement, stored: Stored) -> Stage:
        value = self._inliners.setdefault(stored, Inliner(self._formula, stored)).value(statement.name)
        names = [*dict.fromkeys(load.tensor for load in loads(value)), statement.name]
        tensors = (Tensor(name, self._formula.shapes[name], self._dtype, name in self.constant) for name in names)
        return Stage(tuple(tensors), statement.indices, value, self._dtype)

    def fewest(self, stored: Stored) -> Stored:
        """Going forward, stores what a statement reads only where computing it in place would be unsound."""
        for statement in self._formula.statements:
            while not self.stage(statement, stored).is_sound and (pending := self._pending(statement, stored)):
                enough = (name for name in pending if self.stage(statement, stored | {name}).is_sound)
                stored |= {next(enough, pending[0])}
        while twice := self._products_computed_twice(stored):
            stored |= {twice[-1]}
        return stored

    def fusion(self, stored: Stored) -> Fusion:
        """Tensors between kernels are float32, except those that only GEMMs read, and as whole operands.

        Tensor cores round their operands to the task's dtype anyway, so storing those narrow loses nothing more.
        """
        stages = [self.stage(statement, stored) for statement in self._kernels(stored)]
        wide = {name for stage in stages for name in _read_in_float32(stage) if name in stored}
        return tuple(
            replace(stage, tensors=tuple(replace(t, dtype="float32") if t.name in wide else t for t in stage.tensors))
            for stage in stages
        )

    def _kernels(self, stored: Stored) -> list[Statement]:
        return [s for s in self._formula.statements if s.name in stored or s is self._formula.output]

    def _pending(self, statement: Statement, stored: Stored) -> list[str]:
        """What it reads that could be stored, those with reductions first."""
        names = [name for name in statement.reads if name in self._statements and name not in stored]
        return sorted(names, key=lambda name: not self.stage(self._statements[name], stored).value.depth)

    def _products_computed_twice(self, stored: Stored) -> list[str]:
        users: dict[str, set[str]] = {statement.name: {statement.name} for statement in self._kernels(stored)}
        for statement in reversed(self._formula.statements):
            for name in statement.reads:
                if name not in stored:
                    users.setdefault(name, set()).update(users.get(statement.name, ()))
        repeated = [s for s in self._formula.statements if len(users.get(s.name, ())) > 1]
        return [s.name for s in repeated if self.stage(s, stored).has_large_gemm]
