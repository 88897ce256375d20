"""The `outer` family: packed panels and outer-product micro-kernels."""

import itertools
from dataclasses import dataclass
from functools import lru_cache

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
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped, round_up
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.kernels.work import instructions
from costmodel.tasks.affine import volume

# (rows, vectors) whose sums and operands fit the registers. A narrower form than the CPU's best gets only the first.
TILES = {16: ((6, 2), (4, 3), (4, 2), (8, 1)), 32: ((6, 4), (8, 3), (12, 2), (8, 2))}
ROW_BLOCKS = (192, 1536)
COLUMN_BLOCKS = (48, 96, 192, 384)
DEPTH_BLOCKS = (128, 256, 512, 1024)
PACK_CYCLES = 0.3  # to transpose a value
TILE_CYCLES = 40  # to enter and leave a micro-kernel
LIGHT_EPILOGUE = 12  # instructions, up to which each sum gets its own copy


@dataclass(frozen=True)
class Roles:
    """Which operand is broadcast, and which is copied into panels."""

    a: Access
    b: Access
    b_transposed: bool
    packs: frozenset[str]  # b's tensors, if they are frozen

    @staticmethod
    @lru_cache(maxsize=1024)
    def of(stage: Stage, swap: int) -> "Roles":
        product = gemm_of(stage)
        a, b = (product.w, product.x) if swap else (product.x, product.w)
        stored = sum(stage.tensor(name).size_bytes for name in b.tensors)
        # An image's windows would take many times its size.
        worth = all(stage.tensor(name).frozen for name in b.tensors) and 2 * volume(b.value.free) <= stored
        access = b.along_own if b.transposed else b.along_runs
        return Roles(a.along_runs, access, b.transposed, frozenset(b.tensors if worth else ()))


