"""Replays MetaSchedule's instructions, which name blocks, loops and samples by variable."""

from typing import Any

from costmodel.kernels.plan import Column
from costmodel.kernels.schedule import Knobs
from costmodel.programs.tvm_replay.nest import TvmLoop, TvmStage, as_extent, check_position

ANNOTATION_OF_AXIS = {"blockIdx": "block", "threadIdx": "thread", "vthread": "vthread"}
ANNOTATION_OF_INSTRUCTION = {"Parallel": "parallel", "Vectorize": "vector", "Unroll": "unroll"}


def replay(instructions: list[Any], decisions: Knobs) -> list[TvmStage]:
    """The stages that the instructions leave. Where one holds a knob's name, `decisions` has its values."""
    interpreter = _Interpreter(decisions)
    for kind, inputs, attributes, outputs in instructions:
        interpreter.run(kind, inputs, attributes, list(outputs))
    stages = list(dict.fromkeys(interpreter.blocks.values()))
    for stage in stages:
        stage.unroll = interpreter.unroll
    return stages


class _Interpreter:
    """Holds what each of a trace's variables stands for."""

    def __init__(self, decisions: Knobs) -> None:
        self.decisions = decisions
        self.values = dict(decisions)
        self.blocks: dict[str, TvmStage] = {}
        self.loops: dict[str, tuple[TvmStage, TvmLoop]] = {}
        self.unroll: Column = None  # a trace sets it once, for all its blocks
        self.named_blocks: dict[str, TvmStage] = {}  # by their names in the module
        # Those that an instruction such as GetChildBlocks gave. Only the module knows which blocks they are.
        self.unknown_blocks: set[TvmStage] = set()

    def run(self, kind: str, inputs: list[Any], attributes: list[Any], outputs: list[str]) -> None:
        stage, loop = self._first_loop(inputs)
        match kind:
            case "GetBlock" | "GetSBlock":
                self.blocks[outputs[0]] = self.named_blocks.setdefault(attributes[0], TvmStage())
            case "CacheRead" | "CacheWrite":
                self.blocks[outputs[0]] = TvmStage(scope=attributes[1].partition(".")[0])
            case "GetLoops":
                self._get_loops(inputs[0], outputs)
            case "SamplePerfectTile":
                for variable, knob in zip(outputs, attributes, strict=True):
                    self.values[variable] = self.decisions[knob]
                stage.tilings.append([as_extent(self.values[variable]) for variable in outputs])
            case "SampleCategorical" | "SampleComputeLocation":
                self.values[outputs[0]] = self.decisions.get(attributes[0], 0)
            case "Split":
                factors = [as_extent(self.values[name]) if name in self.values else None for name in inputs[1:]]
                self._name_loops(outputs, stage, stage.split(loop, factors))
            case "Fuse":
                self._name_loops(outputs, stage, [stage.fuse(self._loops_named(inputs))])
            case "AddUnitLoop":  # to a block, or around a loop
                stage = self.blocks.get(inputs[0], stage)
                stage.loops.insert(0, TvmLoop(1.0))
                self._name_loops(outputs, stage, stage.loops[:1])
            case "Reorder":
                stage.reorder(self._loops_named(inputs))
            case "Bind":
                loop.annotation = ANNOTATION_OF_AXIS[attributes[0].partition(".")[0]]
            case "Parallel" | "Vectorize" | "Unroll":
                loop.annotation = ANNOTATION_OF_INSTRUCTION[kind]
            case "ComputeAt" | "ReverseComputeAt" if inputs[1] in self.loops:
                host, host_loop = self.loops[inputs[1]]
                self.blocks[inputs[0]].host = host
                self.blocks[inputs[0]].depth = host.loops.index(host_loop) + 1
            case "ComputeInline" | "ReverseComputeInline":
                self.blocks[inputs[0]].inlined = True
            case "Annotate" if attributes[0].startswith("meta_schedule.unroll_"):
                self.unroll = self.values[inputs[1]]
            case "Annotate" if attributes[0] == "software_pipeline_stage":
                stage.pipeline_stages = 1 + max(inputs[1])
            case _:
                for variable in outputs:
                    self.blocks[variable] = TvmStage()
                    self.unknown_blocks.add(self.blocks[variable])

    def _first_loop(self, inputs: list[Any]) -> tuple[TvmStage, TvmLoop]:
        """The loop that an instruction acts on, with its stage. If it names no known loop, both are throw-aways."""
        if inputs and inputs[0] in self.loops:
            return self.loops[inputs[0]]
        return TvmStage(), TvmLoop()

    def _get_loops(self, block: str, variables: list[str]) -> None:
        stage = self.blocks[block]
        if stage in self.unknown_blocks and not stage.loops:
            stage = self._tiled_block(loop_count=len(variables)) or stage
            self.blocks[block] = stage
        check_position(len(variables))
        # The loops that a block has gained from its host stand first.
        while len(stage.loops) < len(variables):
            stage.loops.insert(0, TvmLoop())
        self._name_loops(variables, stage, stage.loops[len(stage.loops) - len(variables) :])

    def _tiled_block(self, loop_count: int) -> TvmStage | None:
        """An unknown block is taken for a tiled one that has as many loops."""
        for stage in self.named_blocks.values():
            if stage.tilings and len(stage.loops) == loop_count:
                return stage
        return None

    def _loops_named(self, variables: list[str]) -> list[TvmLoop]:
        return [self.loops[variable][1] for variable in variables]

    def _name_loops(self, variables: list[str], stage: TvmStage, loops: list[TvmLoop]) -> None:
        for variable, loop in zip(variables, loops, strict=False):
            self.loops[variable] = (stage, loop)
