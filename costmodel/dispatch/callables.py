"""Checks and times Python callables in this process, since they cannot be sent to a worker."""

import copy
import math
import sys
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np

from collectors.device import Target
from collectors.files import locked
from collectors.measurement import Measurement, Status
from costmodel.backends.registry import BACKENDS
from costmodel.backends.timing import HostTimer, time_in_turns
from costmodel.kernels.arrays import library_of

ROUNDS = 5
MIN_TIMING_US = 200  # a quicker function is called several times in one timing
MAX_CALLS = 100

Function = Callable[..., Any]


def time_callables(
    functions: Mapping[str, Function], arguments: tuple[Any, ...], target: Target
) -> dict[str, Measurement]:
    """Times the functions in turns, each call on a copy of the arguments.

    The first function defines the right result, and its errors are raised. The others' become their statuses.
    """
    with locked(target.lock_path):
        failures = _failures(functions, arguments)
        samplers = {}
        for name, function in functions.items():
            if name not in failures:
                calls = min(MAX_CALLS, math.ceil(MIN_TIMING_US / _time_us(function, arguments, calls=1)))
                samplers[name] = partial(_time_us, function, arguments, calls)
        runs_us = time_in_turns(samplers, ROUNDS)
    return failures | {name: Measurement(status=Status.OK, runs_us=tuple(runs)) for name, runs in runs_us.items()}


def _time_us(function: Function, arguments: tuple[Any, ...], calls: int) -> float:
    """The arguments are copied before the clock starts."""
    bound = [partial(function, *copy.deepcopy(arguments)) for _ in range(calls)]
    return HostTimer(_synchronize).sampler(bound)()


def _synchronize() -> None:
    """A variant may use any device, whichever one its records are filed under."""
    for backend in BACKENDS.values():
        backend.synchronize()


def _failures(functions: Mapping[str, Function], arguments: tuple[Any, ...]) -> dict[str, Measurement]:
    (default_name, default), *others = functions.items()
    expected = _effects(default, arguments)
    failures = {}
    for name, function in others:
        try:
            if not _agree(_effects(function, arguments), expected):
                failures[name] = Measurement(status=Status.WRONG_RESULT, message=f"it disagrees with {default_name}")
        except Exception as error:
            failures[name] = Measurement(status=Status.RUN_ERROR, message=f"{type(error).__name__}: {error}")
    return failures


def _effects(function: Function, arguments: tuple[Any, ...]) -> tuple[Any, tuple[Any, ...]]:
    """What a call returns, and its arguments afterwards."""
    copied = copy.deepcopy(arguments)
    result = function(*copied)
    _synchronize()
    return result, copied


def _agree(got: Any, expected: Any) -> bool:
    if isinstance(expected, Mapping):
        same_keys = isinstance(got, Mapping) and got.keys() == expected.keys()
        return same_keys and all(_agree(got[key], expected[key]) for key in expected)
    if isinstance(expected, list | tuple):
        return isinstance(got, list | tuple) and len(got) == len(expected) and all(map(_agree, got, expected))
    if library_of(expected) or isinstance(expected, float | complex | np.number):
        return _arrays_agree(got, expected)
    if expected is not None and type(expected).__eq__ is object.__eq__:
        return type(got) is type(expected)  # two copies of an object that defines no equality cannot be compared
    return bool(got == expected)


def _arrays_agree(got: Any, expected: Any) -> bool:
    """Floats may differ by the square root of their precision, as a share of the largest."""
    got_array, _ = _on_host(got)
    expected_array, epsilon = _on_host(expected)
    if got_array.shape != expected_array.shape:
        return False
    if not epsilon:
        return bool((got_array == expected_array).all())
    scale = np.abs(expected_array[np.isfinite(expected_array)]).max(initial=0)
    return bool(np.allclose(got_array, expected_array, rtol=0, atol=math.sqrt(epsilon) * scale, equal_nan=True))


def _on_host(value: Any) -> tuple[np.ndarray, float]:
    """The value as a NumPy array, and the epsilon of its own dtype, which is 0 for an exact one."""
    library = library_of(value)
    if library == "torch" and value.is_floating_point():
        return value.double().numpy(force=True), sys.modules["torch"].finfo(value.dtype).eps
    if library == "torch":
        array = value.numpy(force=True)
    elif library == "cupy":
        array = value.get()
    else:
        array = np.asarray(value)
    return array, float(np.finfo(array.dtype).eps) if array.dtype.kind in "fc" else 0
