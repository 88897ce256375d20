"""Runs the kernel in this folder on CuPy's current stream. It needs CuPy, and cuda-bindings if tensor_map.py is here.

    from launcher import kernel
    y = kernel(x, w)

It takes whatever `cupy.asarray` does, and returns CuPy arrays. kernel.json lists what the kernel is passed.
"""

import json
import math
import runpy
from functools import cache
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np

FOLDER = Path(__file__).absolute().parent


@cache
def _load(device: int) -> tuple[dict[str, Any], list[tuple[Any, tuple[int, ...]]]]:
    about = json.loads((FOLDER / "kernel.json").read_bytes())
    return about, [_function(step, device) for step in about["steps"]]


def _function(step: dict[str, Any], device: int) -> tuple[Any, tuple[int, ...]]:
    # The very binary that was checked. CuPy's own compilation cannot ask for sm_90a.
    function = cp.RawModule(path=str((FOLDER / step["source"]).with_suffix(".cubin"))).get_function(step["entry"])
    if step["shared_bytes"] > function.max_dynamic_shared_size_bytes:
        function.max_dynamic_shared_size_bytes = step["shared_bytes"]
    grid = tuple(step["grid"])
    if step["persistent"]:
        sizes = math.prod(step["block"]), step["shared_bytes"]
        resident = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.kernel.ptr, *sizes)
        grid = (min(grid[0], resident * cp.cuda.Device(device).attributes["MultiProcessorCount"]),)
    return function.kernel, grid


def kernel(*arrays: Any) -> Any:
    about, functions = _load(cp.cuda.runtime.getDevice())
    arrays = tuple(map(cp.asarray, arrays))
    wanted = [(p["dtype"], tuple(p["shape"])) for p in about["parameters"] if p["role"] in ("input", "inout")]
    if (found := [(str(array.dtype), array.shape) for array in arrays]) != wanted:
        raise ValueError(f"the kernel takes arrays of {wanted}, but got {found}")
    given, buffers, results = iter(arrays), [], []
    for parameter in about["parameters"]:
        role, allocate = parameter["role"], cp.zeros if parameter["role"] == "accumulator" else cp.empty
        original = next(given) if role in ("input", "inout") else allocate(parameter["shape"], parameter["dtype"])
        dense = original.flags.c_contiguous and original.data.ptr % 16 == 0
        buffers.append(original if dense else original.copy(order="C"))
        if role != "input":
            results.append((original, buffers[-1]))
    scratch: dict[str, Any] = {}
    for step, (function, grid) in zip(about["steps"], functions, strict=True):
        passed = tuple(_argument(argument, buffers, scratch) for argument in step["arguments"])
        function(grid, tuple(step["block"]), passed, step["shared_bytes"], cp.cuda.get_current_stream())
    for original, buffer in results:
        if original is not buffer:
            original[...] = buffer
    return results[0][0] if len(results) == 1 else tuple(original for original, _ in results)


def _memory(place: int | dict[str, Any], buffers: list[Any], scratch: dict[str, Any]) -> Any:
    if isinstance(place, int):
        return buffers[place]
    if place["name"] not in scratch:
        scratch[place["name"]] = cp.zeros(place["size_bytes"], np.uint8) if place["size_bytes"] else np.uint64(0)
    return scratch[place["name"]]


def _argument(argument: dict[str, Any], buffers: list[Any], scratch: dict[str, Any]) -> Any:
    if argument["kind"] in ("Pointer", "Scratch"):
        return _memory(argument.get("buffer", argument), buffers, scratch)
    if argument["kind"] == "Value":
        raw = bytes.fromhex(argument["raw"])
    else:
        box = (argument[name] for name in ("shape", "width", "rows", "window"))
        raw = _encoder()(_memory(argument["buffer"], buffers, scratch).data.ptr, *box)
    return np.frombuffer(raw, np.dtype([("raw", np.uint8, (len(raw),))])).copy()  # which CuPy passes by value


@cache
def _encoder() -> Any:
    return runpy.run_path(str(FOLDER / "tensor_map.py"))["encode_tensor_map"]
