"""The figures that makers publish for GPUs, and a `Device` for any name that a log or a user gives."""

import re
from dataclasses import dataclass

from collectors.device import Device

KIB = 1 << 10
NVIDIA_T4_NAME = re.compile(r"(nvidia-)?(tesla-)?t4")
NVIDIA_NAME = re.compile(r"\b(nvidia|cuda|geforce|quadro|tesla|rtx)\b")
AMD_NAME = re.compile(r"\b(amd|rocm|radeon|instinct|gfx[0-9a-f]+)\b")


@dataclass(frozen=True)
class GpuModel:
    arch: str
    units: int  # SMs, or AMD's compute units
    boost_mhz: int
    shared_kib: int  # of a unit
    threads: int  # resident on a unit
    l2_kib: int
    memory_gb_s: int


# The K80 and the MI250X hold two GPUs each. A program gets one, so these are the figures of one.
GPU_MODELS = {
    "k80": GpuModel("sm_37", units=13, boost_mhz=875, shared_kib=112, threads=2048, l2_kib=1536, memory_gb_s=240),
    "v100": GpuModel("sm_70", units=80, boost_mhz=1530, shared_kib=96, threads=2048, l2_kib=6144, memory_gb_s=900),
    "t4": GpuModel("sm_75", units=40, boost_mhz=1590, shared_kib=64, threads=1024, l2_kib=4096, memory_gb_s=320),
    "2080-ti": GpuModel("sm_75", units=68, boost_mhz=1545, shared_kib=64, threads=1024, l2_kib=5632, memory_gb_s=616),
    "a100": GpuModel("sm_80", units=108, boost_mhz=1410, shared_kib=164, threads=2048, l2_kib=40960, memory_gb_s=1555),
    "a4000": GpuModel("sm_86", units=48, boost_mhz=1560, shared_kib=100, threads=1536, l2_kib=4096, memory_gb_s=448),
    "a6000": GpuModel("sm_86", units=84, boost_mhz=1800, shared_kib=100, threads=1536, l2_kib=6144, memory_gb_s=768),
    "3060-laptop": GpuModel(
        "sm_86", units=30, boost_mhz=1703, shared_kib=100, threads=1536, l2_kib=3072, memory_gb_s=336
    ),
    "3080": GpuModel("sm_86", units=68, boost_mhz=1710, shared_kib=100, threads=1536, l2_kib=5120, memory_gb_s=760),
    "3090": GpuModel("sm_86", units=82, boost_mhz=1695, shared_kib=100, threads=1536, l2_kib=6144, memory_gb_s=936),
    "mi50": GpuModel("gfx906", units=60, boost_mhz=1725, shared_kib=64, threads=2560, l2_kib=4096, memory_gb_s=1024),
    "mi250x": GpuModel("gfx90a", units=110, boost_mhz=1700, shared_kib=64, threads=2048, l2_kib=8192, memory_gb_s=1638),
    "w6600": GpuModel("gfx1032", units=28, boost_mhz=2903, shared_kib=64, threads=1024, l2_kib=2048, memory_gb_s=224),
    "w7800": GpuModel("gfx1100", units=70, boost_mhz=2525, shared_kib=64, threads=1024, l2_kib=6144, memory_gb_s=576),
}
UNKNOWN_MODEL = GpuModel("", units=0, boost_mhz=0, shared_kib=0, threads=1, l2_kib=0, memory_gb_s=0)


def gpu_models_in(name: str) -> list[str]:
    """Returns the catalogue's models that a hyphenated, lower-case name mentions, such as `a100` in `a100-pcie`."""
    if not NVIDIA_T4_NAME.fullmatch(name):
        name = re.sub(r"\bt4\b", "", name)  # amid other words, it is more often the file format than the GPU
    return [model for model in GPU_MODELS if re.search(rf"\b(rtx)?{model.replace('-ti', '-?ti')}\b", name)]


def platform_of(device: Device) -> str:
    """Returns what a device really is: `cpu`, `cuda`, `rocm`, or `gpu` for one of an unknown maker.

    `Device.kind` cannot tell. Stored records call every GPU `cuda`, and that chooses their plans and their model.
    """
    if device.kind != "cuda":
        return device.kind
    if device.arch:
        return "rocm" if device.arch.startswith("gfx") else "cuda"
    if AMD_NAME.search(device.name):
        return "rocm"
    return "cuda" if NVIDIA_NAME.search(device.name) else "gpu"


def named_device(name: str, gpu: bool) -> Device:
    """Describes a device of which only the name is known. Unless that mentions one known GPU, its figures are 0."""
    mentioned = gpu_models_in(name) if gpu else []
    model = GPU_MODELS[mentioned[0]] if len(mentioned) == 1 else UNKNOWN_MODEL
    return Device(
        name=name,
        kind="cuda" if gpu else "cpu",
        model=name,
        arch=model.arch,
        units=model.units,
        clock_mhz=model.boost_mhz,
        near_bytes=model.shared_kib * KIB,
        l2_bytes=model.l2_kib * KIB,
        threads_per_unit=model.threads,
        memory_gb_s=model.memory_gb_s,
    )
