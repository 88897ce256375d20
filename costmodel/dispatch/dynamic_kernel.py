"""An operator for shapes that vary at run time: a few kernels, and a model of several devices to choose among them."""

import os
import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from collectors.builder import Builder
from collectors.device import Device
from collectors.program import Source
from costmodel.data.groups import load_groups
from costmodel.dispatch.portfolio import choose_portfolio
from costmodel.kernels.arrays import library_of
from costmodel.kernels.schedule import Schedule
from costmodel.models.interface import CostModel
from costmodel.models.registry import ModelLike
from costmodel.programs import catalog, traceable
from costmodel.programs.callable import Kernel
from costmodel.programs.traceable import Traceable
from costmodel.search.arguments import whole_number
from costmodel.search.budget import Budget
from costmodel.search.loop import TaskSearch, choose_winner, run_search
from costmodel.search.ranking import rank
from costmodel.search.runners import local_target, open_runner
from costmodel.search.strategies.ranked import RankedSearch
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.operators import Operator

MAX_CACHED_SHAPES = 1024


class DynamicKernel(Traceable):
    """A linear layer or a convolution that takes `x` and `w` of any shapes.

    For each new shape the cost model picks among a few binaries. Only a binary's first use compiles and checks it.
    In a compiled or exported graph it is one operator, whose sizes may be symbolic.

    Args:
        operator: linear, for `x[M,K]` and `w[N,K]`; or conv2d, for `x[B,H,W,C]` and `w[O,F,F,C]`.
        stride: Of a convolution.
        padding: Of a convolution. By default it is half the filter's size, rounded down.
        device: A device of this host, as in `tune`.
        model: The cost model, as in `tune`.

    Example:
        >>> linear = costmodel.DynamicKernel("linear")
        >>> y = linear(x, w)
    """

    def __init__(
        self,
        operator: str,
        *,
        stride: int = 1,
        padding: int | None = None,
        device: str = "auto",
        model: ModelLike | None = None,
    ) -> None:
        if operator not in ("linear", "conv2d"):
            raise TaskError(f"unknown operator {operator!r}; use linear or conv2d")
        whole_number("stride", stride, minimum=1)
        whole_number("padding", padding or 0)
        self._operator = operator
        self._stride = stride
        self._padding = padding
        self._window = f"s{stride}" if padding is None else f"s{stride}p{padding}"
        self._device_name = device
        self._target = local_target(device)
        self._model = model
        self._checked: set[tuple[Source, ...]] = set()
        self._builder = Builder()
        self._lock = threading.Lock()
        self._kernel_for = lru_cache(MAX_CACHED_SHAPES)(self._choose)
        settings = {"stride": int(stride), "padding": padding and int(padding), "device": device}
        model_fields: dict[str, Any]
        if isinstance(model, CostModel):
            model_fields = {"model": None, "model_object": id(model)}  # only this process can find it
        else:
            model_fields = {"model": model and os.fspath(model)}
        super().__init__(operator, {"kind": "dynamic", "operator": operator, "settings": settings, **model_fields})

    def __reduce__(self) -> tuple[Any, ...]:
        return load_dynamic_kernel, (self.description, self._model)

    def __call__(self, x: Any, w: Any) -> Any:
        arrays = x, w
        return (traceable.call_operator(self, arrays) if traceable.is_traced(arrays) else self.run(arrays))[0]

    def run(self, arrays: Sequence[Any]) -> list[Any]:
        x, w = arrays
        if library_of(x) is None or library_of(w) is None:
            raise TypeError(f"{self._operator} takes NumPy, torch or CuPy arrays")
        return self._kernel_for(x.shape, w.shape, x.dtype).run(arrays)

    def result_types(self, tensors: Sequence[Any]) -> list[tuple[Sequence[Any], str]]:
        x, w = tensors
        self._check_shapes(x.shape, w.shape)
        pixels = []
        if self._operator == "conv2d":
            filter_size = w.shape[1]
            padding = filter_size // 2 if self._padding is None else self._padding
            pixels = [(size + 2 * padding - filter_size) // self._stride + 1 for size in x.shape[1:3]]
        return [((x.shape[0], *pixels, w.shape[0]), str(x.dtype).removeprefix("torch."))]

    def _choose(self, x: Sequence[int], w: Sequence[int], dtype: Any) -> Kernel:
        device = self._target.device
        task = catalog.on_device(self._task(x, w, dtype), device)
        ranked = rank(task, device, self._model, within_portfolio(catalog.space(task, device), device)).schedules
        with self._lock:
            program = catalog.program(task, ranked[0], device)
            if program.sources not in self._checked:
                program = catalog.program(task, self._first_that_works(task, ranked), device)
                self._checked.add(program.sources)
            return Kernel(task.name, catalog.parameters(task), program, self._target, self._builder)

    def _first_that_works(self, task: Operator, ranked: Sequence[Schedule]) -> Schedule:
        search = TaskSearch(task, RankedSearch.in_order(ranked))
        with open_runner(self._device_name) as runner:
            run_search([search], runner, Budget(trials=0))
            return choose_winner(task, search.history, runner).schedule

    def _task(self, x: Sequence[int], w: Sequence[int], dtype: Any) -> Operator:
        self._check_shapes(x, w)
        if self._operator == "linear":
            return names.task(f"linear-{x[0]}x{w[0]}x{x[1]}", dtype)
        batch, height, width, channels = x
        return names.task(f"conv2d-b{batch}-{height}x{width}x{channels}-o{w[0]}-f{w[1]}{self._window}", dtype)

    def _check_shapes(self, x: Sequence[int], w: Sequence[int]) -> None:
        if self._operator == "linear":
            wanted = "x[M,K] and w[N,K]"
            fits = len(x) == len(w) == 2 and x[1] == w[1]
        else:
            wanted = "x[B,H,W,C] and w[O,F,F,C]"
            fits = len(x) == len(w) == 4 and x[3] == w[3] and w[1] == w[2]
        if not fits:
            raise ValueError(f"{self._operator} takes {wanted}, but got {tuple(x)} and {tuple(w)}")


def load_dynamic_kernel(description: str, model: ModelLike | None = None) -> DynamicKernel:
    """Makes a described kernel again, with `model` if one is given. Saved modules name this function."""
    with traceable.reading(description) as fields:
        return DynamicKernel(fields["operator"], **fields["settings"], model=model or fields["model"])


def within_portfolio(schedules: Sequence[Schedule], device: Device) -> Sequence[Schedule]:
    """The schedules that run on the device's few binaries, or all of them if none of those can run the task."""
    if device.isas:  # a CPU has only a dozen kernels of its widest vectors
        return [schedule for schedule in schedules if schedule["isa"] == device.isas[0]]
    kernels = _shipped_portfolio(frozenset(schedule.family for schedule in schedules))
    return [schedule for schedule in schedules if catalog.kernel_of(schedule) in kernels] or schedules


@cache
def _shipped_portfolio(families: frozenset[str]) -> frozenset[Schedule]:
    """Chosen from the shipped GPU records of these families."""
    groups = []
    for group in load_groups("hopper"):
        rows = np.flatnonzero([schedule.family in families for schedule in group.schedules])
        if len(rows):
            groups.append(group.only(rows))
    return frozenset(choose_portfolio(groups) if groups else ())
