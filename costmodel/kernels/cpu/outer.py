"""The `outer` family: packed panels and outer-product micro-kernels."""

import itertools

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.kernels.cpu import blocking, costs
from costmodel.kernels.cpu.blocking import ISAS, Blocking, balanced, copy_stride, isa_column, share, useful_sizes
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.tasks.operators import Operator

# (rows, vectors) whose sums and operands fit the registers. A narrower form than the CPU's best gets only the first.
TILES = {16: ((6, 2), (4, 3), (4, 2), (8, 1)), 32: ((6, 4), (8, 3), (12, 2), (8, 2))}
ROW_BLOCKS = (192, 1536)
COLUMN_BLOCKS = (48, 96, 192, 384)
DEPTH_BLOCKS = (128, 256, 512, 1024)
PACK_CYCLES = 0.5  # to transpose a value
TILE_CYCLES = 40  # to enter and leave a micro-kernel


class Outer:
    name, version = "outer", 1
    knobs = ("isa", "swap", "mr", "nv", "mc", "nc", "kc", "pack", "threads", "column_threads")

    def space(self, task: Operator, device: Device) -> list[Schedule]:
        if device.kind != "cpu" or task.dtype != "float32":
            return []
        m, n, k = task.mnk
        schedules = []
        for isa, swap in itertools.product(device.isas, (0, 1)):
            rows, columns = (n, m) if swap else (m, n)
            widest, lanes = isa == device.isas[0], ISAS[isa].lanes
            for mr, nv in TILES[ISAS[isa].registers][: None if widest else 1]:
                for threads, across in blocking.thread_grids(device, ceil_div(rows, mr), ceil_div(columns, lanes)):
                    schedules += [
                        Schedule.of(
                            self.name, isa=isa, swap=swap, mr=mr, nv=nv, mc=mc, nc=nc, kc=kc, pack=pack,
                            threads=threads, column_threads=across,
                        )
                        for mc in useful_sizes(ROW_BLOCKS[0 if widest else 1 :], ceil_div(rows, threads // across))
                        for nc in useful_sizes(COLUMN_BLOCKS[0 if widest else 1 :], ceil_div(columns, across))
                        for kc in useful_sizes(DEPTH_BLOCKS[:: 1 if widest else 2], k)
                        for pack in (0, 1)[: 2 if widest else 1]
                    ]  # fmt: skip
        return schedules

    def program(self, task: Operator, schedule: Schedule, device: Device) -> Program:
        source = blocking.source(
            "outer.c", schedule["isa"], mr=schedule["mr"], nv=schedule["nv"], swap=schedule["swap"]
        )
        return Program(source, blocking.launch(task, self._blocking(task, schedule), schedule["pack"]))

    def plan(self, task: Operator, knobs: Knobs, device: Device) -> Plan:
        blocks, k, clock = self._blocking(task, knobs), float(task.mnk[2]), device.clock_mhz
        lanes, mr, nv, swap = isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["nv"], knobs["swap"]
        rows, columns = round_up(blocks.rows, mr // 2) * 1.0, round_up(blocks.columns, lanes) * 1.0
        row_blocks, column_blocks = ceil_div(blocks.rows, blocks.mc), ceil_div(blocks.columns, blocks.nc)
        k_blocks, panels = blocks.k_blocks(task), ceil_div(blocks.columns, nv * lanes)
        strip_bytes, panel_bytes, block_bytes = 4 * mr * blocks.kc, 4 * blocks.nc * blocks.kc, 4 * blocks.mc * blocks.nc

        edge_vectors = columns / lanes - (panels - 1) * nv
        steps = rows / mr * k
        fma = steps * (
            (panels - 1) * costs.step_cycles(mr * nv, mr + nv, knobs, device)
            + costs.step_cycles(mr * edge_vectors, mr + edge_vectors, knobs, device)
        )
        packed = 4 * panels * nv * lanes * k * np.where(k_blocks > 1, row_blocks, 1)
        streamed, reread = 4 * rows * k * column_blocks, 4 * steps * columns
        gathered = costs.gathered_share(task, blocks)
        copied = streamed * np.maximum(knobs["pack"], gathered * (1 - swap)) + packed * gathered * swap
        stored = 4 * rows * columns
        missed = costs.spilled(panel_bytes + block_bytes * (k_blocks > 1), device.l2_bytes)
        cycles = {
            "pack": packed / 4 * PACK_CYCLES + costs.far_cycles(packed, 4 * blocks.kc) / 2,
            "copy": 2 * copied / costs.L2_BYTES_PER_CYCLE,
            "stream": costs.far_cycles(streamed, 4 * blocks.kc),
            "reread": reread / costs.L2_BYTES_PER_CYCLE * (1 + costs.spilled(panel_bytes, device.l2_bytes)),
            "multiply": fma,
            "accumulate": rows / mr * panels * k_blocks * (TILE_CYCLES + mr * nv * (1 + 2 * missed)),
            "store": stored / costs.FAR_BYTES_PER_CYCLE / 2 + swap * stored / 4 * PACK_CYCLES,
        }
        us = {name: count / clock for name, count in cycles.items()}
        serial_us = us["pack"] + us["copy"] + us["accumulate"] + us["store"] + costs.start_us(knobs)
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"], us["reread"]) + serial_us,
            facts=costs.shared_facts(task, knobs, blocks, device),
            loops=(
                *blocks.thread_loops(),
                Loop("column_blocks", "parallel_columns", column_blocks, blocks.nc),
                Loop("row_blocks", "column_blocks", row_blocks, blocks.mc),
                Loop("k_blocks", "row_blocks", k_blocks, blocks.kc),
                Loop("row_tiles", "k_blocks", blocks.mc / mr, mr, blocks.rows / rows),
                Loop("column_tiles", "row_tiles", blocks.nc / (nv * lanes), nv * lanes, blocks.columns / columns),
                Loop("k_steps", "column_tiles", blocks.kc, 1, edge_vectors / nv),
            ),
            storage=(
                Storage("x", 4 * blocks.rows * k, device.l2_bytes, column_blocks),
                Storage("w", 4 * blocks.columns * k, device.l2_bytes, row_blocks),
                Storage("x_tile", strip_bytes, device.near_bytes, blocks.nc / (nv * lanes)),
                Storage("w_tile", panel_bytes, device.l2_bytes, blocks.mc / mr),
                Storage("sums", 4 * lanes * mr * nv, 4 * lanes * isa_column(knobs["isa"], "registers"), blocks.kc),
                Storage("partials", block_bytes, device.l2_bytes, k_blocks),
                Storage("y", stored, device.l2_bytes),
            ),
            operations=(
                Operation("pack", "k_blocks", {"w": packed}, {"w_tile": packed}, us["pack"]),
                Operation("copy", "row_tiles", {"x": copied}, {"x_tile": copied}, us["copy"]),
                Operation("stream", "row_tiles", {"x": streamed}, {"x_tile": streamed}, us["stream"]),
                Operation("reread", "k_steps", {"w_tile": reread}, {}, us["reread"]),
                Operation(
                    "multiply", "k_steps", {"x_tile": streamed, "w_tile": reread}, {"sums": stored}, us["multiply"]
                ),
                Operation(
                    "reduce", "column_tiles", {"sums": stored}, {"partials": stored * k_blocks}, us["accumulate"]
                ),
                Operation("store", "row_blocks", {"partials": stored}, {"y": stored}, us["store"]),
            ),
        )

    def _blocking(self, task: Operator, knobs: Knobs) -> Blocking:
        m, n, _ = task.mnk
        lanes, mr, swap, across = isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["swap"], knobs["column_threads"]
        nr, down = knobs["nv"] * lanes, knobs["threads"] // across
        rows, columns = share(np.where(swap, n, m), mr, down), share(np.where(swap, m, n), lanes, across)
        mc, nc = balanced(rows, knobs["mc"], mr), balanced(columns, knobs["nc"], nr)
        kc, span = blocking.depth_blocks(task, knobs["kc"])
        return Blocking(
            row_parts=down, column_parts=across, rows=rows, columns=columns, mc=mc, nc=nc, kc=kc, span=span,
            scratch_values=(mr + nr) * copy_stride(kc) + nc * kc + swap * mc * (nc + 16),
        )  # fmt: skip
