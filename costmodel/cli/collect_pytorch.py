"""`costmodel collect runtime=pytorch`"""

from collectors.device import Target
from collectors.errors import UserError
from collectors.job import Report
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.selection import selected_tasks, user_module
from costmodel.kernels.library import LibraryKernel, library_kernel
from costmodel.latency.collecting import collect_pytorch
from costmodel.latency.lowering import launches_of
from costmodel.latency.suite import standard_kernels
from costmodel.latency.torch_calls import TORCH_DTYPES
from costmodel.latency.tracing import trace_eager
from costmodel.programs import catalog


def collect(options: Options, target: Target) -> Report:
    for option in ("expression", "kernel"):
        if options.given(option):
            raise UserError(f"PyTorch has no one kernel for {option}=; use task=, network=, module= or tasks=")
    if options.choice("cache", ("cold", "warm")) != "cold":
        raise UserError("cache= applies only to our own kernels")
    dtypes = [str(dtype).lower() for dtype in options.items("dtype")] if options.given("dtype") else []
    if unknown := [dtype for dtype in dtypes if dtype not in TORCH_DTYPES]:
        raise UserError(f"dtype is {unknown[0]!r}, but must be among {', '.join(TORCH_DTYPES)}")
    lists = [_kernels(options, dtype) for dtype in dtypes or [catalog.default_dtype(target.device)]]
    kernels = [pair for listed in lists for pair in listed.items()]
    shard = dict(kernels[options.whole("shard") :: options.whole("shards", 1)])
    with progress_bars() as progress:
        return collect_pytorch(shard, target, options.path("out"), options.whole("repeats", 1), progress)


def _kernels(options: Options, dtype: str) -> dict[LibraryKernel, str | None]:
    """Each kernel, with the network that it was listed under."""
    if options.given("module"):
        path = options.path("module")
        trace = trace_eager(*user_module(path), dtype=TORCH_DTYPES[dtype])
        launches = [launch for call in trace.calls for launch in launches_of(call.operation)]
        return {launch.kernel: path.stem.lower() for launch in launches if launch.has_rule}
    if options.given("task"):
        return {library_kernel(str(name), dtype): None for name in options.items("task")}
    if options.given("network") or options.given("tasks"):
        return {library_kernel(task.name, task.dtype or dtype): network for task, network in selected_tasks(options)}
    return dict.fromkeys(standard_kernels(options.whole("programs", 1), dtype, options.whole("seed")))
