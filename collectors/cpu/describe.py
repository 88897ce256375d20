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
MODEL_NAME_FILLER = re.compile(r"\((R|TM)\)| CPU| @.*| \d+-Core| Processor")
CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")


def cpu_target(threads: int | None = None) -> Target:
    """This host's CPU, with so many threads. By default it has all that this process may use."""
    if platform.system() != "Linux":
        raise DeviceError(f"measuring needs Linux, and this is {platform.system()}")
    units = _thread_count(threads)
    info = _cpu_info()
    model = MODEL_NAME_FILLER.sub("", info.get("model name", platform.machine()))
    flags = cpu_flags()
    sysfs = Path(f"/sys/devices/system/cpu/cpu{min(os.sched_getaffinity(0))}")
    cache_bytes = USUAL_CACHE_BYTES | _cache_bytes(sysfs)
    device = Device(
        name=slug(f"{model} {_generation(info)} {units}t"),
        kind="cpu",
        model=model,
        arch=platform.machine(),
        units=units,
        clock_mhz=int(round(_clock_mhz(sysfs, info), -2)),
        near_bytes=cache_bytes[1],
        l2_bytes=cache_bytes[2],
        l3_bytes=cache_bytes[3],
        isas=tuple(isa for isa, needed in ISA_FLAGS.items() if needed <= flags),
    )
    kernel_release = platform.release().partition("-")[0]
    return Target(device=device, hardware="cpu", driver=f"Linux {kernel_release}")


def cpu_flags() -> set[str]:
    """The extensions of the instruction set that this host's CPU has."""
    info = _cpu_info()
    return set(info.get("flags", info.get("Features", "")).split())  # x86, or Arm


def _thread_count(asked: int | None) -> int:
    available = _usable_cpus()
    if asked is not None:
        if not 1 <= asked <= available:
            raise DeviceError(f"cpu:{asked} was asked for, but this process may use 1 to {available} CPUs")
        return asked
    if openmp_limit := re.match(r"[1-9][0-9]*", os.environ.get("OMP_NUM_THREADS", "")):
        return min(available, int(openmp_limit[0]))
    return available


def _usable_cpus() -> int:
    """The CPUs that this process may run on, or fewer if its container has a quota."""
    cpus = len(os.sched_getaffinity(0))
    if not CGROUP_CPU_LIMIT.exists():
        return cpus
    quota_us, period_us = CGROUP_CPU_LIMIT.read_text().split()
    if quota_us == "max":
        return cpus
    return min(cpus, math.ceil(int(quota_us) / int(period_us)))


def _cpu_info() -> dict[str, str]:
    """The first CPU's fields in /proc/cpuinfo."""
    first_cpu = Path("/proc/cpuinfo").read_text().split("\n\n")[0]
    return dict(re.findall(r"^(.+?)\s*: *(.*)$", first_cpu, re.MULTILINE))


def _generation(info: dict[str, str]) -> str:
    """It is part of the device's name, because cloud hosts give several generations one model name."""
    if "cpu family" in info:  # x86
        return f"f{info['cpu family']}m{info['model']}"
    return info.get("CPU part", "")  # Arm


def _clock_mhz(sysfs: Path, info: dict[str, str]) -> float:
    top_khz = sysfs / "cpufreq/cpuinfo_max_freq"
    if top_khz.exists():
        return int(top_khz.read_text()) / 1000
    return float(info.get("cpu MHz", USUAL_CLOCK_MHZ))


def _cache_bytes(sysfs: Path) -> dict[int, int]:
    """The size of each level of data cache that Linux reports."""
    sizes = {}
    for size_file in sysfs.glob("cache/index*/size"):
        cache = size_file.parent
        if (cache / "type").read_text().strip() != "Instruction":
            level = int((cache / "level").read_text())
            sizes[level] = int(size_file.read_text().strip().removesuffix("K")) << 10
    return sizes
