"""Runs the kernel in this folder on CuPy's current stream. It needs CuPy, and cuda-bindings if tensor_map.py is here.

    from launcher import kernel
    y = kernel(x, w)

It takes whatever `cupy.asarray` does, and returns CuPy arrays. kernel.json lists what the kernel is passed.
"""

import hashlib
import json
import runpy
from collections.abc import Callable
from functools import cache, lru_cache
from pathlib import Path
from typing import Any

import cupy as cp
import numpy as np

FOLDER = Path(__file__).absolute().parent
ALIGNMENT = 16  # of cp.async and TMA
MAX_BINDINGS = 256  # allocators hand out the same addresses again and again


class LoadedKernel:
    """The kernel's steps, loaded on one GPU. They are the very binaries that were checked."""

    def __init__(self, device: int) -> None:
        about = json.loads((FOLDER / "kernel.json").read_bytes())
        for name, expected in about["sha256"].items():
            if hashlib.sha256((FOLDER / name).read_bytes()).hexdigest() != expected:
                raise RuntimeError(f"{FOLDER / name} has changed since the kernel was exported; export it again")
        self._support: dict[str, Any] = {}
        for name in about["support"]:
            self._support |= runpy.run_path(str(FOLDER / name))
        self._parameters = about["parameters"]
        given = [parameter for parameter in self._parameters if parameter["role"] in ("input", "inout")]
        self._given = [(_dtype(parameter["dtype"]), tuple(parameter["shape"])) for parameter in given]
        self._outputs = [
            (position, cp.zeros if p["role"] == "accumulator" else cp.empty, tuple(p["shape"]), _dtype(p["dtype"]))
            for position, p in enumerate(self._parameters)
            if p not in given
        ]
        self._steps = [(step, *self._load(step, device)) for step in about["steps"]]
        places = [_place(argument) for step in about["steps"] for argument in step["arguments"]]
        self._needs = {place["name"]: place for place in places if isinstance(place, dict) and place["size_bytes"]}
        self._workspaces: dict[int, list[Any]] = {}  # split-K on two streams needs one each
        self._captured: list[list[Any]] = []  # each captured call has its own, for as long as it may be replayed
        self._bound = lru_cache(MAX_BINDINGS)(self._bind)

    def __call__(self, arrays: list[Any]) -> Any:
        found = [(array.dtype, array.shape) for array in arrays]
        if found != self._given:
            raise ValueError(f"the kernel takes arrays of {self._given}, but got {found}")
        for position, allocate, shape, dtype in self._outputs:
            arrays.insert(position, allocate(shape, dtype))
        buffers = [a if a.flags.c_contiguous and a.data.ptr % ALIGNMENT == 0 else a.copy(order="C") for a in arrays]
        stream = cp.cuda.get_current_stream().ptr
        for launch in self._bound(stream, *[memory.data.ptr for memory in buffers + self._workspace(stream)]):
            launch()
        results = []
        for parameter, array, buffer in zip(self._parameters, arrays, buffers, strict=True):
            if parameter["role"] != "input":
                if array is not buffer:
                    array[...] = buffer
                results.append(array)
        return results[0] if len(results) == 1 else tuple(results)

    def _load(self, step: dict[str, Any], device: int) -> tuple[Any, list[int]]:
        """The step's function and grid."""
        cubin = (FOLDER / step["source"]).with_suffix(".cubin")
        function = self._support["Function"](cubin, step["entry"], step["block"], step["shared_bytes"], device)
        if not step["persistent"]:
            return function, step["grid"]
        sms = cp.cuda.Device(device).attributes["MultiProcessorCount"]
        return function, [min(step["grid"][0], function.resident_blocks * sms)]

    def _workspace(self, stream: int) -> list[Any]:
        if self._needs and self._support["is_capturing"](stream):
            self._captured.append(self._allocate_workspace())
            return self._captured[-1]
        if stream not in self._workspaces:
            self._workspaces[stream] = self._allocate_workspace()
        return self._workspaces[stream]

    def _allocate_workspace(self) -> list[Any]:
        return [self._support["zeros_outside_capture"](need["size_bytes"]) for need in self._needs.values()]

    def _bind(self, stream: int, *addresses: int) -> list[Callable[[], None]]:
        scratch = dict(zip(self._needs, addresses[len(self._parameters) :], strict=True))

        def pack(argument: dict[str, Any]) -> bytes:
            place = _place(argument)
            if place is None:
                return bytes.fromhex(argument["raw"])
            address = addresses[place] if isinstance(place, int) else scratch.get(place["name"], 0)
            if argument["kind"] != "TensorMap":
                return self._support["address_argument"](address)
            box = (argument[name] for name in ("shape", "width", "rows", "window"))
            return self._support["encode_tensor_map"](address, *box)

        cp.cuda.Device().use()  # a TMA descriptor needs a context, which a new thread lacks
        return [
            function.bind(grid, list(map(pack, step["arguments"])), stream, dependent=step.get("dependent", False))
            for step, function, grid in self._steps
        ]


def kernel(*arrays: Any) -> Any:
    return _program(cp.cuda.runtime.getDevice())(list(map(cp.asarray, arrays)))


@cache
def _program(device: int) -> LoadedKernel:
    return LoadedKernel(device)


def _place(argument: dict[str, Any]) -> int | dict[str, Any] | None:
    """The memory that an argument refers to: a parameter's position, or a piece of scratch. A value has none."""
    return argument if argument["kind"] == "Scratch" else argument.get("buffer")


def _dtype(name: str) -> np.dtype:
    if name == "bfloat16":
        import ml_dtypes

        return np.dtype(ml_dtypes.bfloat16)
    return np.dtype(name)
