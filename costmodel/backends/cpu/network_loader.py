"""Runs the network in this folder. It needs NumPy and the OpenMP runtime, and no compiler.

    from loader import network
    y = network(x)

network.json lists the inputs and outputs. A bfloat16 array is passed as its bits, in uint16.
"""

import ctypes
import hashlib
import json
import threading
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).absolute().parent
LINE_BYTES = 64
ERRORS = {
    1: (IndexError, "an index among the inputs is out of range, or an integer is divided by zero"),
    2: (RuntimeError, "this processor lacks the vector instructions that the network was built for"),
}

_per_thread = threading.local()  # calls release the GIL, so each thread has its own arena


def network(*arrays: Any, **named: Any) -> Any:
    """Takes the inputs in order or by name. It returns the one output, or a tuple of them."""
    about, run, weights = _load()
    names = [tensor["name"] for tensor in about["inputs"]]
    if len(arrays) > len(names) or sorted(named) != sorted(names[len(arrays) :]):
        raise TypeError(f"the network takes the inputs {', '.join(names)}")
    given = [*arrays, *(named[name] for name in names[len(arrays) :])]
    inputs = list(map(_checked, about["inputs"], given))
    outputs = [np.empty(tensor["shape"], _dtype(tensor)) for tensor in about["outputs"]]
    if not hasattr(_per_thread, "arena"):
        memory = np.zeros(about["arena_bytes"] + LINE_BYTES, np.uint8)
        _per_thread.arena = memory[-memory.ctypes.data % LINE_BYTES :]
    if status := run(weights.ctypes.data, _per_thread.arena.ctypes.data, _addresses(inputs), _addresses(outputs)):
        kind, message = ERRORS[status]
        raise kind(message)
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


@cache
def _load() -> tuple[dict[str, Any], Any, np.ndarray]:
    about = json.loads((FOLDER / "network.json").read_bytes())
    for name, expected in about["sha256"].items():
        with (FOLDER / name).open("rb") as file:
            if hashlib.file_digest(file, "sha256").hexdigest() != expected:
                raise RuntimeError(f"{FOLDER / name} has changed since the network was exported; export it again")
    run = ctypes.CDLL(str(FOLDER / about["library"])).run_network
    run.argtypes = [ctypes.c_void_p] * 4
    return about, run, np.memmap(FOLDER / about["weights"], np.uint8, "r")


def _dtype(tensor: dict[str, Any]) -> np.dtype:
    return np.dtype(np.uint16 if tensor["dtype"] == "bfloat16" else tensor["dtype"])


def _checked(tensor: dict[str, Any], given: Any) -> np.ndarray:
    array = np.asarray(given)
    if array.dtype != _dtype(tensor) or list(array.shape) != tensor["shape"]:
        wanted = f"{_dtype(tensor)} {tensor['shape']}"
        raise ValueError(f"{tensor['name']} must be {wanted}, but is {array.dtype} {list(array.shape)}")
    return np.require(array, requirements=["C", "A"])


def _addresses(arrays: list[np.ndarray]) -> Any:
    return (ctypes.c_void_p * len(arrays))(*(array.ctypes.data for array in arrays))
