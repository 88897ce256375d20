"""The version that records store with an operator's program. It changes whenever that program's code does."""

from collections.abc import Sequence
from functools import lru_cache

from costmodel.backends.registry import FAMILIES
from costmodel.kernels.lowering.fusion import fusions
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule
from costmodel.programs import chain
from costmodel.tasks.operators import Operator

CHAIN_VERSION = 12  # of a chain whose stages' families have the versions below
VERSIONS_AT_12 = {
    "outer": 2, "dot": 2, "winograd": 1, "rows": 1, "nest": 1,
    "mma": 1, "wgmma": 1, "simt": 1, "cuda_rows": 1, "cuda_nest": 1,
}  # fmt: skip


def code_version(task: Operator, schedules: Sequence[Schedule]) -> int:
    """The version of some schedules of one family, taken together."""
    family = schedules[0].family
    if family == chain.NAME:
        return _chain_version(task, schedules)
    return FAMILIES[family].version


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


@lru_cache(maxsize=4096)
def _widened_fusions(task: Operator) -> frozenset[int]:
    return frozenset(number for number, stages in enumerate(fusions(task)) if any(map(_has_wide_operand, stages)))


def _has_wide_operand(stage: Stage) -> bool:
    if stage.contraction is None:
        return False
    names = stage.contraction.x.tensors | stage.contraction.w.tensors
    return any(stage.tensor(name).dtype != stage.dtype for name in names)
