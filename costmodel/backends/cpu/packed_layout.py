"""How a schedule packs a GEMM's frozen operand, so that kernels for several shapes can share one packed copy."""

from dataclasses import dataclass, field

from costmodel.backends.cpu.isas import lanes_of
from costmodel.backends.cpu.panels import PanelOperands
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.loops import loads
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.schedule import Schedule
from costmodel.tasks.affine import Affine, Index, plain
from costmodel.tasks.formula import Load, Value, rewritten, substituted

PACKING_FAMILIES = ("outer", "gemv", "winograd")


@dataclass(frozen=True, kw_only=True)
class PackedLayout:
    """Schedules with equal layouts can read each other's `packed` scratch, if it was made from the same `tensors`."""

    operand: Access  # without the stage's own names: its indices and tensors are numbered
    panel_width: int
    dtype: str
    winograd_tile: int | None
    tensors: tuple[str, ...] = field(compare=False)  # the stage's names for them, in the order of their numbers


def stage_layout(stage: Stage, schedule: Schedule) -> PackedLayout | None:
    """None if the schedule packs nothing once and for all. Only the packed operand counts, so M does not."""
    if schedule.family not in PACKING_FAMILIES:
        return None
    swap = schedule.get("swap", 0)
    operand = gemm_of(stage).x if swap else gemm_of(stage).w
    tensors = tuple(dict.fromkeys(load.tensor for load in loads(operand.value)))
    if schedule.family == "winograd":
        is_kept = all(stage.tensor(name).frozen for name in tensors)
    else:
        is_kept = bool(PanelOperands.of(stage, swap).frozen_tensors)
    if not is_kept:
        return None
    return PackedLayout(
        operand=_numbered(operand.along_k, tensors),
        panel_width=schedule["nv"] * lanes_of(schedule["isa"]),
        dtype=stage.dtype,
        winograd_tile=schedule.get("tile"),
        tensors=tensors,
    )


def _numbered(access: Access, tensors: tuple[str, ...]) -> Access:
    """The same access, with its indices and tensors named by their positions."""
    groups = (access.batch, access.across, access.along)
    indices = [index for group in groups for index in group]
    numbered = {index: Index(str(number), index.extent) for number, index in enumerate(indices)}
    # An index of extent 1 is always 0, whatever stride it was given.
    replacements = {index: Affine() if index.extent == 1 else plain(new) for index, new in numbered.items()}

    def with_numbered_tensor(part: Value) -> Value:
        return Load(str(tensors.index(part.tensor)), part.subscripts) if isinstance(part, Load) else part

    value = rewritten(substituted(access.values[0], replacements), with_numbered_tensor)
    return Access((value,), *(tuple(numbered[index] for index in group) for group in groups))
