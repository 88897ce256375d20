"""The `dot` family: micro-kernels of dot products, with nothing transposed."""

import numpy as np

from collectors.device import Device
from collectors.program import Program
from costmodel.backends.cpu import blocking, costs
from costmodel.backends.cpu.blocking import Blocking, balanced, copy_stride, row_threads, share, useful_sizes
from costmodel.backends.cpu.sources import ISAS, isa_column
from costmodel.kernels.codegen.accessors import epilogue_functions, operand_functions
from costmodel.kernels.codegen.frame import Frame
from costmodel.kernels.family import gemm_of
from costmodel.kernels.lowering.contraction import Access
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule

# (rows of x, rows of w). A narrower form than the CPU's best gets only the first.
TILES = {16: ((3, 4), (2, 4), (1, 8), (1, 4)), 32: ((4, 6), (4, 4), (2, 8), (1, 8))}
ROW_BLOCKS = (12, 36, 108)
DEPTH_BLOCKS = (512, 2048, 8192)
TOTAL_CYCLES = 5  # to add up a vector's lanes and store the result


class Dot:
    name, version, kind = "dot", 2, "cpu"
    knobs = ("isa", "mr", "nr", "mc", "kc", "pack", "threads", "batch_threads", "column_threads")
    compiled = knobs[:3]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not (product := stage.contraction):
            return []
        (m, n, k), packs = product.mnk, (0, 1) if _operands(stage)[0].in_memory else (0,)
        return [
            Schedule.of(self.name, isa=isa, mr=mr, nr=nr, mc=mc, kc=kc, pack=pack, **grid)
            for isa in device.isas
            for mr, nr in TILES[ISAS[isa].registers][: None if isa == device.isas[0] else 1]
            for grid in blocking.thread_grids(device, product.batches, ceil_div(m, mr), ceil_div(n, nr))
            for mc in useful_sizes(ROW_BLOCKS, ceil_div(m, row_threads(grid)))
            for kc in useful_sizes(DEPTH_BLOCKS, k)
            for pack in packs
        ]

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        frame, (a, b) = Frame(stage, "c", schedule.fixed), _operands(stage)
        generated = operand_functions(frame, "a", a) + operand_functions(frame, "b", b)
        generated += epilogue_functions(frame, gemm_of(stage).epilogue_access)
        knobs, blocks = {"mr": schedule["mr"], "nr": schedule["nr"]}, self._blocking(stage, schedule)
        return blocking.program(frame, generated, ("product.h", "dot.c"), knobs, schedule, blocks, set())

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        product, blocks, (a, b) = gemm_of(stage), self._blocking(stage, knobs), _operands(stage)
        lanes, mr, nr, k = isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["nr"], float(product.mnk[2])
        rows, columns = blocks.rows * 1.0, round_up(blocks.columns, nr) * 1.0 * blocks.batches
        row_blocks, k_blocks = ceil_div(blocks.rows, blocks.mc), blocks.k_blocks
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
        gathered, x_bytes = costs.copied_share(a, blocks.span), 4 * rows * k * blocks.batches
        copied, w_copied = x_bytes * np.maximum(knobs["pack"], gathered), streamed * costs.copied_share(b, blocks.span)
        cycles = {
            "copy": (copied * costs.value_cycles(a, lanes) + w_copied * costs.value_cycles(b, lanes)) / 4
            + costs.far_cycles(x_bytes, 4 * blocks.kc) / 2,
            "stream": costs.far_cycles(streamed, 4 * blocks.kc),
            "reread": reread / costs.L2_BYTES_PER_CYCLE,
            "multiply": fma,
            "reduce": rows * columns * (k_blocks * TOTAL_CYCLES + 3 * (blocks.span % lanes) * k / blocks.span),
            "store": stored * costs.streams(product) / costs.FAR_BYTES_PER_CYCLE,
            "finish": stored / 4 * costs.value_cycles(product.epilogue_access, lanes),
        }
        us = {name: count / device.clock_mhz for name, count in cycles.items()}
        serial_us = us["copy"] + us["reduce"] + us["store"] + us["finish"] + costs.start_us(knobs)
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"], us["reread"]) + serial_us,
            facts={**costs.shared_facts(product, knobs, blocks, device), "gathered": gathered},
            loops=(
                *blocks.thread_loops(knobs),
                Loop("row_blocks", "parallel_columns", row_blocks, blocks.mc),
                Loop("k_blocks", "row_blocks", k_blocks, blocks.kc),
                Loop("column_tiles", "k_blocks", blocks.columns / nr, nr, blocks.columns * blocks.batches / columns),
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
                Operation("compute", "row_blocks", {"sums": stored}, {}, us["finish"]),
                Operation("store", "row_tiles", {"sums": stored}, {"y": stored * k_blocks}, us["store"]),
            ),
        )

    def _blocking(self, stage: Stage, knobs: Knobs) -> Blocking:
        product = gemm_of(stage)
        m, n, k = product.mnk
        rows, columns = share(m, knobs["mr"], row_threads(knobs)), share(n, knobs["nr"], knobs["column_threads"])
        run = min(filter(None, map(blocking.run_in_place, _operands(stage))), default=0)
        mc, (kc, span) = balanced(rows, knobs["mc"], knobs["mr"]), blocking.depth_blocks(k, run, knobs["kc"])
        return Blocking(
            sizes=(m, n, k, product.batches), batches=ceil_div(product.batches, knobs["batch_threads"]),
            rows=rows, columns=columns, mc=mc, nc=columns, kc=kc, span=span,
            scratch_values=(mc + knobs["nr"]) * copy_stride(kc) + mc * copy_stride(columns),
        )  # fmt: skip


def _operands(stage: Stage) -> tuple[Access, Access]:
    product = gemm_of(stage)
    return product.x.along_runs, product.w.along_runs
