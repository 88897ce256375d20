"""The `dot` family: micro-kernels of dot products, with nothing transposed."""

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.kernels.cpu import blocking, costs
from costmodel.kernels.cpu.blocking import ISAS, Blocking, balanced, copy_stride, isa_column, share, useful_sizes
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Operator

# (rows of x, rows of w). A narrower form than the CPU's best gets only the first.
TILES = {16: ((3, 4), (2, 4), (1, 8), (1, 4)), 32: ((4, 6), (4, 4), (2, 8), (1, 8))}
ROW_BLOCKS = (12, 36, 108)
DEPTH_BLOCKS = (512, 2048, 8192)
TOTAL_CYCLES = 5  # to add up a vector's lanes and store the result


class Dot:
    name, version = "dot", 1
    knobs = ("isa", "mr", "nr", "mc", "kc", "pack", "threads", "column_threads")

    def space(self, task: Operator, device: Device) -> list[Schedule]:
        if device.kind != "cpu" or task.dtype != "float32":
            return []
        m, n, k = task.mnk
        return [
            Schedule.of(
                self.name, isa=isa, mr=mr, nr=nr, mc=mc, kc=kc, pack=pack, threads=threads, column_threads=across
            )
            for isa in device.isas
            for mr, nr in TILES[ISAS[isa].registers][: None if isa == device.isas[0] else 1]
            for threads, across in blocking.thread_grids(device, ceil_div(m, mr), ceil_div(n, nr))
            for mc in useful_sizes(ROW_BLOCKS, ceil_div(m, threads // across))
            for kc in useful_sizes(DEPTH_BLOCKS, k)
            for pack in (0, 1)
        ]

    def program(self, task: Operator, schedule: Schedule, device: Device) -> Program:
        source = blocking.source("dot.c", schedule["isa"], mr=schedule["mr"], nr=schedule["nr"])
        return Program(source, blocking.launch(task, self._blocking(task, schedule), schedule["pack"]))

    def plan(self, task: Operator, knobs: Knobs, device: Device) -> Plan:
        blocks, k, clock = self._blocking(task, knobs), float(task.mnk[2]), device.clock_mhz
        lanes, mr, nr = isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["nr"]
        rows, columns = blocks.rows * 1.0, round_up(blocks.columns, nr) * 1.0
        row_blocks, k_blocks = ceil_div(blocks.rows, blocks.mc), blocks.k_blocks(task)
        block_bytes, strip_bytes = 4 * np.minimum(blocks.mc, rows) * blocks.kc, 4 * nr * blocks.kc

        whole_tiles, single_rows = blocks.rows // mr, blocks.rows % mr
        fma = (columns / nr * k / lanes) * (
            whole_tiles * costs.step_cycles(mr * nr, mr + nr, knobs, device)
            + single_rows * costs.step_cycles(nr, 1 + nr, knobs, device)
        )
        streamed, stored = 4 * columns * k * row_blocks, 4 * rows * columns
        x_reads, w_reads = stored / nr * k, 4 * columns * k * (whole_tiles + single_rows)
        reread = x_reads * costs.spilled(block_bytes + strip_bytes, device.near_bytes) * (
            1 + costs.spilled(block_bytes, device.l2_bytes)
        ) + w_reads * costs.spilled(strip_bytes + 4 * mr * blocks.kc, device.near_bytes)
        copied = 4 * rows * k * np.maximum(knobs["pack"], costs.gathered_share(task, blocks))
        cycles = {
            "copy": 2 * copied / costs.L2_BYTES_PER_CYCLE + costs.far_cycles(4 * rows * k, 4 * blocks.kc) / 2,
            "stream": costs.far_cycles(streamed, 4 * blocks.kc),
            "reread": reread / costs.L2_BYTES_PER_CYCLE,
            "multiply": fma,
            "reduce": rows * columns * (k_blocks * TOTAL_CYCLES + 3 * (blocks.span % lanes) * k / blocks.span),
            "store": stored / costs.FAR_BYTES_PER_CYCLE,
        }
        us = {name: count / clock for name, count in cycles.items()}
        serial_us = us["copy"] + us["reduce"] + us["store"] + costs.start_us(knobs)
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"], us["reread"]) + serial_us,
            facts=costs.shared_facts(task, knobs, blocks, device),
            loops=(
                *blocks.thread_loops(),
                Loop("row_blocks", "parallel_columns", row_blocks, blocks.mc),
                Loop("k_blocks", "row_blocks", k_blocks, blocks.kc),
                Loop("column_tiles", "k_blocks", columns / nr, nr, blocks.columns / columns),
                Loop("row_tiles", "column_tiles", blocks.mc / mr, mr, rows / mr / (whole_tiles + single_rows)),
                Loop("k_steps", "row_tiles", blocks.kc / lanes, lanes),
            ),
            storage=(
                Storage("x", 4 * rows * k, device.l2_bytes),
                Storage("w", 4 * columns * k, device.l2_bytes, row_blocks),
                Storage("x_tile", block_bytes, device.near_bytes, columns / nr),
                Storage("w_tile", strip_bytes, device.near_bytes, blocks.mc / mr),
                Storage(
                    "sums", 4 * lanes * mr * nr, 4 * lanes * isa_column(knobs["isa"], "registers"), blocks.kc / lanes
                ),
                Storage("y", stored, device.l2_bytes, k_blocks),
            ),
            operations=(
                Operation("copy", "k_blocks", {"x": copied}, {"x_tile": copied}, us["copy"]),
                Operation("stream", "column_tiles", {"w": streamed}, {"w_tile": streamed}, us["stream"]),
                Operation("reread", "k_steps", {"x_tile": reread}, {}, us["reread"]),
                Operation(
                    "multiply", "k_steps", {"x_tile": x_reads, "w_tile": w_reads}, {"sums": stored}, us["multiply"]
                ),
                Operation("reduce", "row_tiles", {"sums": stored * k_blocks}, {}, us["reduce"]),
                Operation("store", "row_tiles", {"sums": stored}, {"y": stored * k_blocks}, us["store"]),
            ),
        )

    def _blocking(self, task: Operator, knobs: Knobs) -> Blocking:
        m, n, _ = task.mnk
        across = knobs["column_threads"]
        down = knobs["threads"] // across
        rows, columns = share(m, knobs["mr"], down), share(n, knobs["nr"], across)
        mc, (kc, span) = balanced(rows, knobs["mc"], knobs["mr"]), blocking.depth_blocks(task, knobs["kc"])
        return Blocking(
            row_parts=down, column_parts=across, rows=rows, columns=columns, mc=mc, nc=columns, kc=kc, span=span,
            scratch_values=mc * copy_stride(kc),
        )  # fmt: skip
