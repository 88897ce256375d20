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
def _load(device: int) -> tuple[dict[str, Any], Any, tuple[int, ...]]:
    about = json.loads((FOLDER / "kernel.json").read_bytes())
    # The very binary that was checked. CuPy's own compilation cannot ask for sm_90a.
    function, launch = cp.RawModule(path=str(FOLDER / "kernel.cubin")).get_function(about["entry"]), about["launch"]
    if launch["shared_bytes"] > function.max_dynamic_shared_size_bytes:
        function.max_dynamic_shared_size_bytes = launch["shared_bytes"]
    grid = tuple(launch["grid"])
    if launch["persistent"]:
        sizes = math.prod(launch["block"]), launch["shared_bytes"]
        resident = cp.cuda.driver.occupancyMaxActiveBlocksPerMultiprocessor(function.kernel.ptr, *sizes)
        grid = (min(grid[0], resident * cp.cuda.Device(device).attributes["MultiProcessorCount"]),)
    return about, function.kernel, grid


def kernel(*arrays: Any) -> Any:
    about, function, grid = _load(cp.cuda.runtime.getDevice())
    arrays, launch = tuple(map(cp.asarray, arrays)), about["launch"]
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
    passed = tuple(_argument(argument, buffers) for argument in launch["arguments"])
    function(grid, tuple(launch["block"]), passed, launch["shared_bytes"], cp.cuda.get_current_stream())
    for original, buffer in results:
        if original is not buffer:
            original[...] = buffer
    return results[0][0] if len(results) == 1 else tuple(original for original, _ in results)


def _argument(argument: dict[str, Any], buffers: list[Any]) -> Any:
    if argument["kind"] == "Pointer":
        return buffers[argument["buffer"]]
    if argument["kind"] == "Scratch":
        return cp.zeros(argument["size_bytes"], np.uint8) if argument["size_bytes"] else np.uint64(0)
    if argument["kind"] == "Value":
        raw = bytes.fromhex(argument["raw"])
    else:
        box = (argument[name] for name in ("shape", "width", "rows", "window"))
        raw = _encoder()(buffers[argument["buffer"]].data.ptr, *box)
    return np.frombuffer(raw, np.dtype([("raw", np.uint8, (len(raw),))])).copy()  # which CuPy passes by value


@cache
def _encoder() -> Any:
    return runpy.run_path(str(FOLDER / "tensor_map.py"))["encode_tensor_map"]
