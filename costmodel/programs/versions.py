"""The version that records store with an operator's program. It changes whenever that program's code does."""

from collections.abc import Collection, Sequence
from functools import lru_cache

from costmodel.backends.registry import FAMILIES
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.lowering.long_sums import is_long_for_nest, is_long_for_row
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule
from costmodel.programs import chain
from costmodel.tasks.operators import Operator

CHAIN_VERSION = 12  # of a chain whose stages' families have the versions below
VERSIONS_AT_12 = {
    "outer": 2, "dot": 2, "winograd": 1, "rows": 1, "nest": 1,
    "mma": 1, "wgmma": 1, "simt": 1, "cuda_rows": 1, "cuda_nest": 1,
}  # fmt: skip
# The sums that each family cascades, which its version 1 did not.
IS_CASCADED = {
    "rows": is_long_for_row,
    "cuda_rows": is_long_for_row,
    "nest": is_long_for_nest,
    "cuda_nest": is_long_for_nest,
}


def code_version(task: Operator, schedules: Sequence[Schedule]) -> int:
    """The version of some schedules of one family, taken together. It is one more where they have a long sum."""
    family = schedules[0].family
    version = _chain_version(task, schedules) if family == chain.NAME else FAMILIES[family].version
    return version + 1 if _has_long_sum(task, schedules) else version


def may_be_current(family: str, versions: Collection[int]) -> bool:
    """Whether today's programs of a family can have all these versions, so that a mix of them is no sign of age."""
    if family == chain.NAME:
        return min(versions, default=0) >= CHAIN_VERSION
    return family in IS_CASCADED and set(versions) <= {FAMILIES[family].version, FAMILIES[family].version + 1}


def _chain_version(task: Operator, schedules: Sequence[Schedule]) -> int:
    """A chain follows its own stages alone.

    Its version is 12, plus one for each version that a stage's family has gained since. It is one more for a 16-bit
    chain that computes a contraction's operand from a float32 tensor, because version 12 stored that tensor in 16 bits.
    """
    names = {value for schedule in schedules for knob, value in schedule.knobs if knob.endswith(".family")}
    gained = sum(family.version - VERSIONS_AT_12.get(name, 0) for name, family in FAMILIES.items() if name in names)
    if task.item_bytes == 2 and not _widened_fusions(task).isdisjoint(schedule["fusion"] for schedule in schedules):
        gained += 1
    return CHAIN_VERSION + gained


def _has_long_sum(task: Operator, schedules: Sequence[Schedule]) -> bool:
    """Whether a stage cascades a sum, or the task's fusions were numbered anew for a GEMM that is taken in shares."""
    family = schedules[0].family
    if family in IS_CASCADED:
        return (0, 1, family) in _cascading_stages(task)
    if family != chain.NAME:
        return False
    if any(stage.has_large_gemm and stage.is_too_long_for_gemm for stage in fusions(task)[0]):
        return True
    return any(
        schedule["fusion"] == fusion and schedule.get(f"{number}.family") == name
        for fusion, number, name in _cascading_stages(task)
        for schedule in schedules
    )


@lru_cache(maxsize=4096)
def _cascading_stages(task: Operator) -> list[tuple[int, int, str]]:
    """The fusion, the stage's number and the family, wherever that family would cascade a sum of that stage."""
    return [
        (fusion, number, name)
        for fusion, stages in enumerate(fusions(task))
        for number, stage in enumerate(stages, 1)
        for name, is_cascaded in IS_CASCADED.items()
        if any(map(is_cascaded, stage.reductions))
    ]


@lru_cache(maxsize=4096)
def _widened_fusions(task: Operator) -> frozenset[int]:
    return frozenset(number for number, stages in enumerate(fusions(task)) if any(map(_has_wide_operand, stages)))


def _has_wide_operand(stage: Stage) -> bool:
    if stage.contraction is None:
        return False
    names = stage.contraction.x.tensors | stage.contraction.w.tensors
    return any(stage.tensor(name).dtype != stage.dtype for name in names)
