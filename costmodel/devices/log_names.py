"""A `Device` for any name that another tuner's log gives."""

import re
from dataclasses import replace
from typing import Literal

from collectors.device import Device
from costmodel.devices.catalog import GPUS

NVIDIA_T4_NAME = re.compile(r"(nvidia-)?(tesla-)?t4")
NVIDIA_NAME = re.compile(r"\b(nvidia|cuda|geforce|quadro|tesla|rtx)\b")
AMD_NAME = re.compile(r"\b(amd|rocm|radeon|instinct|gfx[0-9a-f]+)\b")
PLATFORMS = {"sm_": "cuda", "gfx": "rocm"}  # by the start of an architecture's name

# The words by which a log names a GPU, and the catalogue's GPU for each. Stored device names and figures depend on
# this list, so a word that is added would rename or redescribe the rows of earlier imports.
GPU_WORDS = {
    "k80": "k80",
    "v100": "v100-sxm",
    "t4": "t4",
    "2080-ti": "rtx-2080-ti",
    "a100": "a100-40gb-sxm",
    "a4000": "rtx-a4000",
    "a6000": "rtx-a6000",
    "3060-laptop": "rtx-3060-laptop",
    "3080": "rtx-3080",
    "3090": "rtx-3090",
    "mi50": "mi50",
    "mi250x": "mi250x",
    "w6600": "w6600",
    "w7800": "w7800",
}


def gpu_models_in(name: str) -> list[str]:
    """Returns the words for GPUs that a hyphenated, lower-case name mentions, such as `a100` in `a100-pcie`."""
    if not NVIDIA_T4_NAME.fullmatch(name):
        name = re.sub(r"\bt4\b", "", name)  # amid other words, it is more often the file format than the GPU
    return [model for model in GPU_WORDS if re.search(rf"\b(rtx)?{model.replace('-ti', '-?ti')}\b", name)]


def platform_of(device: Device) -> str:
    """Returns what a device really is: `cpu`, `cuda`, `rocm`, or `gpu` for one of an unknown maker.

    `Device.kind` cannot tell. Stored records call every GPU `cuda`, and that chooses their plans and their model.
    """
    if device.kind != "cuda":
        return device.kind
    if device.arch:
        return next((platform for prefix, platform in PLATFORMS.items() if device.arch.startswith(prefix)), "gpu")
    if AMD_NAME.search(device.name):
        return "rocm"
    return "cuda" if NVIDIA_NAME.search(device.name) else "gpu"


def named_device(name: str, gpu: bool) -> Device:
    """Describes a device of which only the name is known. Unless that mentions one known GPU, its figures are 0."""
    mentioned = gpu_models_in(name) if gpu else []
    if len(mentioned) == 1:
        # Stored rows lack the two figures that are cleared, and models were trained on those rows.
        return replace(GPUS[GPU_WORDS[mentioned[0]]].device, name=name, model=name, block_shared_bytes=0, l3_bytes=0)
    kind: Literal["cpu", "cuda"] = "cuda" if gpu else "cpu"
    return Device(name=name, kind=kind, model=name, arch="", units=0, clock_mhz=0, near_bytes=0, l2_bytes=0)
