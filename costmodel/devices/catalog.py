"""The catalogue of GPUs, which `gpus.csv` holds, and the names by which they are found."""

import csv
import difflib
import os
import re
from pathlib import Path

from collectors.device import Device, slug
from collectors.errors import DeviceError
from costmodel.devices.gpu import RATES, Gpu
from costmodel.devices.gpu_file import read_gpu_file

FILE_SUFFIXES = (".yaml", ".yml")
BRAND_WORDS = re.compile(r"^((nvidia|tesla|geforce|amd|instinct|radeon|intel)-)+")
SUGGESTIONS = 6
MIN_CAPABILITY = 75  # the oldest that CUDA 13 compiles for
# These have GDDR memory, and error correction on by default.
INLINE_ECC_GPUS = ("p4", "p40", "t4", "a10", "a10g", "a40", "l4", "l20", "l40", "l40s")

GpuLike = Gpu | str | os.PathLike[str]


def _gpu(row: dict[str, str]) -> Gpu:
    return Gpu(
        name=row["name"],
        arch=row["arch"],
        units=int(row["units"]),
        boost_mhz=int(row["boost_mhz"]),
        l2_kib=int(row["l2_kib"]),
        l3_kib=int(row["l3_kib"]),
        memory_gb=int(row["memory_gb"]),
        memory_gb_s=int(row["memory_gb_s"]),
        inline_ecc=row["name"] in INLINE_ECC_GPUS,
        power_w=int(row["power_w"]),
        tflops={rate: float(row[rate]) for rate in RATES if row[rate]},
    )


def _key(name: str) -> str:
    """Makes one of `NVIDIA GeForce RTX 4090`, `rtx4090` and `4090`."""
    return re.sub(r"^rtx(?=\d{4})", "", BRAND_WORDS.sub("", slug(name)).replace("-", ""))


_ROWS = list(csv.DictReader(Path(__file__).with_name("gpus.csv").read_text().splitlines()))
GPUS = {row["name"]: _gpu(row) for row in _ROWS}
_BY_KEY = {_key(name): GPUS[row["name"]] for row in _ROWS for name in [row["name"], *row["aliases"].split()]}


def catalogued_gpu(name: str) -> Gpu | None:
    """Looks a GPU up by our name, by the driver's, or by a short one: `a100` is `a100-80gb-sxm`."""
    return _BY_KEY.get(_key(name))


def is_gpu_file(name: str | os.PathLike[str]) -> bool:
    return os.fspath(name).lower().endswith(FILE_SUFFIXES)


def find_gpu(name: GpuLike) -> Gpu:
    """Returns a GPU of the catalogue, or the one that a YAML file describes.

    >>> find_gpu("NVIDIA GeForce RTX 4090").peak_tflops("float16")
    165.2
    """
    if isinstance(name, Gpu):
        return name
    if is_gpu_file(name):
        return read_gpu_file(Path(name).expanduser(), catalogued_gpu)
    if gpu := catalogued_gpu(os.fspath(name)):
        return gpu
    raise DeviceError(f"unknown device {os.fspath(name)!r}; {advice_for(os.fspath(name))}")


def plannable_device(name: GpuLike) -> Device:
    """The device on which to plan our own kernels, for a GPU that they support."""
    gpu = find_gpu(name)
    if gpu.maker != "nvidia" or gpu.device.capability < MIN_CAPABILITY:
        raise DeviceError(
            f"our kernels need an NVIDIA GPU from Turing (sm_{MIN_CAPABILITY}) on, and {gpu.name} is {gpu.arch}; "
            "PyTorch's kernels are predicted there, with runtime=pytorch"
        )
    return gpu.specified_device


def gpu_of(device: Device) -> Gpu | None:
    """The catalogue's entry for a device of this host or of a record. A partition of a GPU has none."""
    gpu = catalogued_gpu(device.model) or catalogued_gpu(device.name)
    return gpu if gpu and gpu.units == device.units else None


def advice_for(unknown_name: str) -> str:
    nearest = difflib.get_close_matches(slug(unknown_name), GPUS, SUGGESTIONS)
    guess = f"the nearest names are {', '.join(nearest)}. " if nearest else ""
    return f"{guess}`costmodel devices` lists the GPUs, and the path of a YAML file describes one more"