class Outer:
    name, version, kind = "outer", 2, "cpu"
    knobs = ("isa", "swap", "mr", "nv", "mc", "nc", "kc", "pack", "threads", "batch_threads", "column_threads")
    compiled = knobs[:4]

    def space(self, stage: Stage, device: Device) -> list[Schedule]:
        if not (product := stage.contraction):
            return []
        m, n, k = product.mnk
        schedules = []
        for isa, swap in itertools.product(device.isas, (0, 1)):
            rows, columns = (n, m) if swap else (m, n)
            widest, lanes, roles = isa == device.isas[0], ISAS[isa].lanes, Roles.of(stage, swap)
            for mr, nv in TILES[ISAS[isa].registers][: None if widest else 1]:
                column_tiles = ceil_div(columns, lanes * (nv if roles.packs else 1))
                for grid in blocking.thread_grids(device, product.batches, ceil_div(rows, mr), column_tiles):
                    schedules += [
                        Schedule.of(self.name, isa=isa, swap=swap, mr=mr, nv=nv, mc=mc, nc=nc, kc=kc, pack=pack, **grid)
                        for mc in useful_sizes(ROW_BLOCKS[0 if widest else 1 :], ceil_div(rows, row_threads(grid)))
                        for nc in useful_sizes(
                            COLUMN_BLOCKS[0 if widest else 1 :], ceil_div(columns, grid["column_threads"])
                        )
                        for kc in useful_sizes(DEPTH_BLOCKS[:: 1 if widest else 2], k)
                        for pack in (0, 1)[: 2 if widest and roles.a.in_memory else 1]
                    ]
        return schedules

    def program(self, stage: Stage, schedule: Schedule, device: Device) -> Program:
        roles, finish, frame = (
            Roles.of(stage, schedule["swap"]),
            gemm_of(stage).epilogue_access,
            Frame(stage, "c", schedule.fixed),
        )
        generated = operand_functions(frame, "a", roles.a) + operand_functions(frame, "b", roles.b)
        generated += epilogue_functions(frame, finish)
        light = instructions(finish.values, finish.along[-1], 8) <= LIGHT_EPILOGUE
        knobs = {
            **{knob: schedule[knob] for knob in ("mr", "nv", "swap")},
            "packed": int(bool(roles.packs)),
            "a_contiguous": int(bool(roles.a.in_memory) and len(roles.a.along) == 1),
            "b_transposed": int(roles.b_transposed),
            "finish_in_registers": int(light and not schedule["swap"] and len(finish.along) == len(finish.across) == 1),
        }
        files, blocks = ("product.h", "panels.h", "outer.c"), self._blocking(stage, schedule)
        return blocking.program(frame, generated, files, knobs, schedule, blocks, set(roles.packs))

    def plan(self, stage: Stage, knobs: Knobs, device: Device) -> Plan:
        product, blocks, clock = gemm_of(stage), self._blocking(stage, knobs), device.clock_mhz
        lanes, mr, nv, swap = isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["nv"], knobs["swap"]
        both, k = (Roles.of(stage, 0), Roles.of(stage, 1)), float(product.mnk[2])
        rows, columns = round_up(blocks.rows, mr // 2) * 1.0 * blocks.batches, round_up(blocks.columns, lanes) * 1.0
        row_blocks, column_blocks = ceil_div(blocks.rows, blocks.mc), ceil_div(blocks.columns, blocks.nc)
        k_blocks, panels, ready = blocks.k_blocks, ceil_div(blocks.columns, nv * lanes), blocks.packed_values > 0
        strip_bytes, panel_bytes, block_bytes = 4 * mr * blocks.kc, 4 * blocks.nc * blocks.kc, 4 * blocks.mc * blocks.nc

        edge_vectors = columns / lanes - (panels - 1) * nv
        steps = rows / mr * k
        fma = steps * (
            (panels - 1) * costs.step_cycles(mr * nv, mr + nv, knobs, device)
            + costs.step_cycles(mr * edge_vectors, mr + edge_vectors, knobs, device)
        )
        fetched = 4.0 * blocks.batches * panels * nv * lanes * k * np.where(k_blocks > 1, row_blocks, 1)
        streamed, reread, stored = 4 * rows * k * column_blocks, 4 * steps * columns, 4 * rows * columns
        gathered = _by_swap(swap, *(costs.copied_share(roles.a, blocks.span) for roles in both))
        copied = streamed * np.maximum(knobs["pack"], gathered)
        pack_cycles = _by_swap(swap, *(
            costs.value_cycles(r.b, lanes) * (r.b_transposed or costs.copied_share(r.b, blocks.span))
            + PACK_CYCLES * (not r.b_transposed) for r in both
        ))  # fmt: skip
        missed = costs.spilled(panel_bytes + block_bytes * (k_blocks > 1), device.l2_bytes)
        cycles = {
            "pack": ~ready * (fetched / 4 * pack_cycles + costs.far_cycles(fetched, 4 * blocks.kc) / 4),
            "copy": copied / 4 * _by_swap(swap, *(costs.value_cycles(roles.a, lanes) for roles in both)),
            "stream": costs.far_cycles(streamed + fetched, 4 * blocks.kc),
            "reread": reread / costs.L2_BYTES_PER_CYCLE * (1 + costs.spilled(panel_bytes, device.l2_bytes)),
            "multiply": fma,
            "accumulate": rows
            / mr
            * k_blocks
            * (panels * (TILE_CYCLES + 2 * mr * nv * missed) + mr * costs.RUN_CYCLES / 2),
            "store": stored * (costs.streams(product) / costs.FAR_BYTES_PER_CYCLE / 3 + swap * PACK_CYCLES / 2),
            "finish": stored / 4 * costs.value_cycles(product.epilogue_access, lanes),
        }
        us = {name: count / clock for name, count in cycles.items()}
        serial_us = sum(us[name] for name in ("pack", "copy", "accumulate", "store", "finish")) + costs.start_us(knobs)
        return Plan(
            knobs=knobs,
            time_us=overlapped(us["multiply"], us["stream"], us["reread"]) + serial_us,
            facts={**costs.shared_facts(product, knobs, blocks, device), "gathered": gathered},
            loops=(
                *blocks.thread_loops(knobs),
                Loop("column_blocks", "parallel_columns", column_blocks, blocks.nc),
                Loop("row_blocks", "column_blocks", row_blocks, blocks.mc),
                Loop("k_blocks", "row_blocks", k_blocks, blocks.kc),
                Loop("row_tiles", "k_blocks", blocks.mc / mr, mr, blocks.rows * blocks.batches / rows),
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
                Operation("pack", "k_blocks", {"w": fetched}, {"w_tile": fetched}, us["pack"]),
                Operation("copy", "row_tiles", {"x": copied}, {"x_tile": copied}, us["copy"]),
                Operation("stream", "row_tiles", {"x": streamed}, {"x_tile": streamed}, us["stream"]),
                Operation("reread", "k_steps", {"w_tile": reread}, {}, us["reread"]),
                Operation(
                    "multiply", "k_steps", {"x_tile": streamed, "w_tile": reread}, {"sums": stored}, us["multiply"]
                ),
                Operation(
                    "reduce", "column_tiles", {"sums": stored}, {"partials": stored * k_blocks}, us["accumulate"]
                ),
                Operation("compute", "row_tiles", {"partials": stored}, {}, us["finish"]),
                Operation("store", "row_blocks", {"partials": stored}, {"y": stored}, us["store"]),
            ),
        )

    def _blocking(self, stage: Stage, knobs: Knobs) -> Blocking:
        product, both = gemm_of(stage), (Roles.of(stage, 0), Roles.of(stage, 1))
        (m, n, k), lanes, mr, swap = product.mnk, isa_column(knobs["isa"], "lanes"), knobs["mr"], knobs["swap"]
        nr, packed = knobs["nv"] * lanes, _by_swap(swap, *(int(bool(roles.packs)) for roles in both))
        a_rows, b_rows = _by_swap(swap, m, n), _by_swap(swap, n, m)
        rows = share(a_rows, mr, row_threads(knobs))
        columns = share(b_rows, np.where(packed, nr, lanes), knobs["column_threads"])
        mc, nc = balanced(rows, knobs["mc"], mr), balanced(columns, knobs["nc"], nr)
        run = min(filter(None, (blocking.run_in_place(roles.a) for roles in both)), default=0)
        kc, span = blocking.depth_blocks(k, run, knobs["kc"])
        block_rows = np.where((swap > 0) | (kc < k), mc, mr)
        return Blocking(
            sizes=(a_rows, b_rows, k, product.batches), batches=ceil_div(product.batches, knobs["batch_threads"]),
            rows=rows, columns=columns, mc=mc, nc=nc, kc=kc, span=span,
            scratch_values=16 * copy_stride(kc + nc + swap * mc) + (1 - packed) * nc * kc + block_rows * (nc + 16),
            packed_values=packed * product.batches * round_up(b_rows, nr) * k,
        )  # fmt: skip


def _by_swap(swap: Column, without: Column, swapped: Column) -> Column:
    return np.where(swap, swapped, without)
