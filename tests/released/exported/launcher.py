"""Runs the kernel in this folder. It needs NumPy and a C compiler with OpenMP.

    from launcher import kernel
    y = kernel(x, w)

kernel.json lists the arrays, and all that each step's entry point is passed.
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
def _load() -> tuple[dict[str, Any], list[Any]]:
    about, compiler = json.loads((FOLDER / "kernel.json").read_bytes()), shlex.split(os.environ.get("CC") or "cc")
    with tempfile.TemporaryDirectory() as build:
        for name, step in {step["source"]: step for step in about["steps"]}.items():
            options = ["-O2", "-shared", "-fPIC", "-fopenmp", *step["options"], "-lm"]
            subprocess.run([*compiler, FOLDER / name, *options, "-o", Path(build, f"{name}.so")], check=True)
        return about, [ctypes.CDLL(f"{build}/{step['source']}.so")[step["entry"]] for step in about["steps"]]


def kernel(*arrays: np.ndarray) -> Any:
    about, entries = _load()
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
    scratch: dict[str, np.ndarray] = {}
    for step, entry in zip(about["steps"], entries, strict=True):
        passed = [_argument(argument, buffers, scratch) for argument in step["arguments"]]
        entry((ctypes.c_void_p * len(passed))(*(memory.ctypes.data for memory in passed)))
    for original, buffer in results:
        if original is not buffer:
            original[...] = buffer
    return results[0][0] if len(results) == 1 else tuple(original for original, _ in results)


def _argument(argument: dict[str, Any], buffers: list[np.ndarray], scratch: dict[str, np.ndarray]) -> np.ndarray:
    if argument["kind"] == "Pointer":
        return buffers[argument["buffer"]]
    if argument["kind"] == "Value":
        return np.frombuffer(bytes.fromhex(argument["raw"]), np.uint8).copy()
    if argument["name"] not in scratch:
        memory = np.zeros(argument["size_bytes"] + 64, np.uint8)
        scratch[argument["name"]] = memory[-memory.ctypes.data % 64 :]  # on a cache line
    return scratch[argument["name"]]
