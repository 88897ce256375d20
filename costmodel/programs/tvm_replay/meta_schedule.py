"""Replays MetaSchedule's instructions, which name blocks, loops and samples by variable."""

from typing import Any

from costmodel.kernels.schedule import Knobs
from costmodel.programs.tvm_replay.nest import NestLoop, Stage, as_extent, checked

MARK_OF_AXIS = {"blockIdx": "block", "threadIdx": "thread", "vthread": "vthread"}
MARK_OF_INSTRUCTION = {"Parallel": "parallel", "Vectorize": "vector", "Unroll": "unroll"}


def replay(instructions: list[Any], decisions: Knobs) -> list[Stage]:
    named: dict[str, Stage] = {}
    unnamed: set[Stage] = set()
    blocks: dict[str, Stage] = {}
    loops: dict[str, tuple[Stage, NestLoop]] = {}
    values, unroll = dict(decisions), None
    for kind, inputs, attributes, outputs in instructions:
        made: list[NestLoop] = []
        stage, loop = loops.get(inputs[0] if inputs else "", (Stage(), NestLoop()))
        match kind:
            case "GetBlock" | "GetSBlock":
                blocks[outputs[0]] = named.setdefault(attributes[0], Stage())
            case "CacheRead" | "CacheWrite":
                blocks[outputs[0]] = Stage(scope=attributes[1].partition(".")[0])
            case "GetLoops":
                stage = blocks[inputs[0]]
                if stage in unnamed and not stage.loops:  # it is the tiled block, if it has as many loops
                    alike = (other for other in named.values() if other.tilings and len(other.loops) == len(outputs))
                    stage = blocks[inputs[0]] = next(alike, stage)
                # The loops that a block has gained from its host stand first.
                stage.loops[:0] = [NestLoop() for _ in range(len(stage.loops), checked(len(outputs)))]
                made = stage.loops[len(stage.loops) - len(outputs) :]
            case "SamplePerfectTile":
                values |= {name: decisions[knob] for name, knob in zip(outputs, attributes, strict=True)}
                stage.tilings.append([as_extent(values[name]) for name in outputs])
            case "SampleCategorical" | "SampleComputeLocation":
                values[outputs[0]] = decisions.get(attributes[0], 0)
            case "Split":
                made = stage.split(loop, [as_extent(values[name]) if name in values else None for name in inputs[1:]])
            case "Fuse":
                made = [stage.fuse([loops[name][1] for name in inputs])]
            case "AddUnitLoop":
                stage = blocks.get(inputs[0]) or stage
                stage.loops.insert(0, NestLoop(1.0))
                made = stage.loops[:1]
            case "Reorder":
                stage.reorder([loops[name][1] for name in inputs])
            case "Bind":
                loop.mark = MARK_OF_AXIS[attributes[0].partition(".")[0]]
            case "Parallel" | "Vectorize" | "Unroll":
                loop.mark = MARK_OF_INSTRUCTION[kind]
            case "ComputeAt" | "ReverseComputeAt" if inputs[1] in loops:
                host, place = loops[inputs[1]]
                blocks[inputs[0]].host, blocks[inputs[0]].depth = host, host.loops.index(place) + 1
            case "ComputeInline" | "ReverseComputeInline":
                blocks[inputs[0]].inlined = True
            case "Annotate" if attributes[0].startswith("meta_schedule.unroll_"):
                unroll = values[inputs[1]]
            case "Annotate" if attributes[0] == "software_pipeline_stage":
                stage.pipeline = 1 + max(inputs[1])
            case _:
                blocks |= {name: Stage() for name in outputs}  # which blocks they are, only the module knows
                unnamed.update(blocks[name] for name in outputs)
        loops |= {name: (stage, loop) for name, loop in zip(outputs, made, strict=False)}
    stages = list(dict.fromkeys(blocks.values()))
    for stage in stages:
        stage.unroll = unroll
    return stages
