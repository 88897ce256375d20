"""A pruner for `triton.autotune` that learns from every timing that it sees, across shapes and runs."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from triton.runtime.autotuner import Autotuner

from costmodel.kernels.schedule import Schedule, as_knob
from costmodel.search.shapes import Problem, ShapeSearch

__all__ = ["prune"]


def prune(keep: int | float = 8, *, seed: int = 0) -> Callable[[Any], Any]:
    """Put it above `@triton.autotune`. For each new key it times only `keep` configs: a number, or a share of them."""
    if isinstance(keep, bool) or not (keep >= 1 if isinstance(keep, int) else 0 < keep <= 1):
        raise ValueError(f"keep is {keep!r}, but must be a whole number from 1, or a share above 0 and up to 1.0")

    def attach(kernel: Any) -> Any:
        tuner = kernel
        while not isinstance(tuner, Autotuner):  # `triton.heuristics` may stand between
            if (tuner := getattr(tuner, "fn", None)) is None:
                raise TypeError("@prune(...) must stand above @triton.autotune(...)")
        Pruner(tuner, keep, seed)
        return kernel

    return attach


class Pruner:
    """Times configs one by one while Triton asks which to keep, then answers Triton's own timing from memory."""

    def __init__(self, tuner: Any, keep: int | float, seed: int) -> None:
        self._tuner, self._keep, self._seed = tuner, keep, seed
        self._their_prune, self._their_bench = tuner.prune_configs, tuner._bench
        self._timings: dict[Any, Any] = {}
        tuner.prune_configs, tuner._bench = self._prune, self._bench

    def _bench(self, *arguments: Any, config: Any, **meta: Any) -> Any:
        return (
            self._timings[config] if config in self._timings else self._their_bench(*arguments, config=config, **meta)
        )

    def _prune(self, meta: dict[str, Any]) -> list[Any]:
        configs, tuner = self._their_prune(meta), self._tuner
        if meta.get("warmup", True):  # compiling ahead of time, with no real arguments
            return configs
        count = self._keep if isinstance(self._keep, int) else max(1, int(self._keep * len(configs) + 1e-9))
        named = {name: value for name, value in (tuner.nargs | meta).items() if name in tuner.arg_names}
        by_schedule = {_schedule(config): config for config in configs}
        gpu = next((value.device for value in named.values() if getattr(value, "is_cuda", False)), None)
        facts = torch.cuda.get_device_properties(gpu) if gpu else None
        dtypes = [str(value.dtype) for value in named.values() if hasattr(value, "dtype")]
        memory = ShapeSearch([inspect.getsource(tuner.base_fn), facts.name if facts else "host", dtypes])
        problem = Problem(
            sizes={name: as_knob(named[name]) for name in tuner.keys if name in named and np.isscalar(named[name])},
            blocks={schedule: _blocks(meta["grid"], named | meta, c) for schedule, c in by_schedule.items()},
            units=facts.multi_processor_count if facts else 0,
        )
        self._timings = {}
        with _restoring(named) as restore:
            measure = partial(self._measure, by_schedule, meta, restore)
            tried = memory.search(problem, count, measure, np.random.default_rng(self._seed))
        return [by_schedule[schedule] for schedule in tried]

    def _measure(
        self, configs: Mapping[Schedule, Any], meta: dict[str, Any], restore: Callable[[], None], schedule: Schedule
    ) -> float | None:
        config = configs[schedule]
        timing = self._timings[config] = self._their_bench(*self._tuner.nargs.values(), config=config, **meta)
        restore()
        milliseconds = float(np.ravel(timing)[0])
        return 1e3 * milliseconds if 0 < milliseconds < math.inf else None


def _schedule(config: Any) -> Schedule:
    hook = {"pre_hook": getattr(config.pre_hook, "__qualname__", "hook")} if config.pre_hook else {}
    return Schedule.of("triton", **{name: as_knob(value) for name, value in (config.all_kwargs() | hook).items()})


def _blocks(grid: Any, named: dict[str, Any], config: Any) -> int:
    try:
        return max(1, int(math.prod(grid(named | config.all_kwargs()) if callable(grid) else grid)))
    except KeyError:  # it reads a value that `triton.heuristics` adds later
        return 1


@contextmanager
def _restoring(named: dict[str, Any]) -> Iterator[Callable[[], None]]:
    """Yields what undoes a trial's writes to the arguments, and calls it at the end, whatever happens."""
    bases = (getattr(value, "base", value) for value in named.values())  # a tensor descriptor's, or a wrapper's
    tensors = [base.data for base in bases if isinstance(base, torch.Tensor)]
    # A broadcast axis holds one value, and cannot be written through.
    views = [
        t.as_strided([n if step else min(n, 1) for n, step in zip(t.shape, t.stride(), strict=True)], t.stride())
        for t in tensors
    ]
    saved = [view.clone() for view in views]

    def restore() -> None:
        for view, copy in zip(views, saved, strict=True):
            view.copy_(copy)

    try:
        yield restore
    finally:
        restore()
