"""What the `nest` and `rows` families share. Both sweep their tensors once, `unroll` vectors at a time."""

from collectors.device import Device
from costmodel.backends.cpu import conversions, costs
from costmodel.backends.cpu.blocking import useful_sizes
from costmodel.backends.cpu.isas import ISAS, lanes_of
from costmodel.kernels.lowering.stage import Stage
from costmodel.kernels.plan import Column, Loop, Operation, Plan, Storage, ceil_div, overlapped
from costmodel.kernels.schedule import Knobs

UNROLLS = (1, 2, 4)
THREAD_DIVISORS = (1, 4)  # a sweep is offered the device's threads over each of these, and one thread
LONG_RUN_BYTES = 16384  # stands for the run of a tensor that is read straight through


def thread_counts(device: Device, work_items: int) -> list[int]:
    """The numbers of threads that leave none without work."""
    counts = {1, *(device.units // divisor for divisor in THREAD_DIVISORS)}
    return [count for count in sorted(counts) if 0 < count <= work_items]


def unrolls(columns: int, device: Device) -> list[int]:
    """The values of `unroll` that rows of this length can use, with the device's widest vectors."""
    return useful_sizes(UNROLLS, ceil_div(columns, ISAS[device.isas[0]].lanes))


def plan_sweep(
    stage: Stage,
    knobs: Knobs,
    device: Device,
    *,
    share: Column,
    compute_cycles: Column,
    run_bytes: Column,
    tile_bytes: Column,
    loops: tuple[Loop, ...],
    facts: dict[str, Column],
) -> Plan:
    """The plan of a sweep: starting its threads, then arithmetic overlapped with memory.

    Args:
        share: The busiest thread's share of all the work.
        compute_cycles: What that thread's arithmetic takes.
        run_bytes: How much of what it touches lies together.
        tile_bytes: Its working set.
    """
    output_bytes = share * stage.output.size_bytes
    input_bytes = share * stage.size_bytes - output_bytes
    converting = share * conversions.sweep_instructions(stage) / lanes_of(knobs["isa"]) / costs.INSTRUCTIONS_PER_CYCLE
    compute_us = (compute_cycles + converting) / device.clock_mhz
    read_us = costs.memory_cycles(input_bytes, run_bytes) / device.clock_mhz
    write_us = costs.memory_cycles(output_bytes, run_bytes) / device.clock_mhz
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
            Storage("x", input_bytes, device.l2_bytes),
            Storage("x_tile", tile_bytes, device.near_bytes),
            Storage("y", output_bytes, device.l2_bytes),
        ),
        operations=(
            Operation("stream", "row_tiles", {"x": input_bytes}, {"x_tile": input_bytes}, read_us),
            Operation("compute", "column_tiles", {"x_tile": input_bytes}, {}, compute_us),
            Operation("store", "column_tiles", {}, {"y": output_bytes}, write_us),
        ),
    )
