"""Runs the kernel in this folder. It needs NumPy and a C compiler with OpenMP.

    from launcher import kernel
    y = kernel(x, w)

kernel.json lists the arrays, and all that each step's entry point is passed.
"""

import ctypes
import hashlib
import json
import os
import shlex
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).absolute().parent
C_OPTIONS = ("-O2", "-shared", "-fPIC", "-fopenmp")
LINE_BYTES = 64


def kernel(*arrays: np.ndarray) -> Any:
    about, entries = _load()
    wanted = [(p["dtype"], tuple(p["shape"])) for p in about["parameters"] if p["role"] in ("input", "inout")]
    found = [(str(array.dtype), array.shape) for array in arrays]
    if found != wanted:
        raise ValueError(f"the kernel takes NumPy arrays of {wanted}, but got {found}")
    given = iter(arrays)
    originals = [_array(parameter, given) for parameter in about["parameters"]]
    buffers = [np.require(original, requirements=["C", "A"]) for original in originals]
    scratch: dict[str, np.ndarray] = {}
    for step, entry in zip(about["steps"], entries, strict=True):
        passed = [_argument(argument, buffers, scratch) for argument in step["arguments"]]
        entry((ctypes.c_void_p * len(passed))(*(memory.ctypes.data for memory in passed)))
    results = []
    for parameter, original, buffer in zip(about["parameters"], originals, buffers, strict=True):
        if parameter["role"] != "input":
            if original is not buffer:
                original[...] = buffer
            results.append(original)
    return results[0] if len(results) == 1 else tuple(results)


@cache
def _load() -> tuple[dict[str, Any], list[Any]]:
    """The kernel's description, and the entry point of each step."""
    about = json.loads((FOLDER / "kernel.json").read_bytes())
    for name, expected in about["sha256"].items():
        if hashlib.sha256((FOLDER / name).read_bytes()).hexdigest() != expected:
            raise RuntimeError(f"{FOLDER / name} has changed since the kernel was exported; export it again")
    compiler = shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as build:
        for name, options in {step["source"]: step["options"] for step in about["steps"]}.items():
            library = Path(build, f"{name}.so")
            subprocess.run([*compiler, FOLDER / name, *C_OPTIONS, *options, "-lm", "-o", library], check=True)
        return about, [ctypes.CDLL(f"{build}/{step['source']}.so")[step["entry"]] for step in about["steps"]]


def _array(parameter: dict[str, Any], given: Any) -> np.ndarray:
    if parameter["role"] in ("input", "inout"):
        return next(given)
    allocate = np.zeros if parameter["role"] == "accumulator" else np.empty
    return allocate(parameter["shape"], parameter["dtype"])


def _argument(argument: dict[str, Any], buffers: list[np.ndarray], scratch: dict[str, np.ndarray]) -> np.ndarray:
    if argument["kind"] == "Pointer":
        return buffers[argument["buffer"]]
    if argument["kind"] == "Value":
        return np.frombuffer(bytes.fromhex(argument["raw"]), np.uint8).copy()
    if argument["name"] not in scratch:
        memory = np.zeros(argument["size_bytes"] + LINE_BYTES, np.uint8)
        scratch[argument["name"]] = memory[-memory.ctypes.data % LINE_BYTES :]  # it starts on a cache line
    return scratch[argument["name"]]
