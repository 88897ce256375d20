"""The `window` family: depthwise convolutions, with `mr` neighbouring outputs of a row in registers.

Vectors run along the channels. Each pixel and weight is loaded once for all those outputs, where `nest` loads both for
every term.
"""

from collectors.device import Device
from collectors.program import Launch, Program
from costmodel.backends.cpu import costs, sources, sweep
from costmodel.backends.cpu.isas import lanes_of
from costmodel.kernels.codegen.sliding import sliding_code
from costmodel.kernels.lowering.sliding import Sliding
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Plan, ceil_div, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import instructions
from costmodel.tasks.affine import volume
from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Constant, rewritten

BLOCK_COLUMNS = (4, 7)
TILE_BLOCKS = 16  # threads share a long row in tiles of so many blocks
TILE_CHANNELS = 2048
PIXEL_INSTRUCTIONS = 2  # to load a pixel's address, and then its channels


class Window:
    name = "window"
    version = 1
    kind = "cpu"
    compiled = ("isa", "mr")
    knobs = (*compiled, "threads")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        window = stage.sliding
        if not window:
            return []
        return [
            Schedule.of(self.name, isa=device.isas[0], mr=mr, threads=threads)
            for mr in BLOCK_COLUMNS
            if mr <= window.column.extent
            for threads in sweep.thread_counts(device, _tiles(window, mr))
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        window = stage.sliding
        if not window or window.column.extent < schedule["mr"]:
            raise TaskError("this family needs a depthwise convolution whose rows have at least mr outputs")
        code = sliding_code(stage, schedule.fixed)
        sizes = (volume(window.outer), window.column.extent, window.channel.extent)
        source, problem = sources.assemble(
            code,
            schedule,
            files=("nest.c",),
            knobs={"u": 1, "mr": schedule["mr"], "max_channels": TILE_CHANNELS},
            problem=(*sizes, TILE_BLOCKS * schedule["mr"], TILE_CHANNELS, schedule["threads"]),
        )
        return Program.of(source, Launch((problem, *code.arguments)))

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        window = stage.sliding
        assert window
        lanes = lanes_of(knobs["isa"])
        mr = knobs["mr"]
        threads = knobs["threads"]
        columns = window.column.extent
        channels = window.channel.extent
        tap_rows = volume(window.outer_taps)
        taps = window.tap.extent

        tiles = _tiles(window, mr)
        thread_tiles = ceil_div(tiles, threads)
        share = thread_tiles / tiles
        vectors = ceil_div(channels, lanes)
        blocks = share * volume(window.outer) * ceil_div(columns, mr) * vectors

        pixels = (mr - 1) * window.step + taps
        epilogue = rewritten(window.value, lambda part: Constant(0.0) if part is window.total else part)
        output_instructions = instructions([epilogue, window.place], window.channel, lanes)
        block_instructions = tap_rows * (mr * taps + taps + PIXEL_INSTRUCTIONS * pixels) + mr * output_instructions
        return sweep.plan_sweep(
            stage,
            knobs,
            device,
            share=share,
            compute_cycles=blocks * block_instructions / costs.INSTRUCTIONS_PER_CYCLE,
            run_bytes=sweep.LONG_RUN_BYTES,
            tile_bytes=stage.item_bytes * channels * (tap_rows * (pixels + taps) + mr),
            loops=(
                Loop("parallel_rows", None, threads, thread_tiles, fill=tiles / (thread_tiles * threads)),
                Loop("row_tiles", "parallel_rows", ceil_div(columns, mr), mr, fill=columns / round_up(columns, mr)),
                Loop("column_tiles", "row_tiles", vectors, lanes, fill=channels / (vectors * lanes)),
                Loop("k_steps", "column_tiles", tap_rows, taps),
            ),
            facts={"gathered": 0, "instructions": block_instructions / mr},
        )


def _tiles(window: Sliding, mr: Column) -> Column:
    across = ceil_div(window.channel.extent, TILE_CHANNELS)
    return volume(window.outer) * ceil_div(window.column.extent, TILE_BLOCKS * mr) * across
