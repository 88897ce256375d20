"""Replays Ansor's transform steps, which name stages and loops by position."""

import math
from typing import Any

from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Knobs
from costmodel.programs.tvm_replay.nest import TvmStage, as_extent, check_position

# By the values of TVM's IteratorAnnotation: blocks and threads along x, y and z, and last tensorize.
ANNOTATIONS = (
    "", "unroll", "vector", "parallel", "vthread", "block", "thread", "block", "thread", "block", "thread", "",
)  # fmt: skip


def replay(steps: list[Any], decisions: Knobs) -> list[TvmStage]:
    """The stages that the steps leave. Where a step holds a knob's name, `decisions` has its values."""
    stages: list[TvmStage] = []
    splits: dict[int, list[Column]] = {}  # by the number of the step: the extent, then the factors

    def stage_at(position: int) -> TvmStage:
        check_position(position)
        while len(stages) <= position:
            stages.append(TvmStage())
        return stages[position]

    for number, (kind, position, *arguments) in enumerate(steps):
        stage = stage_at(position)
        match [kind, *arguments]:
            case ["SP", loop_position, extent_knob, factor_knobs, *inner_to_outer]:  # split
                splits[number] = [as_extent(decisions.get(knob, 1)) for knob in (extent_knob, *factor_knobs)]
                loop = stage.loop(loop_position)
                loop.extent, *factors = splits[number]
                parts = stage.split(loop, [*factors, None] if inner_to_outer == [0] else [None, *factors])
                stage.tilings.append([part.extent for part in parts])
            case ["FSP", loop_position, source_step, count]:  # split as an earlier step did, on `count` levels
                loop = stage.loop(loop_position)
                loop.extent, *factors = splits[source_step]
                stage.split(loop, [None, *factors[: count - 1], math.prod(factors[count - 1 :])])
            case ["FFSP", loop_position, source_steps, level, is_inner]:  # split by one level of several earlier steps
                factor = math.prod(splits[step][1 + level] for step in source_steps)
                stage.split(stage.loop(loop_position), [None, factor] if is_inner else [factor, None])
            case ["FU", [_, *_] as loop_positions]:  # fuse
                stage.fuse([stage.loop(each) for each in loop_positions])
            case ["RE", loop_positions]:  # reorder
                stage.reorder([stage.loop(each) for each in loop_positions])
            case ["AN", loop_position, annotation]:  # annotate
                stage.loop(loop_position).annotation = ANNOTATIONS[annotation]
            case ["PR", _, unroll_knob] if unroll_knob in decisions:  # pragma
                stage.unroll = decisions[unroll_knob]
            case ["CA", host_position, loop_knob]:  # compute at
                stage.host = stage_at(host_position)
                stage.depth = decisions[loop_knob] + 1
            case ["CI" | "CR"]:  # compute inline, or at the root
                stage.host = None
                stage.inlined = kind == "CI"
            case ["CHR", scope, _]:  # cache read
                stages.insert(position + 1, TvmStage(scope=scope))
            case ["CHW", scope]:  # cache write
                stages.insert(position, TvmStage(scope=scope))
            case ["RF", *_]:  # rfactor: partial sums take over the work, and the stage starts afresh as their total
                stages[position : position + 1] = [TvmStage(), TvmStage()]
    return stages
