"""An operator for shapes that vary at run time: a few kernels, and a model of several devices to choose among them."""

import threading
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any

import numpy as np

from collectors.builder import Builder, Executable
from collectors.device import Device
from collectors.program import Source
from costmodel.data.groups import load_groups
from costmodel.dispatch.portfolio import choose_portfolio
from costmodel.kernels.arrays import library_of
from costmodel.kernels.schedule import Schedule
from costmodel.models.registry import ModelLike
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel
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


class DynamicKernel:
    """A linear layer or a convolution that takes `x` and `w` of any shapes.

    For each new shape the cost model picks among a few binaries. Only a binary's first use compiles and checks it.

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
        self._window = f"s{stride}" if padding is None else f"s{stride}p{padding}"
        self._device_name = device
        self._target = local_target(device)
        self._model = model
        self._checked: set[tuple[Source, ...]] = set()
        self._builder = Builder()
        self._lock = threading.Lock()
        self._kernel_for = lru_cache(MAX_CACHED_SHAPES)(self._choose)

    def __call__(self, x: Any, w: Any) -> Any:
        if library_of(x) is None or library_of(w) is None:
            raise TypeError(f"{self._operator} takes NumPy, torch or CuPy arrays")
        return self._kernel_for(x.shape, w.shape, x.dtype)(x, w)

    def _choose(self, x: Sequence[int], w: Sequence[int], dtype: Any) -> Kernel:
        device = self._target.device
        task = catalog.on_device(self._task(x, w, dtype), device)
        ranked = rank(task, device, self._model, within_portfolio(catalog.space(task, device), device)).schedules
        with self._lock:
            program = catalog.program(task, ranked[0], device)
            if program.sources not in self._checked:
                program = catalog.program(task, self._first_that_works(task, ranked), device)
                self._checked.add(program.sources)
            (executable,) = self._builder.link([program])
            assert isinstance(executable, Executable)
            return Kernel(task.name, catalog.parameters(task), executable, self._target)

    def _first_that_works(self, task: Operator, ranked: Sequence[Schedule]) -> Schedule:
        search = TaskSearch(task, RankedSearch.in_order(ranked))
        with open_runner(self._device_name) as runner:
            run_search([search], runner, Budget(trials=0))
            return choose_winner(task, search.history, runner).schedule

    def _task(self, x: Sequence[int], w: Sequence[int], dtype: Any) -> Operator:
        if self._operator == "linear" and len(x) == len(w) == 2 and x[1] == w[1]:
            return names.task(f"linear-{x[0]}x{w[0]}x{x[1]}", dtype)
        if self._operator == "conv2d" and len(x) == len(w) == 4:
            batch, height, width, channels = x
            outputs, filter_height, filter_width, filter_channels = w
            if channels == filter_channels and filter_height == filter_width:
                name = f"conv2d-b{batch}-{height}x{width}x{channels}-o{outputs}-f{filter_height}{self._window}"
                return names.task(name, dtype)
        wanted = "x[M,K] and w[N,K]" if self._operator == "linear" else "x[B,H,W,C] and w[O,F,F,C]"
        raise ValueError(f"{self._operator} takes {wanted}, but got {tuple(x)} and {tuple(w)}")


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
