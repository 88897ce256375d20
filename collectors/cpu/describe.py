"""Describes this host's CPU from what Linux reports."""

import math
import os
import platform
import re
from pathlib import Path

from collectors.device import Device, Target, slug
from collectors.errors import DeviceError

ISA_FLAGS = {"avx512": {"avx512f", "avx2", "fma"}, "avx2": {"avx2", "fma"}, "portable": set()}
# Virtual machines often hide these. They only steer plans, never results.
USUAL_CACHE_BYTES = {1: 32 << 10, 2: 1 << 20, 3: 32 << 20}
USUAL_CLOCK_MHZ = 2500


def cpu_target(threads: int | None = None) -> Target:
    if platform.system() != "Linux":
        raise DeviceError(f"measuring needs Linux, and this is {platform.system()}")
    available = _usable_cpus()
    if threads is not None and not 1 <= threads <= available:
        raise DeviceError(f"cpu:{threads} was asked for, but this process may use 1 to {available} CPUs")
    asked = re.match(r"[1-9][0-9]*", os.environ.get("OMP_NUM_THREADS", ""))
    units = threads or min(available, int(asked[0]) if asked else available)
    first_cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    info = dict(re.findall(r"^(.+?)\s*: *(.*)$", first_cpu, re.MULTILINE))
    model = re.sub(r"\((R|TM)\)| CPU| @.*| \d+-Core| Processor", "", info.get("model name", platform.machine()))
    # Cloud hosts give several generations one model name.
    generation = f"f{info['cpu family']}m{info['model']}" if "cpu family" in info else info.get("CPU part", "")
    system = Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}")
    caches = USUAL_CACHE_BYTES | _cache_bytes(system)
    top_speed = system / "cpufreq/cpuinfo_max_freq"
    clock_mhz = int(top_speed.read_text()) / 1000 if top_speed.exists() else float(info.get("cpu MHz", USUAL_CLOCK_MHZ))
    device = Device(
        name=slug(f"{model} {generation} {units}t"),
        kind="cpu",
        model=model,
        arch=platform.machine(),
        units=units,
        clock_mhz=int(round(clock_mhz, -2)),
        near_bytes=caches[1],
        l2_bytes=caches[2],
        l3_bytes=caches[3],
        isas=tuple(isa for isa, flags in ISA_FLAGS.items() if flags <= set(info.get("flags", "").split())),
    )
    return Target(device=device, hardware="cpu", driver=f"Linux {platform.release().split('-')[0]}")


def _usable_cpus() -> int:
    cpus, limit = len(os.sched_getaffinity(0)), Path("/sys/fs/cgroup/cpu.max")
    quota, period = limit.read_text().split() if limit.exists() else ("max", "")
    return cpus if quota == "max" else min(cpus, math.ceil(int(quota) / int(period)))


def _cache_bytes(system: Path) -> dict[int, int]:
    return {
        int((size.parent / "level").read_text()): int(size.read_text().strip().removesuffix("K")) << 10
        for size in system.glob("cache/index*/size")
        if (size.parent / "type").read_text().strip() != "Instruction"
    }
