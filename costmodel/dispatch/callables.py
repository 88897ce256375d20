"""Checks and times Python callables in this process, since they cannot be sent to a worker."""

import copy
import math
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from collectors.device import Target
from collectors.files import locked
from collectors.measurement import Measurement, Status
from costmodel.kernels.arrays import library_of

ROUNDS = 5
SHORTEST_RUN_S = 2e-4
MOST_CALLS = 100


def time_callables(
    functions: Mapping[str, Callable[..., Any]], arguments: tuple[Any, ...], target: Target
) -> dict[str, Measurement]:
    """In turns, each call on a copy of the arguments. The first gives the right result, and its errors are raised."""

    def run(function: Callable[..., Any], calls: int) -> tuple[float, Any]:
        copies = [copy.deepcopy(arguments) for _ in range(calls)]
        _synchronise()
        start = time.perf_counter()
        for given in copies:
            result = function(*given)
        _synchronise()
        return (time.perf_counter() - start) / calls, (result, given)

    (first, default), *others = functions.items()
    results: dict[str, Measurement] = {}
    with locked(target.lock_path):
        expected = run(default, 1)[1]
        for name, function in others:
            try:
                if not _agree(run(function, 1)[1], expected):
                    results[name] = Measurement(status=Status.WRONG_RESULT, message=f"it disagrees with {first}")
            except Exception as error:
                results[name] = Measurement(status=Status.RUN_ERROR, message=f"{type(error).__name__}: {error}")
        sound = {name: function for name, function in functions.items() if name not in results}
        calls = {name: min(MOST_CALLS, math.ceil(SHORTEST_RUN_S / run(f, 1)[0])) for name, f in sound.items()}
        rounds = [[1e6 * run(function, calls[name])[0] for name, function in sound.items()] for _ in range(ROUNDS)]
    runs_us = zip(*rounds, strict=True)
    return results | {
        name: Measurement(status=Status.OK, runs_us=runs) for name, runs in zip(sound, runs_us, strict=True)
    }


def _synchronise() -> None:
    if "torch" in sys.modules and sys.modules["torch"].cuda.is_initialized():
        sys.modules["torch"].cuda.synchronize()
    if "cupy" in sys.modules and sys.modules["cupy"].is_available():
        sys.modules["cupy"].cuda.runtime.deviceSynchronize()


def _agree(got: Any, expected: Any) -> bool:
    """Floats may differ by the square root of their precision, as a share of the largest."""
    if isinstance(expected, Mapping):
        return (
            isinstance(got, Mapping) and got.keys() == expected.keys() and all(_agree(got[k], expected[k]) for k in got)
        )
    if isinstance(expected, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(expected) and all(map(_agree, got, expected))
    if not (library_of(expected) or isinstance(expected, float | complex | np.number)):
        # Two copies of an object that defines no equality cannot be compared.
        return (
            type(got) is type(expected)
            if type(expected).__eq__ is object.__eq__ and expected is not None
            else bool(got == expected)
        )
    (mine, _), (theirs, precision) = _on_host(got), _on_host(expected)
    scale = np.abs(theirs[np.isfinite(theirs)]).max(initial=0) if precision else 0
    return mine.shape == theirs.shape and bool(
        np.allclose(mine, theirs, 0, math.sqrt(precision) * scale, equal_nan=True)
        if precision
        else (mine == theirs).all()
    )


def _on_host(value: Any) -> tuple[np.ndarray, float]:
    """With its type's precision, which is 0 if it is exact."""
    if library_of(value) == "torch" and value.is_floating_point():
        return value.double().numpy(force=True), sys.modules["torch"].finfo(value.dtype).eps
    array = (
        value.numpy(force=True)
        if library_of(value) == "torch"
        else value.get()
        if library_of(value) == "cupy"
        else np.asarray(value)
    )
    return array, float(np.finfo(array.dtype).eps) if array.dtype.kind in "fc" else 0
