"""Turns a logged program's steps into a plan: threads, blocks, tile footprints, reuse, and a rough time."""

import warnings
from dataclasses import replace
from typing import Any

import numpy as np
import orjson

from collectors.device import Device
from costmodel.backends.cuda.costs import LAUNCH_US, dram_bytes_per_us
from costmodel.kernels.plan import Operation, Plan, Storage, knob_plan, overlapped
from costmodel.kernels.schedule import Knobs, Schedule
from costmodel.programs.tvm_replay import ansor, cpu, gpu, meta_schedule
from costmodel.programs.tvm_replay.nest import VALUE_BYTES, TvmStage
from costmodel.programs.tvm_replay.occupancy import FETCH_LATENCY_CYCLES, Occupancy
from costmodel.tasks.operators import RecordedTask, Task

# What is assumed of a device of which only the name is known.
TYPICAL_CPU: dict[str, Any] = {"units": 8, "clock_mhz": 3000, "near_bytes": 32 << 10, "l2_bytes": 1 << 20}
TYPICAL_GPU: dict[str, Any] = {
    "units": 80,
    "clock_mhz": 1500,
    "near_bytes": 96 << 10,
    "l2_bytes": 6 << 20,
    "threads_per_unit": 2048,
}
TYPICAL_CPU_GB_S = 50
TYPICAL_GPU_GB_S = 900

MIN_TILING_LEVELS = 3  # a split in two only shares a loop out among threads or lanes
BLOCK_START_CYCLES = 100
# How much of a program its plan describes.
MAX_PLAIN_KERNELS = 3
MAX_PLAIN_KERNEL_FACTORS = 4  # the last ones
MAX_ATTACHED_STAGES = 5
MAX_THREAD_ALIGNMENT = 128


def trace_plan(task: Task, trace: Schedule, decisions: Knobs, device: Device) -> Plan:
    """The plan of the programs that have this trace's skeleton, with a column of `decisions` for each of its knobs.

    Steps that make no sense give a warning, and a plan of the decisions alone.
    """
    task_sizes = [size for _, size in task.sizes] if isinstance(task, RecordedTask) else []
    replay = ansor.replay if trace.family == "ansor" else meta_schedule.replay
    try:
        stages = replay(orjson.loads(trace.skeleton), decisions)
        return _plan([stage for stage in stages if not stage.inlined], task_sizes, _with_typical_facts(device))
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
        warnings.warn(
            f"some steps of {task.name} cannot be replayed ({error}); only their decisions are used", stacklevel=2
        )
        return knob_plan(decisions)


def _with_typical_facts(device: Device) -> Device:
    is_cpu = device.kind == "cpu"
    if not device.memory_gb_s:
        device = replace(device, memory_gb_s=TYPICAL_CPU_GB_S if is_cpu else TYPICAL_GPU_GB_S)
    if not device.units:
        device = replace(device, **(TYPICAL_CPU if is_cpu else TYPICAL_GPU))
    return device


def _plan(stages: list[TvmStage], task_sizes: list[int], device: Device) -> Plan:
    """The plan of the first tiled stage, if there is one, with the program's other kernels added."""
    tiled = [stage for stage in stages if any(len(factors) >= MIN_TILING_LEVELS for factors in stage.tilings)]
    kernels = [stage for stage in stages if stage.host is None and any(loop.annotation for loop in stage.loops)]
    if not kernels:
        kernels = [TvmStage()]  # the program is one serial loop nest

    plan = Plan(knobs={}, time_us=0.0, facts={})
    if tiled:
        tiled_plan = cpu.tiled_plan if device.kind == "cpu" else gpu.tiled_plan
        plan = tiled_plan(tiled[0], stages, task_sizes, device)
        kernels = [stage for stage in kernels if stage is not tiled[0].root()]
    for number, stage in enumerate(kernels[:MAX_PLAIN_KERNELS]):
        plan = _with_plain_kernel(plan, f"kernel{number}_", stage, device)

    unroll = next((stage.unroll for stage in tiled + stages if stage.unroll is not None), 0)
    attached = [stage for stage in stages if stage.host][:MAX_ATTACHED_STAGES]
    depths = {f"attached.{number}": stage.depth for number, stage in enumerate(attached)}
    knobs = {"unroll": unroll, **plan.knobs, **depths}
    return replace(plan, knobs={name: np.asarray(value) for name, value in knobs.items()})


def _with_plain_kernel(plan: Plan, prefix: str, stage: TvmStage, device: Device) -> Plan:
    """Adds a kernel without tiles, which is taken to read one value and write one in each iteration."""
    occupancy = Occupancy.of(stage, device)
    thread_iterations = stage.extent("", "vector", "unroll")
    size_bytes = VALUE_BYTES * occupancy.blocks * occupancy.threads * thread_iterations
    latency_us = (occupancy.waves * FETCH_LATENCY_CYCLES + occupancy.per_unit * BLOCK_START_CYCLES) / device.clock_mhz
    memory_us = 2 * size_bytes / dram_bytes_per_us(device)

    factors = [factor for tiling in stage.tilings for factor in tiling][-MAX_PLAIN_KERNEL_FACTORS:]
    splits = {f"{prefix}split.{number}": factor for number, factor in enumerate(factors)}
    thread_loop = f"{prefix}threads"
    data = f"{prefix}data"
    return Plan(
        knobs={**plan.knobs, **splits},
        time_us=plan.time_us + LAUNCH_US + overlapped(latency_us, memory_us),
        facts={
            **plan.facts,
            f"{prefix}warps_per_unit": occupancy.warps_per_unit,
            f"{prefix}alignment": np.gcd(np.asarray(occupancy.threads, np.int64), MAX_THREAD_ALIGNMENT),
        },
        loops=(*plan.loops, *occupancy.loops(prefix, stage.fill, device)),
        storage=(*plan.storage, Storage(data, size_bytes, device.l2_bytes)),
        operations=(
            *plan.operations,
            Operation(f"{prefix}stream", thread_loop, {data: size_bytes}, {data: size_bytes}, memory_us),
            Operation(f"{prefix}wait", thread_loop, {}, {}, latency_us),
        ),
    )
