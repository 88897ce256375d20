"""Devices, kernels and rows that several test files use."""

import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa

import costmodel
from collectors.device import Device, Target
from collectors.program import Program
from collectors.schema import SCHEMA
from collectors.shards import new_name, write_shard
from costmodel.programs import catalog

ROOT = Path(__file__).parents[1]
COMMAND = [sys.executable, "-m", "costmodel"]


def gpu(name, arch, units, shared_kib, **others):
    facts = {"clock_mhz": 1980, "l2_bytes": 50 << 20, "threads_per_unit": 2048, "memory_gb_s": 3352, **others}
    shared = {"near_bytes": (shared_kib + 1) << 10, "block_shared_bytes": shared_kib << 10}
    return Device(name=name, kind="cuda", model=name, arch=arch, units=units, **shared, **facts)


H100 = gpu("h100", "sm_90", 132, 227)
A100 = gpu("a100", "sm_80", 108, 163)
T4 = gpu("t4", "sm_75", 40, 63, threads_per_unit=1024, memory_gb_s=320)


def emulated_target(device, units=1):
    return Target(device=replace(device, units=units), hardware="emulated-0", driver="none")


def edited(program, right, wrong):
    assert any(right in source.text for source in program.sources)
    steps = (replace(s, source=replace(s.source, text=s.source.text.replace(right, wrong))) for s in program.steps)
    return Program(tuple(steps))


def command(*arguments, cwd=None, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, **options)


def programs(task, device, schedules=None):
    return [catalog.program(task, schedule, device) for schedule in schedules or catalog.space(task, device)]


def measure(collector, task, schedules=None):
    device = collector.target.device
    return list(collector.measure(catalog.check_data(task, device), programs(task, device, schedules)))


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.02)


def processes_with(text, file="environ"):
    found = set()
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if text.encode() in (process / file).read_bytes():
                found.add(process.name)
    return found


def doubling(bodies, n=1000, prelude=""):
    """A task whose program i runs `bodies[i]` after setting y = 2x correctly."""
    cases = "".join(f"#if CASE == {index}\n{body}\n#endif\n" for index, body in enumerate(bodies))
    return costmodel.CustomKernel(
        name="doubling",
        language="c",
        source=f"{prelude}\nvoid doubling(float* x, float* y, int n) {{\n"
        f"for (int i = 0; i < n; i++) y[i] = 2 * x[i];\n{cases}}}",
        knobs={"CASE": range(len(bodies))},
        arguments=lambda random, n: [random.standard_normal(n, np.float32), costmodel.Output(n), np.int32(n)],
        reference=lambda x, n: 2 * x,
    ).task(n=n)


def row(index=0, **changes):
    """A made-up record of the index-th program of a task."""
    task = costmodel.task(changes.get("task", "linear-64x64x64"), "float16")
    schedule, latency = catalog.space(task, H100)[index], changes.get("latency_us", 10.0 + index)
    return {
        "task": task.name,
        "dtype": "float16",
        "device": "h100",
        "device_spec": H100.json,
        **catalog.program_id(task, schedule)._asdict(),
        "cache": "cold",
        "repeat": 0,
        "status": "ok",
        "latency_us": latency,
        "runs_us": [] if latency is None else [latency] * 3,
        **changes,
    }


def store(folder, rows):
    path = folder / new_name()
    write_shard(path, [pa.Table.from_pylist(rows, SCHEMA)])
    return path
