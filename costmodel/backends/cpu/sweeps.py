"""The `nest` and `rows` families: kernels that sweep their tensors once, with vectors along one index."""

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Scratch
from costmodel.backends.cpu import costs, sources
from costmodel.backends.cpu.blocking import useful_sizes
from costmodel.backends.cpu.sources import isa_column
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.codegen.sweeps import nest_function, reused_values, row_function
from costmodel.kernels.family import row_wise_of
from costmodel.kernels.lowering.loops import loads, stride
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import instructions, pass_instructions
from costmodel.tasks.affine import volume

UNROLLS = (1, 2, 4)
HEIGHTS = (4, 16, 64)
WIDTHS = (64, 512, 16384)
TILE_CYCLES = 20
TOTAL_CYCLES = 30  # to combine a row's lanes, and wait for what follows from that


def _thread_counts(device: Device, items: int) -> list[int]:
    return [count for count in sorted({1, device.units // 4, device.units} - {0}) if count <= items]


def _unrolls(columns: int, device: Device) -> list[int]:
    return useful_sizes(UNROLLS, ceil_div(columns, sources.ISAS[device.isas[0]].lanes))


class Nest:
    name, version, kind = "nest", 1, "cpu"
    knobs = ("isa", "axis", "unroll", "height", "width", "threads")
    compiled = knobs[:3]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        return [
            Schedule.of(
                self.name, isa=device.isas[0], axis=axis, unroll=unroll, height=height, width=width, threads=threads
            )
            for axis, nest in enumerate(stage.nests)
            for unroll in _unrolls(nest.column.extent, device)
            for height in useful_sizes(HEIGHTS, nest.row.extent)
            for width in useful_sizes(WIDTHS, nest.column.extent)
            for threads in _thread_counts(
                device, volume(nest.outer) * ceil_div(nest.row.extent, height) * ceil_div(nest.column.extent, width)
            )
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        frame, nest = Frame(stage, "c", schedule.fixed), stage.nests[schedule["axis"]]
        generated, knobs = nest_function(frame, nest, 1), [schedule[knob] for knob in ("height", "width", "threads")]
        problem, fixed = sources.problem(
            [volume(nest.outer), nest.row.extent, nest.column.extent, *knobs], schedule.fixed
        )
        source = sources.source(frame, generated, ["nest.c"], schedule["isa"], {"u": schedule["unroll"], **fixed})
        return Program.of(source, Launch((problem, *frame.arguments())))

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        lanes, unroll, axis = (
            isa_column(knobs["isa"], "lanes"),
            knobs["unroll"],
            np.minimum(knobs["axis"], len(stage.nests) - 1),
        )
        outer = volume(stage.nests[0].outer)
        rows, columns, strided = np.array([
            (n.row.extent, n.column.extent, sum(stride(x, n.column) not in (0, 1) for x in loads(n.value, n.place)))
            for n in stage.nests
        ])[axis].T  # fmt: skip
        per_vector = np.choose(axis, [instructions([n.value, n.place], n.column, lanes, unroll) for n in stage.nests])
        height, width = np.minimum(knobs["height"], rows), np.minimum(knobs["width"], columns)
        tiles = 1.0 * outer * ceil_div(rows, height) * ceil_div(columns, width)
        mine = ceil_div(tiles, knobs["threads"])
        share, padded = mine / tiles, round_up(columns, lanes * unroll)
        vectors = share * outer * rows * padded / lanes
        terms = max((volume(reduction.indices) for reduction in stage.reductions), default=0)
        cycles = np.maximum(per_vector / costs.INSTRUCTIONS_PER_CYCLE, terms * costs.FMA_LATENCY_CYCLES / unroll / 2)
        compute = vectors * cycles + mine * (TILE_CYCLES + height * (4 + 8 * (padded > columns)))
        # A strided access uses a cache line only as far as the tile's rows, or a reduction's vector, reach along it.
        run = np.where(strided, height, np.where(width < columns, width, 4096)) if terms < 64 else lanes * unroll
        loops = (
            Loop("parallel_rows", None, knobs["threads"], mine, tiles / (mine * knobs["threads"])),
            Loop("row_tiles", "parallel_rows", mine, height),
            Loop("column_tiles", "row_tiles", ceil_div(width, lanes * unroll), lanes * unroll, columns / padded),
            Loop("k_steps", "column_tiles", max(1, terms), 1),
        )
        facts = {"gathered": strided, "instructions": per_vector}
        return _plan(
            stage, knobs, device, share, compute, 4 * run, 4 * height * width * len(stage.tensors), loops, facts
        )


class Rows:
    name, version, kind = "rows", 1, "cpu"
    knobs = ("isa", "unroll", "keep", "threads")
    compiled = knobs[:3]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not (row_wise := stage.row_wise):
            return []
        return [
            Schedule.of(self.name, isa=device.isas[0], unroll=unroll, keep=keep, threads=threads)
            for unroll in _unrolls(row_wise.longest, device)
            for keep in range(1 + bool(reused_values(row_wise, loads_too=False)))
            for threads in _thread_counts(device, volume(row_wise.rows))
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        frame, row_wise, threads = Frame(stage, "c", schedule.fixed), row_wise_of(stage), schedule["threads"]
        kept, apart = reused_values(row_wise, loads_too=False) * schedule["keep"], round_up(row_wise.longest, 64) + 16
        generated = row_function(frame, row_wise, 1, kept)
        problem, fixed = sources.problem([volume(row_wise.rows), apart, len(kept) * apart, threads], schedule.fixed)
        source = sources.source(frame, generated, ["rows.c"], schedule["isa"], {"u": schedule["unroll"], **fixed})
        return Program.of(
            source, Launch((problem, Scratch("kept", 4 * len(kept) * apart * threads), *frame.arguments()))
        )

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        row_wise, lanes, unroll = row_wise_of(stage), isa_column(knobs["isa"], "lanes"), knobs["unroll"]
        rows, columns, kept = volume(row_wise.rows), row_wise.longest, reused_values(row_wise, loads_too=False)
        mine, cycles, total = ceil_div(rows, knobs["threads"]), 0.0, 0.0
        both = zip(
            row_wise.passes,
            pass_instructions(row_wise, [], lanes),
            pass_instructions(row_wise, kept, lanes),
            strict=True,
        )
        for sweep, again, once in both:
            count, waiting = np.where(knobs["keep"], once, again), costs.FMA_LATENCY_CYCLES * bool(sweep.kind) / unroll
            vectors, ragged = (
                round_up(sweep.column.extent, lanes * unroll) / lanes,
                sweep.column.extent % (lanes * unroll) > 0,
            )
            cycles += vectors * np.maximum((count + 2 / unroll) / costs.INSTRUCTIONS_PER_CYCLE, waiting)
            cycles, total = cycles + TOTAL_CYCLES * bool(sweep.kind) + 5 * unroll * ragged, total + count
        strided = sum(s.column in x.free and stride(x, s.column) != 1 for s in row_wise.passes for x in loads(s.value))
        loops = (
            Loop("parallel_rows", None, knobs["threads"], mine, rows / (mine * knobs["threads"])),
            Loop("row_tiles", "parallel_rows", mine, 1),
            Loop("k_blocks", "row_tiles", len(row_wise.passes), columns),
            Loop(
                "column_tiles",
                "k_blocks",
                ceil_div(columns, lanes * unroll),
                lanes * unroll,
                columns / round_up(columns, lanes * unroll),
            ),
        )
        row_bytes, facts = (
            4 * columns * (len(stage.tensors) + knobs["keep"]),
            {"gathered": strided, "instructions": total},
        )
        return _plan(
            stage, knobs, device, mine / rows, mine * cycles, 32 if strided else 16384, row_bytes, loops, facts
        )


def _plan(
    stage: Stage,
    knobs: Knobs,
    device: Device,
    share: Column,
    compute_cycles: Column,
    run_bytes: Column,
    tile_bytes: Column,
    loops: tuple[Loop, ...],
    facts: dict[str, Column],
) -> Plan:
    """`share` is the busiest thread's, of all the work."""
    written = share * stage.output.size_bytes
    read = share * stage.size_bytes - written
    compute_us, read_us, write_us = (
        cycles / device.clock_mhz
        for cycles in (compute_cycles, *(costs.far_cycles(size, run_bytes) for size in (read, written)))
    )
    return Plan(
        knobs=knobs,
        time_us=overlapped(compute_us, read_us + write_us) + costs.start_us(knobs),
        facts={
            "width_used": 1,
            "units_used": knobs["threads"] / device.units,
            "unit_fill": 1 / (share * knobs["threads"]),
            **facts,
        },
        loops=loops,
        storage=(
            Storage("x", read, device.l2_bytes),
            Storage("x_tile", tile_bytes, device.near_bytes),
            Storage("y", written, device.l2_bytes),
        ),
        operations=(
            Operation("stream", "row_tiles", {"x": read}, {"x_tile": read}, read_us),
            Operation("compute", "column_tiles", {"x_tile": read}, {}, compute_us),
            Operation("store", "column_tiles", {}, {"y": written}, write_us),
        ),
    )
