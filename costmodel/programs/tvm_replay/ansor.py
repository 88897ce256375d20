"""Replays Ansor's transform steps, which name stages and loops by position."""

import math
from typing import Any

from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Knobs
from costmodel.programs.tvm_replay.nest import Stage, as_extent, checked

# By IteratorAnnotation.
MARKS = ("", "unroll", "vector", "parallel", "vthread", "block", "thread", "block", "thread", "block", "thread", "")


def replay(steps: list[Any], decisions: Knobs) -> list[Stage]:
    stages: list[Stage] = []
    splits: dict[int, list[Column]] = {}  # by step: the extent, then the inner factors

    def stage_at(position: int) -> Stage:
        stages.extend(Stage() for _ in range(len(stages), checked(position) + 1))
        return stages[position]

    for number, (kind, position, *arguments) in enumerate(steps):
        stage = stage_at(position)
        match [kind, *arguments]:
            case ["SP", at, extent, names, *rest]:
                loop = stage.loop(at)
                loop.extent, *factors = splits[number] = [as_extent(decisions.get(n, 1)) for n in (extent, *names)]
                parts = stage.split(loop, [*factors, None] if rest == [0] else [None, *factors])
                stage.tilings.append([part.extent for part in parts])
            case ["FSP", at, source, count]:
                loop = stage.loop(at)
                loop.extent, *factors = splits[source]
                stage.split(loop, [None, *factors[: count - 1], math.prod(factors[count - 1 :])])
            case ["FFSP", at, sources, level, inner]:
                factor = math.prod(splits[source][1 + level] for source in sources)
                stage.split(stage.loop(at), [None, factor] if inner else [factor, None])
            case ["FU", [_, *_] as positions]:
                stage.fuse([stage.loop(at) for at in positions])
            case ["RE", positions]:
                stage.reorder([stage.loop(at) for at in positions])
            case ["AN", at, annotation]:
                stage.loop(at).mark = MARKS[annotation]
            case ["PR", _, name] if name in decisions:
                stage.unroll = decisions[name]
            case ["CA", host, name]:
                stage.host, stage.depth = stage_at(host), decisions[name] + 1
            case ["CI" | "CR"]:
                stage.host, stage.inlined = None, kind == "CI"
            case ["CHR", scope, _]:
                stages.insert(position + 1, Stage(scope=scope))
            case ["CHW", scope]:
                stages.insert(position, Stage(scope=scope))
            case ["RF", *_]:
                # The partial sums take over the work, and the stage starts afresh as their total.
                stages[position : position + 1] = Stage(), Stage()
    return stages
