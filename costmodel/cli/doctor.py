"""`costmodel doctor` checks that this machine can build, check and time kernels, and prints the fix where it cannot."""

import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial

from collectors import compilers
from collectors.background import in_background
from collectors.builder import Builder
from collectors.collector import Collector
from collectors.cuda import installation
from collectors.cuda.nvml import driver_release
from collectors.errors import DeviceError, UserError
from collectors.files import cache_folder
from collectors.measurement import Status
from collectors.program import Source
from collectors.targets import find_targets
from costmodel.cli.options import Options
from costmodel.programs import catalog
from costmodel.tasks import names

FAILED = 1  # the exit status
TASK = "linear-256x256x256"
OPENMP_SOURCE = Source("c", "#include <omp.h>\nvoid kernel(void** arguments) { omp_get_max_threads(); }")
# CuPy compiles a kernel of its own for this copy, so it needs NVRTC and the runtime's headers.
CUPY_SCRIPT = """
import cupy, numpy
strided = cupy.asarray(numpy.arange(8, dtype="float16"))[::2]
assert strided.copy(order="C").get().tolist() == [0, 2, 4, 6]
print(cupy.__version__)
"""

Check = Callable[[], str]  # it returns what it found, or raises with the fix


class Checklist:
    """Runs checks against one deadline, and prints a line for each."""

    def __init__(self, limit_s: float) -> None:
        self._limit_s = limit_s
        self._deadline = time.monotonic() + limit_s
        self.failures: list[str] = []
        self.timed_out = False

    @property
    def remaining_s(self) -> float:
        return max(0, self._deadline - time.monotonic())

    def check(self, name: str, check: Check) -> bool:
        """Whether the check passes."""
        if self.timed_out:
            self.skip(name, "no time is left")
            return False
        try:
            self._print("ok", name, in_background(check).result(self.remaining_s))
            return True
        except (TimeoutError, subprocess.TimeoutExpired):
            self.timed_out = True
            problem = f"no answer within {self._limit_s:g} s; stop other jobs on this machine, or raise limit_s"
        except UserError as error:
            problem = str(error)
        except Exception as error:  # a broken installation can raise anything, and the other checks must still run
            problem = f"{type(error).__name__}: {error}"
        self.failures.append(name)
        self._print("FAILED", name, problem)
        return False

    def skip(self, name: str, reason: str) -> None:
        self._print("skipped", name, reason)

    def _print(self, outcome: str, name: str, text: str) -> None:
        print(f"{outcome:<9}{name:<16}{text}\n", end="", flush=True)  # one write, since GPUs are checked side by side


def run(options: Options) -> None:
    checklist = Checklist(options.number("limit_s", 0.01, 1e4))
    with ExitStack() as cleanup:
        if not checklist.check("cache", partial(_use_empty_cache, cleanup)):
            os.environ["COSTMODEL_CACHE"] = cleanup.enter_context(tempfile.TemporaryDirectory())
        if checklist.check("C compiler", _check_c_compiler):
            _check_device(checklist, "cpu")
        gpus = _usable_gpus(checklist)
        with ThreadPoolExecutor() as pool:
            list(pool.map(partial(_check_device, checklist), gpus))
    if not checklist.failures:
        print("This machine is ready.")
        return
    print(f"Failed: {', '.join(checklist.failures)}.", flush=True)
    if checklist.timed_out:
        os._exit(FAILED)  # an orderly exit would wait for the check that hangs
    sys.exit(FAILED)


def _usable_gpus(checklist: Checklist) -> list[str]:
    """Checks what all GPUs need, and returns their names if it works."""
    if not checklist.check("driver", _check_driver):
        return []
    count = installation.gpu_count()
    if count == 0:
        checklist.skip("NVRTC", "only a GPU needs it")
        checklist.skip("CuPy", "only a GPU needs it")
        return []
    nvrtc_works = checklist.check("NVRTC", _check_nvrtc)
    cupy_works = checklist.check("CuPy", partial(_check_cupy, checklist.remaining_s))
    if nvrtc_works and cupy_works:
        return [f"cuda:{ordinal}" for ordinal in range(count)]
    return []


def _check_device(checklist: Checklist, name: str) -> None:
    collectors: list[Collector] = []

    def start_worker() -> str:
        (target,) = find_targets(name)
        collectors.append(Collector(target))
        with collectors[0].exclusive():
            collectors[0].start_worker()
        mode = ", in exclusive-process mode" if target.exclusive_process else ""
        return f"runs on {target.device.name}{mode}"

    if checklist.check(f"{name} worker", start_worker):
        checklist.check(f"{name} kernel", partial(_check_kernel, collectors[0]))


def _use_empty_cache(cleanup: ExitStack) -> str:
    """Makes the later checks really compile, on the file system from which kernels are usually loaded."""
    folder = cache_folder()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        empty = cleanup.enter_context(tempfile.TemporaryDirectory(dir=folder, ignore_cleanup_errors=True))
    except OSError as error:
        raise DeviceError(f"cannot write to {folder} ({error.strerror}); name another in COSTMODEL_CACHE") from None
    os.environ["COSTMODEL_CACHE"] = empty
    return f"{folder} is writable"


def _check_c_compiler() -> str:
    version = compilers.version(compilers.command("c"))
    try:
        Builder().require(OPENMP_SOURCE)
    except DeviceError as error:
        raise DeviceError(f"{version} cannot build with OpenMP; install gcc, or name it in CC\n{error}") from None
    return f"{version}, with OpenMP"


def _check_driver() -> str:
    count = installation.gpu_count()
    if count == 0:
        return "no NVIDIA GPU is visible, so kernels run on the CPU"
    release = driver_release() or "of unknown release"
    return f"{release}, for CUDA {installation.driver_version()}; visible GPUs: {count}"


def _check_nvrtc() -> str:
    installation.check_nvrtc()
    return str(installation.nvrtc_version())


def _check_cupy(limit_s: float) -> str:
    """In another process, because a context in this one would shut workers out of an exclusive-process GPU."""
    installation.check_cupy()
    script = subprocess.run([sys.executable, "-P", "-c", CUPY_SCRIPT], capture_output=True, text=True, timeout=limit_s)
    if script.returncode:
        cause = script.stderr.strip().rpartition("\n")[2]
        raise DeviceError(
            f"it cannot copy an array on cuda:0 ({cause}); "
            f"unless another process holds that GPU, run: {installation.install_command()}"
        )
    return f"{script.stdout.strip()}, and it copies a strided array"


def _check_kernel(collector: Collector) -> str:
    device = collector.target.device
    task = catalog.on_device(names.task(TASK), device)
    space = catalog.space(task, device)
    # The last family asks most of the device, such as TMA on Hopper.
    schedule = next(schedule for schedule in space if schedule.family == space[-1].family)
    with collector:
        (result,) = collector.measure(catalog.check_data(task, device), [catalog.program(task, schedule, device)])
    kernel = f"{task.name} in {task.dtype}, family {schedule.family}"
    if result.status is not Status.OK:
        raise DeviceError(
            f"{kernel}, ended as {result.status}; try another release of the compiler or driver, "
            f"and report a bug if that does not help\n{result.message}"
        )
    doubt = f" ({', '.join(result.flags)}, so the time is in doubt)" if result.flags else ""
    return f"{kernel}, is right and was measured at {result.latency_us:.1f} µs{doubt}"
