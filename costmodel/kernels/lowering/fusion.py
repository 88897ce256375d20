"""The ways to cut a formula into kernels. Dependences say which are sound, and a cost model picks among those."""

from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache

from costmodel.kernels.lowering.inliner import Inliner
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.lowering.splitter import in_two_levels, separated
from costmodel.kernels.lowering.stage import Stage, Tensor
from costmodel.tasks.formula import Call, Formula, Statement, walk
from costmodel.tasks.operators import Operator

MAX_FUSIONS = 8
MAX_SINGLE_OPERANDS = 16  # of the statements that are each tried as the only one stored by choice

Fusion = tuple[Stage, ...]
Stored = frozenset[str]  # the statements whose tensors are written to memory; all others are inlined


def fusions(task: Operator) -> tuple[Fusion, ...]:
    """The task's fusions, the most fused first. Records name a fusion by its position here."""
    return _fusions(task.formula, task.dtype or "float32", task.frozen)


def fuses_whole(formula: Formula) -> Stage | None:
    """The formula as one kernel, if that is sound."""
    stage = _Partitioner(formula, "float32", frozenset()).stage(formula.output, frozenset())
    return stage if stage.is_sound else None


@lru_cache(maxsize=4096)
def _fusions(formula: Formula, dtype: str, frozen: frozenset[int]) -> tuple[Fusion, ...]:
    found: dict[Fusion, None] = {}
    for partitioner, chosen in dict.fromkeys(_choices(formula, dtype, frozen)):
        found.setdefault(partitioner.fusion(partitioner.completed(chosen)))
        if len(found) == MAX_FUSIONS:
            break
    return tuple(found)


def _choices(formula: Formula, dtype: str, frozen: frozenset[int]) -> Iterator[tuple["_Partitioner", Stored]]:
    """What each fusion stores by choice. It may have to store more."""
    fine = separated(formula)
    partitioner = _Partitioner(fine, dtype, frozen)
    yield partitioner, frozenset()

    two_level_formula, shares = in_two_levels(fine, dtype)
    if shares:
        yield _Partitioner(two_level_formula, dtype, frozen), shares

    required = partitioner.completed(frozenset())
    optional = [
        statement.name for statement in fine.statements[:-1] if statement.name not in required and _computes(statement)
    ]
    reductions = [statement for statement in fine.statements if statement.value.depth]
    operands = {name for statement in reductions for name in statement.reads}
    results = {statement.name for statement in reductions}
    named_by_user = formula.shapes.keys()
    for names in (partitioner.frozen_tensors, operands, results, named_by_user):
        yield partitioner, frozenset(optional).intersection(names)
    for name in optional[:MAX_SINGLE_OPERANDS]:
        if name in operands:
            yield partitioner, frozenset([name])


def _computes(statement: Statement) -> bool:
    """Whether it is more than a view, which is never worth a kernel."""
    return statement.value.depth > 0 or any(isinstance(part, Call) for part in walk(statement.value))


def _read_in_float32(stage: Stage) -> set[str]:
    """The tensors that a stage computes with, as opposed to those that it hands to a GEMM as they are."""
    if not stage.contraction or not stage.is_gemm:
        return {load.tensor for load in loads(stage.value)}
    computed = [operand.value for operand in (stage.contraction.x, stage.contraction.w) if operand.is_computed]
    return {load.tensor for load in loads(stage.contraction.epilogue, *computed)}


class _Partitioner:
    """Turns a formula into stages, given the statements to store."""

    def __init__(self, formula: Formula, dtype: str, frozen: frozenset[int]) -> None:
        self._formula = formula
        self._dtype = dtype
        self._statements = {statement.name: statement for statement in formula.statements}
        self._inliners: dict[Stored, Inliner] = {}
        self.frozen_tensors = {formula.inputs[position][0] for position in frozen}
        for statement in formula.statements[:-1]:
            if frozen and self.frozen_tensors.issuperset(statement.reads):
                self.frozen_tensors.add(statement.name)

    def stage(self, statement: Statement, stored: Stored) -> Stage:
        if stored not in self._inliners:
            self._inliners[stored] = Inliner(self._formula, stored)
        value = self._inliners[stored].value(statement.name)
        names = [*dict.fromkeys(load.tensor for load in loads(value)), statement.name]
        tensors = (Tensor(name, self._formula.shapes[name], self._dtype, name in self.frozen_tensors) for name in names)
        return Stage(tuple(tensors), statement.indices, value, self._dtype)

    def completed(self, stored: Stored) -> Stored:
        """Adds what must be stored too: going forward, only what it would be unsound to compute in place."""
        for statement in self._formula.statements:
            while not self.stage(statement, stored).is_sound and (candidates := self._storable(statement, stored)):
                sufficient = (name for name in candidates if self.stage(statement, stored | {name}).is_sound)
                stored |= {next(sufficient, candidates[0])}
        while repeated := self._repeated_gemms(stored):
            stored |= {repeated[-1]}
        return stored

    def fusion(self, stored: Stored) -> Fusion:
        """Tensors between kernels are float32, except those that only GEMMs read, and as whole operands.

        Tensor cores round their operands to the task's dtype anyway, so storing those narrow loses nothing more.
        """
        stages = [self.stage(statement, stored) for statement in self._kernels(stored)]
        wide = {name for stage in stages for name in _read_in_float32(stage) if name in stored}

        def widened(tensor: Tensor) -> Tensor:
            return replace(tensor, dtype="float32") if tensor.name in wide else tensor

        return tuple(replace(stage, tensors=tuple(map(widened, stage.tensors))) for stage in stages)

    def _kernels(self, stored: Stored) -> list[Statement]:
        *others, output = self._formula.statements
        return [*(statement for statement in others if statement.name in stored), output]

    def _storable(self, statement: Statement, stored: Stored) -> list[str]:
        """What the statement reads that could still be stored, those with reductions first."""
        names = [name for name in statement.reads if name in self._statements and name not in stored]
        return sorted(names, key=lambda name: not self.stage(self._statements[name], stored).value.depth)

    def _repeated_gemms(self, stored: Stored) -> list[str]:
        """The statements with a large GEMM that are inlined into more than one kernel."""
        kernels_of: dict[str, set[str]] = {name: set() for name in self._formula.shapes}
        for statement in self._kernels(stored):
            kernels_of[statement.name].add(statement.name)
        for statement in reversed(self._formula.statements):
            for name in statement.reads:
                if name not in stored:
                    kernels_of[name] |= kernels_of[statement.name]
        return [
            statement.name
            for statement in self._formula.statements
            if len(kernels_of[statement.name]) > 1 and self.stage(statement, stored).has_large_gemm
        ]
