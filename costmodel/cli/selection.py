"""The tasks that `task=`, `expression=`, `network=`, `module=`, `tasks=` and `kernel=` ask for."""

import itertools
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from collectors.device import Target
from collectors.errors import UserError
from costmodel.cli.options import Options, whole
from costmodel.programs.custom import CustomKernel, CustomTask
from costmodel.tasks import names
from costmodel.tasks.errors import TaskError
from costmodel.tasks.expressions import expression
from costmodel.tasks.networks import network_tasks
from costmodel.tasks.operators import Operator, Task
from costmodel.tasks.tables import read_task_list

ListedTask = tuple[Task, str | None]

_run_numbers = itertools.count()


def selected_tasks(
    options: Options,
    compiled_for: Target | None = None,
    task_named: Callable[[str], Task] = names.task,
    freezing: bool = False,
) -> list[ListedTask]:
    """Each task, with the network that it was listed under.

    A `module=` gives its layers, or with `compiled_for` the fused kernels that torch.compile runs on that device.
    With `freezing`, they are those of that option, whatever the module's file says.
    """
    dtype = selected_dtype(options)
    selected = []
    for task, network in _listed(options, dtype, compiled_for, task_named, freezing):
        if task.is_operator and not task.dtype:
            task = task.with_dtype(dtype)
        selected.append((task, network))
    if not selected:
        raise UserError(
            "there is no task; say what to work on, with task=NAME, expression=TEXT, network=NAME, module=FILE.py, "
            "tasks=FILE.csv or kernel=FILE.py"
        )
    return selected


def selected_dtype(options: Options) -> str | None:
    return names.dtype_name(options.text("dtype")) if options.given("dtype") else None


def _listed(
    options: Options, dtype: str | None, compiled_for: Target | None, task_named: Callable[[str], Task], freezing: bool
) -> Iterator[ListedTask]:
    if options.given("task"):
        yield from ((task_named(str(name)), None) for name in options.items("task"))
    if options.given("expression"):
        frozen = list(map(str, options.items("frozen"))) if options.given("frozen") else []
        yield expression(options.text("expression"), options.raw("shapes"), frozen=frozen), None
    if options.given("network"):
        batches = [whole("batch", size, 1) for size in options.items("batch")] if options.given("batch") else None
        for network in map(str, options.items("network")):
            yield from ((task, network.lower()) for task in network_tasks(network, batches))
    elif options.given("batch"):
        raise UserError("batch= applies only to network=")
    if options.given("module"):
        path = options.path("module")
        yield from ((task, path.stem.lower()) for task in _module_tasks(path, dtype, compiled_for, freezing))
    if options.given("tasks"):
        for listed in read_task_list(options.path("tasks")):
            try:
                yield _listed_task(listed.name, listed.dtype, listed.sizes), listed.network
            except TaskError as error:
                raise TaskError(f"{listed.place}: {error}") from None
    if options.given("kernel"):
        yield from ((task, None) for task in _custom_tasks(options.path("kernel")))


def _listed_task(name: str, dtype: str | None, sizes: str | None) -> Task:
    dtype = dtype and names.dtype_name(dtype)
    try:
        expression_task = names.recorded_expression(name, dtype, sizes)
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise TaskError(f"its sizes are not an expression's, as records have them: {error}") from None
    return expression_task or names.task(name, dtype)


def _module_tasks(
    path: Path, dtype: str | None, compiled_for: Target | None, freezing: bool = False
) -> Iterable[Operator]:
    """Each task as often as it runs."""
    # Imported here, since they load torch.
    from costmodel.cli.backend_tasks import backend_tasks
    from costmodel.graphs.modules import extract_tasks

    if compiled_for is None:
        return extract_tasks(*user_module(path)).elements()
    found = module_file(path)
    compile_options = dict(found.get("COMPILE_OPTIONS") or {})
    if freezing:
        compile_options["freezing"] = True
    try:
        return backend_tasks(found["MODULE"], found["INPUTS"], compiled_for, dtype, compile_options)
    except TaskError as error:
        layers = extract_tasks(*user_module(path))  # afresh, since the module has been moved
        warnings.warn(f"{error}; so its plain layers are tuned, which torch.compile will not run", stacklevel=1)
        return layers.elements()


def user_module(path: Path) -> tuple[Any, Any]:
    found = module_file(path)
    return found["MODULE"], found["INPUTS"]


def module_file(path: Path) -> dict[str, Any]:
    found = _run("module", path)
    if not {"MODULE", "INPUTS"} <= found.keys():
        raise UserError(f"{path} must set MODULE to an nn.Module, and INPUTS to a tuple of example inputs")
    return found


def _run(option: str, path: Path) -> dict[str, Any]:
    """Runs the user's own file, as Python would."""
    if not path.is_file() or path.suffix != ".py":
        raise UserError(f"{option}= takes a Python file, and {path} is not one")
    # Dynamo finds a function's globals by importing its module, so each run stays in `sys.modules` under its own name.
    module = ModuleType(f"costmodel_user_file_{next(_run_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module
    exec(compile(path.read_bytes(), path, "exec"), vars(module))
    return vars(module)


def _custom_tasks(path: Path) -> list[CustomTask]:
    tasks = _run("kernel", path).get("TASKS")
    if not isinstance(tasks, list | tuple) or not tasks or not all(isinstance(task, CustomTask) for task in tasks):
        raise UserError(f"{path} must set TASKS to a list of tasks, each from {CustomKernel.__name__}(...).task(...)")
    return list(tasks)
