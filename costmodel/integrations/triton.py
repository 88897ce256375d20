"""A pruner for `triton.autotune` that learns from every timing that it sees, across shapes and runs."""

import inspect
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from triton.runtime.autotuner import Autotuner

from costmodel.kernels.schedule import Schedule, as_knob
from costmodel.search.arguments import whole_number
from costmodel.search.foreign_configs import distinct_schedules
from costmodel.search.gemm_prior import GemmPrior, device_for
from costmodel.search.shapes import Problem, ShapeSearch

__all__ = ["prune"]

ROUNDING = 1e-9  # so that a share such as 0.29 of 100 configs gives 29

Arguments = Mapping[str, Any]  # a launch's, by name


def prune(keep: int | float = 8, *, seed: int = 0) -> Callable[[Any], Any]:
    """Makes an autotuned kernel time only a few of its configs for each new key.

    Args:
        keep: How many to time: a number, or a share of those that the kernel's own pruning leaves.
        seed: Of its random choices.

    Example:
        >>> @prune(keep=8)
        ... @triton.autotune(configs, key=["M", "N", "K"])
        ... @triton.jit
        ... def matmul(a, b, c, M, N, K, BLOCK_M: tl.constexpr, BLOCK_N: tl.constexpr): ...
    """
    is_count = isinstance(keep, int) and not isinstance(keep, bool) and keep >= 1
    is_share = isinstance(keep, float) and 0 < keep <= 1
    if not (is_count or is_share):
        raise ValueError(f"keep is {keep!r}, but must be a whole number from 1, or a share above 0 and up to 1.0")
    whole_number("seed", seed)

    def attach(kernel: Any) -> Any:
        autotuner = kernel
        while not isinstance(autotuner, Autotuner):  # `triton.heuristics` may stand between
            autotuner = getattr(autotuner, "fn", None)
            if autotuner is None:
                raise TypeError("@prune(...) must stand above @triton.autotune(...)")
        pruner = Pruner(autotuner, keep, seed)
        autotuner.prune_configs = pruner.prune_configs
        autotuner._bench = pruner.bench
        return kernel

    return attach


class Pruner:
    """Times configs one by one while Triton asks which to keep, then answers Triton's own timing from memory."""

    def __init__(self, autotuner: Any, keep: int | float, seed: int) -> None:
        self._autotuner = autotuner
        self._keep = keep
        self._seed = seed
        self._triton_prune = autotuner.prune_configs
        self._triton_bench = autotuner._bench
        self._timings: dict[Any, Any] = {}  # by config, as Triton's benchmark gave them

    def bench(self, *arguments: Any, config: Any, **keywords: Any) -> Any:
        if config in self._timings:
            return self._timings[config]
        return self._triton_bench(*arguments, config=config, **keywords)

    def prune_configs(self, keywords: dict[str, Any]) -> list[Any]:
        configs = self._triton_prune(keywords)
        if keywords.get("warmup", True):  # compiling ahead of time, with no real arguments
            return configs
        timed = self._search(configs, keywords)
        if len(timed) == 1 and len(configs) > 1:
            # Given one config Triton skips its benchmark, and with it the `reset_to_zero` that would have followed.
            return timed * 2
        return timed

    def _search(self, configs: list[Any], keywords: dict[str, Any]) -> list[Any]:
        """Returns the configs that it has timed."""
        autotuner = self._autotuner
        arguments = {name: value for name, value in (autotuner.nargs | keywords).items() if name in autotuner.arg_names}
        tensors = list(_tensors(arguments.values()))
        gpu = next((torch.cuda.get_device_properties(tensor.device) for tensor in tensors if tensor.is_cuda), None)
        dtypes = [str(value.dtype) for value in arguments.values() if hasattr(value, "dtype")]
        gpu_name = gpu.name if gpu else "host"
        units = gpu.multi_processor_count if gpu else 0
        prior = GemmPrior(device=device_for(gpu_name, units), item_bytes=tensors[0].itemsize) if tensors else None
        search = ShapeSearch([inspect.getsource(autotuner.base_fn), gpu_name, dtypes], prior)
        config_of = dict(zip(distinct_schedules("triton", map(_knobs, configs)), configs, strict=True))
        problem = Problem(
            sizes=_sizes(autotuner.keys, arguments),
            blocks={schedule: _grid_size(arguments | keywords, config) for schedule, config in config_of.items()},
            units=units,
        )
        snapshot = Snapshot(tensors)
        self._timings = {}

        def measure(schedule: Schedule) -> float | None:
            config = config_of[schedule]
            try:
                self._timings[config] = self._triton_bench(*autotuner.nargs.values(), config=config, **keywords)
            finally:
                snapshot.restore()
            median_ms = float(np.ravel(self._timings[config])[0])
            return 1e3 * median_ms if 0 < median_ms < math.inf else None

        trials = self._keep if isinstance(self._keep, int) else max(1, int(self._keep * len(configs) + ROUNDING))
        timed = search.search(problem, trials, measure, np.random.default_rng(self._seed))
        return [config_of[schedule] for schedule in timed]


class Snapshot:
    """Copies of the memory that tensors span, to undo a trial's writes.

    It works on raw bytes, as a kernel does, so it takes any dtype, strides and autograd state.
    """

    def __init__(self, tensors: Iterable[torch.Tensor]) -> None:
        self._spans = [_span(tensor) for tensor in tensors if tensor.numel()]
        self._copies = [span.clone() for span in self._spans]

    def restore(self) -> None:
        for span, copy in zip(self._spans, self._copies, strict=True):
            if not torch.equal(span, copy):  # an input's memory may be read-only
                span.copy_(copy)


def _span(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes from a tensor's first value to its last."""
    values = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    span = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    offset_bytes = tensor.storage_offset() * tensor.itemsize
    return span.set_(tensor.untyped_storage(), offset_bytes, size=(values * tensor.itemsize,), stride=(1,))


def _tensors(values: Iterable[Any]) -> Iterator[torch.Tensor]:
    """Also those inside tuples, tensor descriptors and `triton.reinterpret`'s wrappers."""
    for value in values:
        if isinstance(value, torch.Tensor):
            yield value
        elif isinstance(value, tuple | list):
            yield from _tensors(value)
        elif getattr(value, "base", None) is not None:
            yield from _tensors([value.base])


def _knobs(config: Any) -> dict[str, Any]:
    knobs = config.all_kwargs()
    if config.pre_hook:
        knobs["pre_hook"] = getattr(config.pre_hook, "__qualname__", "hook")
    return knobs


def _sizes(keys: Iterable[str], arguments: Arguments) -> dict[str, Any]:
    """The values of the autotuner's keys. A tuple, such as a shape, gives one for each of its items."""
    sizes: dict[str, Any] = {}
    for name in keys:
        value = arguments.get(name)
        if isinstance(value, tuple):
            items = {f"{name}[{index}]": item for index, item in enumerate(value)}
            sizes |= _sizes(items, items)
        elif value is not None and not any(True for _ in _tensors([value])):
            sizes[name] = as_knob(value)
    return sizes


def _grid_size(arguments: Arguments, config: Any) -> int:
    grid = arguments["grid"]
    if callable(grid):
        try:
            grid = grid({**arguments, **config.all_kwargs()})
        except KeyError:  # it reads a default, or a value that `triton.heuristics` adds later
            return 1
    return max(1, int(math.prod(grid)))
