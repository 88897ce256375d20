"""From a replayed loop nest to a plan: threads, blocks, tile footprints, reuse, and a rough time.

Logs state no dtype, so every value counts as four bytes.
"""

import warnings
from dataclasses import replace

import numpy as np
import orjson

from collectors.device import Device
from costmodel.backends.cuda.costs import DRAM_EFFICIENCY, LAUNCH_US
from costmodel.kernels.plan import Operation, Plan, Storage, knob_plan, overlapped
from costmodel.kernels.schedule import Knobs
from costmodel.programs.tvm_replay import ansor, cpu, gpu, meta_schedule
from costmodel.programs.tvm_replay.nest import Stage
from costmodel.programs.tvm_replay.occupancy import FETCH_LATENCY_CYCLES, Occupancy
from costmodel.programs.tvm_replay.trace import Trace
from costmodel.tasks.operators import RecordedTask, Task

# For a device of which only the name is known.
TYPICAL = {
    "cuda": {"units": 80, "clock_mhz": 1500, "near_bytes": 96 << 10, "l2_bytes": 6 << 20, "threads_per_unit": 2048},
    "cpu": {"units": 8, "clock_mhz": 3000, "near_bytes": 32 << 10, "l2_bytes": 1 << 20},
}
TYPICAL_GB_S = {"cuda": 900, "cpu": 50}
BLOCK_START_CYCLES = 100


def trace_plan(task: Task, trace: Trace, decisions: Knobs, device: Device) -> Plan:
    device = replace(device, memory_gb_s=device.memory_gb_s or TYPICAL_GB_S[device.kind])
    device = device if device.units else replace(device, **TYPICAL[device.kind])  # type: ignore[arg-type]
    sizes = [size for _, size in task.sizes] if isinstance(task, RecordedTask) else []
    try:
        replay = ansor.replay if trace.family == "ansor" else meta_schedule.replay
        return _plan([s for s in replay(orjson.loads(trace.skeleton), decisions) if not s.inlined], sizes, device)
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        warnings.warn(
            f"some steps of {task.name} cannot be replayed ({error}); only their decisions are used", stacklevel=2
        )
        return knob_plan(decisions)


def _plan(stages: list[Stage], sizes: list[int], device: Device) -> Plan:
    tiled = [stage for stage in stages if any(len(factors) > 2 for factors in stage.tilings)]
    kernels = [s for s in stages if s.host is None and any(loop.mark for loop in s.loops)] or [Stage()]
    if tiled:
        plan = (cpu if device.kind == "cpu" else gpu).tiled_plan(tiled[0], stages, sizes, device)
        kernels = [stage for stage in kernels if stage is not tiled[0].root()]
    else:
        plan = Plan(knobs={}, time_us=0.0, facts={})
    for number, stage in enumerate(kernels[:3]):
        plan = _with_plain_kernel(plan, f"kernel{number}_", stage, device)
    knobs = {"unroll": next((s.unroll for s in tiled + stages if s.unroll is not None), 0), **plan.knobs}
    knobs |= {f"attached.{at}": stage.depth for at, stage in enumerate([s for s in stages if s.host][:5])}
    return replace(plan, knobs={name: np.asarray(value) for name, value in knobs.items()})


def _with_plain_kernel(plan: Plan, prefix: str, stage: Stage, device: Device) -> Plan:
    """A kernel without tiles, taken to read and write a value for each iteration."""
    run = Occupancy.of(stage, device)
    moved = 4 * run.blocks * run.threads * stage.extent("", "vector", "unroll")
    latency_us = (run.waves * FETCH_LATENCY_CYCLES + run.per_unit * BLOCK_START_CYCLES) / device.clock_mhz
    memory_us = 2 * moved / (1e3 * device.memory_gb_s * DRAM_EFFICIENCY)
    factors = [factor for tiling in stage.tilings for factor in tiling]
    inside, data = f"{prefix}threads", f"{prefix}data"
    return Plan(
        knobs={**plan.knobs, **{f"{prefix}split.{at}": f for at, f in enumerate(factors[-4:])}},
        time_us=plan.time_us + LAUNCH_US + overlapped(latency_us, memory_us),
        facts={
            **plan.facts,
            f"{prefix}warps_per_unit": run.warps * run.resident,
            f"{prefix}alignment": np.gcd(np.asarray(run.threads, np.int64), 128),
        },
        loops=(*plan.loops, *run.loops(prefix, stage.fill, device)),
        storage=(*plan.storage, Storage(data, moved, device.l2_bytes)),
        operations=(
            *plan.operations,
            Operation(f"{prefix}stream", inside, {data: moved}, {data: moved}, memory_us),
            Operation(f"{prefix}wait", inside, {}, {}, latency_us),
        ),
    )
