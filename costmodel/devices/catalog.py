"""What their makers publish about the GPUs that other tuners' logs were measured on."""

import re

from collectors.device import Device

# Architecture, SMs or CUs, boost clock in MHz, shared KiB and threads of a unit, L2 KiB, and GB/s. The K80 and the
# MI250X hold two GPUs each, of which a program gets one.
PUBLISHED = {
    "k80": ("sm_37", 13, 875, 112, 2048, 1536, 240),
    "v100": ("sm_70", 80, 1530, 96, 2048, 6144, 900),
    "t4": ("sm_75", 40, 1590, 64, 1024, 4096, 320),
    "2080-?ti": ("sm_75", 68, 1545, 64, 1024, 5632, 616),
    "a100": ("sm_80", 108, 1410, 164, 2048, 40960, 1555),
    "a4000": ("sm_86", 48, 1560, 100, 1536, 4096, 448),
    "a6000": ("sm_86", 84, 1800, 100, 1536, 6144, 768),
    "3060-laptop": ("sm_86", 30, 1703, 100, 1536, 3072, 336),
    "3080": ("sm_86", 68, 1710, 100, 1536, 5120, 760),
    "3090": ("sm_86", 82, 1695, 100, 1536, 6144, 936),
    "mi50": ("gfx906", 60, 1725, 64, 2560, 4096, 1024),
    "mi250x": ("gfx90a", 110, 1700, 64, 2048, 8192, 1638),
    "w6600": ("gfx1032", 28, 2903, 64, 1024, 2048, 224),
    "w7800": ("gfx1100", 70, 2525, 64, 1024, 6144, 576),
}


def named_device(name: str, gpu: bool) -> Device:
    """Unless the name holds one known model, all numbers are 0. A file's `t4` is more often the format than the GPU."""
    text = name if re.fullmatch(r"(nvidia-)?(tesla-)?t4", name) else re.sub(r"\bt4\b", "", name)
    found = [facts for model, facts in PUBLISHED.items() if gpu and re.search(rf"\b(rtx)?{model}\b", text)]
    arch, units, clock_mhz, shared_kib, threads, l2_kib, gb_s = found[0] if len(found) == 1 else ("", 0, 0, 0, 1, 0, 0)
    return Device(
        name=name,
        kind="cuda" if gpu else "cpu",
        model=name,
        arch=arch,
        units=units,
        clock_mhz=clock_mhz,
        near_bytes=shared_kib << 10,
        l2_bytes=l2_kib << 10,
        threads_per_unit=threads,
        memory_gb_s=gb_s,
    )
