"""Reads the YAML file in which a user describes a GPU."""

import math
import unicodedata
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from collectors.device import slug
from collectors.errors import DeviceError
from costmodel.devices.architectures import ARCHITECTURES
from costmodel.devices.gpu import RATES, Gpu

MAX_FILE_BYTES = 1 << 16
WHOLE_FIGURES = ("units", "boost_mhz", "l2_kib", "memory_gb_s", "power_w")
REQUIRED_KEYS = ("arch", *WHOLE_FIGURES, "memory_gb", "tflops")
KEYS = ("name", "like", *REQUIRED_KEYS, "l3_kib", "inline_ecc")
MAX_FIGURE = 1e7  # far above any in these units, so a larger one is in bytes or hertz


def read_gpu_file(path: Path, catalogued: Callable[[str], Gpu | None]) -> Gpu:
    """The file has a `Gpu`'s fields. With `like: NAME`, those that it leaves out are that GPU's."""
    try:
        return _described_gpu(_lower_keys(_document(path), "the file", KEYS), path.stem, catalogued)
    except (OSError, ValueError, RecursionError, yaml.YAMLError) as error:
        raise DeviceError(f"cannot read the GPU in {path}: {error}") from None


def _document(path: Path) -> Any:
    with path.open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise ValueError(f"it is larger than {MAX_FILE_BYTES:,} bytes")
    return yaml.safe_load(data)


def _described_gpu(given: dict[str, Any], default_name: str, catalogued: Callable[[str], Gpu | None]) -> Gpu:
    name = slug(_without_accents(_text(given.get("name") or default_name, "name")))
    if not name:
        raise ValueError("its name has no Latin letter or digit; give it one with `name:`")
    if catalogued(name):
        raise ValueError(f"{name!r} cannot be its name; give it one with `name:` that the catalogue does not have")
    fields = dict(given)
    if "like" in given:
        base = catalogued(_text(given["like"], "like"))
        if base is None:
            raise ValueError(f"`like: {given['like']}` is not a GPU that `costmodel devices` lists")
        fields = _inherited(base, given) | given
        fields["tflops"] = _inherited(base, given)["tflops"] | _rates(given.get("tflops", {}))
    if missing := [key for key in REQUIRED_KEYS if key not in fields]:
        raise ValueError(f"it lacks {', '.join(missing)}; add them, or name a similar GPU with `like:`")
    arch = _text(fields["arch"], "arch").lower()
    if arch not in ARCHITECTURES:
        raise ValueError(f"arch is {arch!r}; use the nearest of {', '.join(ARCHITECTURES)}")
    tflops = _rates(fields["tflops"])
    if "float32" not in tflops:
        raise ValueError("tflops lacks float32")
    return Gpu(
        name=name,
        arch=arch,
        memory_gb=_figure(fields["memory_gb"], "memory_gb"),
        l3_kib=math.ceil(_figure(fields["l3_kib"], "l3_kib")) if fields.get("l3_kib") else 0,
        inline_ecc=_flag(fields.get("inline_ecc", False), "inline_ecc"),
        tflops={"vector": tflops["float32"], **tflops},
        **{key: math.ceil(_figure(fields[key], key)) for key in WHOLE_FIGURES},
    )


def _inherited(base: Gpu, given: dict[str, Any]) -> dict[str, Any]:
    """The figures of `base`, with its peak rates scaled to the units and the clock that the file gives."""
    fields = asdict(base)
    scale = math.prod(_figure(given[key], key) / fields[key] for key in ("units", "boost_mhz") if key in given)
    fields["tflops"] = {rate: tflops * scale for rate, tflops in base.tflops.items()}
    return fields


def _rates(given: Any) -> dict[str, float]:
    return {rate: _figure(value, rate) for rate, value in _lower_keys(given, "tflops", RATES).items()}


def _lower_keys(given: Any, label: str, allowed: tuple[str, ...]) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise ValueError(f"{label} must hold `key: value` lines, with the keys {', '.join(allowed)}")
    lowered = {str(key).lower(): value for key, value in given.items()}
    if unknown := [key for key in lowered if key not in allowed]:
        raise ValueError(f"{label} has the unknown key {unknown[0]!r}; the keys are {', '.join(allowed)}")
    return lowered


def _text(value: Any, key: str) -> str:
    if not isinstance(value, str | int):
        raise ValueError(f"{key} must be a name")
    return str(value)


def _without_accents(text: str) -> str:
    return "".join(part for part in unicodedata.normalize("NFKD", text) if not unicodedata.combining(part))


def _flag(value: Any, key: str) -> bool:
    if not isinstance(value, bool):
        raise ValueError(f"{key} must be true or false")
    return value


def _figure(value: Any, key: str) -> float:
    problem = ValueError(f"{key} must be a plain number above 0 and below {MAX_FIGURE:,.0f}, without its unit")
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise problem
    try:
        number = float(value)
    except (ValueError, OverflowError):
        raise problem from None
    if not 0 < number < MAX_FIGURE:
        raise problem
    return number
