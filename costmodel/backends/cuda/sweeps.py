"""The `cuda_nest` and `cuda_rows` families: kernels that sweep their tensors once."""

import itertools
import struct
from collections.abc import Mapping, Sequence

import numpy as np

from collectors.device import Device
from collectors.program import Launch, Program, Source, Value
from costmodel.backends.cuda import costs
from costmodel.backends.cuda.grid import architecture
from costmodel.backends.cuda.products import prelude
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.codegen.sweeps import kept_values, nest_function, row_function
from costmodel.kernels.family import defines, device_code, row_wise_of
from costmodel.kernels.lowering.loops import loads, stride
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import instructions, pass_instructions
from costmodel.tasks.affine import volume

WIDTHS = (1, 2, 4, 8)
BLOCK_THREADS = (128, 256, 512)
ROW_THREADS = (8, 32, 64, 128, 256, 512, 1024)
MOST_KEPT_VALUES = 32  # of a row, in one thread's registers
MOST_BLOCKS = 2**20  # a block takes several turns beyond this
SECTOR_BYTES = 32
INDEX_INSTRUCTIONS = 40  # to find a thread's place
TOTAL_CYCLES = 150


def _widths(stage: Stage, columns: int) -> list[int]:
    return [width for width in WIDTHS if width * stage.item_bytes <= 16 and width <= columns]


