"""Runs the kernel in this folder. It needs NumPy and a C compiler with OpenMP.

    from launcher import kernel
    y = kernel(x, w)

kernel.json lists the arrays, and all that the entry point is passed.
"""

import ctypes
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


@cache
def _load() -> tuple[dict[str, Any], Any]:
    about = json.loads((FOLDER / "kernel.json").read_bytes())
    with tempfile.TemporaryDirectory() as build:
        library, compiler = Path(build, "kernel.so"), shlex.split(os.environ.get("CC") or "cc")
        options = ["-O2", "-shared", "-fPIC", "-fopenmp", *about["options"], "-lm"]
        subprocess.run([*compiler, FOLDER / "kernel.c", *options, "-o", library], check=True)
        return about, ctypes.CDLL(str(library))[about["entry"]]


def kernel(*arrays: np.ndarray) -> Any:
    about, entry = _load()
    wanted = [(p["dtype"], tuple(p["shape"])) for p in about["parameters"] if p["role"] in ("input", "inout")]
    if (found := [(str(array.dtype), array.shape) for array in arrays]) != wanted:
        raise ValueError(f"the kernel takes NumPy arrays of {wanted}, but got {found}")
    given, buffers, results = iter(arrays), [], []
    for parameter in about["parameters"]:
        role, allocate = parameter["role"], np.zeros if parameter["role"] == "accumulator" else np.empty
        original = next(given) if role in ("input", "inout") else allocate(parameter["shape"], parameter["dtype"])
        buffers.append(np.require(original, requirements=["C", "A"]))
        if role != "input":
            results.append((original, buffers[-1]))
    passed = [buffers[a["buffer"]] if a["kind"] == "Pointer" else _memory(a) for a in about["launch"]["arguments"]]
    entry((ctypes.c_void_p * len(passed))(*(memory.ctypes.data for memory in passed)))
    for original, buffer in results:
        if original is not buffer:
            original[...] = buffer
    return results[0][0] if len(results) == 1 else tuple(original for original, _ in results)


def _memory(argument: dict[str, Any]) -> np.ndarray:
    """A value's bytes, or scratch memory that starts on a cache line."""
    if argument["kind"] == "Value":
        return np.frombuffer(bytes.fromhex(argument["raw"]), np.uint8).copy()
    memory = np.zeros(argument["size_bytes"] + 64, np.uint8)
    return memory[-memory.ctypes.data % 64 :]