class CudaNest:
    name, version, kind = "cuda_nest", 1, "cuda"
    knobs = compiled = ("axis", "unroll", "across", "down")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        return [
            Schedule.of(self.name, axis=axis, unroll=unroll, across=across, down=threads // across)
            for axis, nest in enumerate(stage.nests)
            for unroll, threads in itertools.product(_widths(stage, nest.column.extent), BLOCK_THREADS)
            for across in (2**power for power in range(threads.bit_length()))
            # A block may overhang along one axis, and along both only in its least form.
            if (
                across * unroll < 2 * nest.column.extent
                and threads // across < 2 * nest.row.extent
                and across >= min(8, nest.column.extent // unroll)
            )
            or across == min(threads, 1 << (ceil_div(nest.column.extent, unroll) - 1).bit_length())
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        frame, nest = Frame(stage, "cuda", schedule.fixed), stage.nests[schedule["axis"]]
        sizes = volume(nest.outer), nest.row.extent, nest.column.extent
        generated = nest_function(frame, nest, schedule["unroll"])
        return _program(frame, "nest", generated, sizes, _tiles(*sizes, schedule), {}, schedule, device)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        unroll, across, down, axis = (
            knobs["unroll"],
            knobs["across"],
            knobs["down"],
            np.minimum(knobs["axis"], len(stage.nests) - 1),
        )
        outer, terms = volume(stage.nests[0].outer), max((volume(r.indices) for r in stage.reductions), default=1)
        rows, columns, strided = np.array([
            (n.row.extent, n.column.extent, sum(stride(x, n.column) not in (0, 1) for x in loads(n.value, n.place)))
            for n in stage.nests
        ])[axis].T  # fmt: skip
        per_value = np.choose(axis, [instructions([n.value, n.place], n.column, 1, unroll) for n in stage.nests])
        blocks = 1.0 * _tiles(outer, rows, columns, knobs)
        run = np.where(strided, np.minimum(down, rows), np.minimum(across * unroll, columns))
        fill = outer * rows * columns / (blocks * across * down * unroll)
        return _plan(
            stage, knobs, device, blocks, fill, INDEX_INSTRUCTIONS + unroll * per_value, ceil_div(terms, 4), run, 1
        )


class CudaRows:
    name, version, kind = "cuda_rows", 1, "cuda"
    knobs = compiled = ("unroll", "across", "down", "items")

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not (row_wise := stage.row_wise):
            return []
        schedules, keeps = [], bool(kept_values(row_wise, loads_too=True))
        for unroll, across in itertools.product(_widths(stage, row_wise.longest), ROW_THREADS):
            items = 1 << (ceil_div(row_wise.longest, unroll * across) - 1).bit_length()
            if across == ROW_THREADS[0] or across * unroll < 2 * row_wise.longest:
                schedules += [
                    Schedule.of(self.name, unroll=unroll, across=across, down=down, items=held)
                    for down in sorted({max(1, threads // across) for threads in BLOCK_THREADS[:2]})
                    for held in (0, items)[: 1 + (keeps and items * unroll <= MOST_KEPT_VALUES // (1 + (across > 512)))]
                ]
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        frame, row_wise = Frame(stage, "cuda", schedule.fixed), row_wise_of(stage)
        kept, rows = kept_values(row_wise, loads_too=True) if schedule["items"] else [], volume(row_wise.rows)
        generated, blocks = row_function(frame, row_wise, schedule["unroll"], kept), ceil_div(rows, schedule["down"])
        return _program(frame, "rows", generated, [rows], blocks, {"items": schedule["items"]}, schedule, device)

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        row_wise, unroll, across, held = row_wise_of(stage), knobs["unroll"], knobs["across"], knobs["items"] > 0
        rows, columns, passes = volume(row_wise.rows), row_wise.longest, len(row_wise.passes)
        again, once = (
            sum(pass_instructions(row_wise, kept, 1)) for kept in ([], kept_values(row_wise, loads_too=True))
        )
        blocks, trips = 1.0 * ceil_div(rows, knobs["down"]), ceil_div(columns, unroll * across)
        fill = rows * columns / (blocks * knobs["down"] * round_up(columns, unroll * across))
        issued = INDEX_INSTRUCTIONS + trips * (unroll * np.where(held, once, again) + 4 * passes) + 12 * (passes - 1)
        waits = (
            np.where(held, 1, ceil_div(trips, 4) * (1 + (passes - 1) / 3))
            + (passes - 1) * TOTAL_CYCLES * (1 + (across > 32)) / costs.LOAD_LATENCY_CYCLES
        )
        strided = any(s.column in x.free and stride(x, s.column) != 1 for s in row_wise.passes for x in loads(s.value))
        run = 1 if strided else np.minimum(across * unroll, columns)
        return _plan(stage, knobs, device, blocks, fill, issued, waits, run, np.where(held, 1, max(1, passes - 1)))


def _tiles(outer: Column, rows: Column, columns: Column, knobs: Knobs) -> Column:
    return outer * ceil_div(rows, knobs["down"]) * ceil_div(columns, knobs["across"] * knobs["unroll"])


def _program(
    frame: Frame,
    file: str,
    generated: str,
    sizes: Sequence[int],
    blocks: int,
    knobs: Mapping[str, object],
    schedule: Schedule,
    device: Device,
) -> Program:
    knobs = {"across": schedule["across"], "down": schedule["down"], **knobs}
    knobs |= {"fixed": ", ".join(map(str, sizes))} if schedule.fixed else {}
    text = f"{defines(knobs)}{prelude(frame)}constexpr int U = {schedule['unroll']};\n"
    text += device_code(f"cuda/{file}.cuh") + generated + device_code(f"cuda/{file}.cu")
    launch = Launch(
        (Value(struct.pack(f"{len(sizes)}q", *sizes)), *frame.arguments()),
        grid=(min(blocks, MOST_BLOCKS),),
        block=(schedule["across"] * schedule["down"],),
    )
    return Program.of(Source("cuda", text, (architecture(device),)), launch)


def _plan(
    stage: Stage,
    knobs: Knobs,
    device: Device,
    blocks: Column,
    fill: Column,
    issued: Column,
    waits: Column,
    run: Column,
    reads: Column,
) -> Plan:
    """A thread issues so many instructions, and waits for memory so often. `run` values lie together."""
    threads, written = knobs["across"] * knobs["down"], float(stage.output.size_bytes)
    read, resident = (
        stage.size_bytes - written,
        np.clip(device.threads_per_unit // threads, 1, costs.MOST_RESIDENT_BLOCKS),
    )
    per_sm, waves = np.ceil(blocks / device.units), np.ceil(blocks / (resident * device.units))
    moved = (read * reads + written) * np.maximum(1, SECTOR_BYTES / (run * stage.item_bytes))
    us = {
        "compute": per_sm * threads * issued / costs.fma_lanes(device) / device.clock_mhz,
        "l2": moved / np.minimum(costs.L2_BYTES_PER_CYCLE, blocks * costs.SM_BYTES_PER_CYCLE) / device.clock_mhz,
        "latency": waves * waits * costs.LOAD_LATENCY_CYCLES / device.clock_mhz,
        "dram": stage.size_bytes / (1e3 * device.memory_gb_s * costs.DRAM_EFFICIENCY),
    }
    return Plan(
        knobs=knobs,
        time_us=costs.LAUNCH_US + overlapped(*us.values()),
        facts={
            "units_used": np.minimum(blocks, device.units) / device.units,
            "unit_fill": blocks / (per_sm * device.units),
            "blocks_per_unit": blocks / device.units,
            "resident": resident,
            "instructions": issued,
        },
        loops=(
            Loop("waves", None, waves, resident, blocks / (waves * resident * device.units)),
            Loop("row_tiles", "waves", knobs["down"], 1),
            Loop("column_tiles", "row_tiles", knobs["across"], knobs["unroll"], fill),
        ),
        storage=(Storage("x", read, device.l2_bytes, reads), Storage("y", written, device.l2_bytes)),
        operations=(
            Operation("fetch", None, {"x": read}, {"y": written}, us["dram"]),
            Operation("stream", "column_tiles", {"x": moved}, {}, us["l2"]),
            Operation("wait", "column_tiles", {"x": read}, {}, us["latency"]),
            Operation("compute", "column_tiles", {}, {"y": written}, us["compute"]),
        ),
    )
