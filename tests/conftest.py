import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from cuda.bindings import driver
from hypothesis import HealthCheck, settings

from collectors.collector import Collector
from collectors.records import measured_columns
from collectors.targets import find_targets

ROOT = Path(__file__).parents[1]
EMULATED_GPU = ROOT / "tests/emulated_gpu"

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    marks = {mark.name for mark in item.iter_markers()}
    if marks & {"gpu", "hopper"}:
        device = find_targets()[0].device
        if device.kind != "cuda" or ("hopper" in marks and device.capability != 90):
            pytest.skip("needs a Hopper GPU" if "hopper" in marks else "needs a GPU")
    if "slurm" in marks and not (
        os.environ.get("COSTMODEL_TEST_SLURM") and shutil.which("sinfo") and subprocess.run(["sinfo"]).returncode == 0
    ):
        pytest.skip("needs a Slurm cluster, and COSTMODEL_TEST_SLURM=1 to allow jobs on it")


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        cache = tmp_path_factory.mktemp("cache")
        patch.setenv("COSTMODEL_CACHE", str(cache))
        if "PYTEST_XDIST_WORKER" in os.environ:
            # No test depends on a timing, so the processes need not take turns. They share what they compile.
            patch.setenv("COSTMODEL_LOCKS", str(tmp_path_factory.mktemp("locks")))
            for name in ("binaries", "emulated"):
                shared = tmp_path_factory.getbasetemp().parent / name
                shared.mkdir(exist_ok=True)
                (cache / name).symlink_to(shared)
        yield


@pytest.fixture
def quiet_host(monkeypatch):
    """A busy neighbour can flag every row of a small task, which then leaves nothing to learn from."""
    monkeypatch.setattr("collectors.job.measured_columns", lambda *given: measured_columns(*given) | {"flags": None})


@pytest.fixture
def short_validation(monkeypatch):
    """On a test's few programs, the usual validation draws each of them many times, and costs more than the epoch."""
    monkeypatch.setattr("costmodel.models.trainer.VALIDATION_BATCHES", 2)


@pytest.fixture
def short_epochs(monkeypatch, short_validation):
    """For tests that need a trained model, but not a good one."""
    monkeypatch.setattr("costmodel.models.trainer.MIN_STEPS", 3)


@pytest.fixture(scope="session")
def cpu():
    return find_targets("cpu")[0]


@pytest.fixture
def collector(cpu):
    with Collector(cpu) as opened:
        yield opened


@pytest.fixture
def gpu_collector():
    with Collector(find_targets("cuda")[0]) as opened:
        yield opened


@pytest.fixture
def emulation(monkeypatch):
    """Replaces CuPy, the driver and NVML, here and in workers, with stand-ins that run CUDA source on the host.

    Call it with fields of `emulated_machine.Machine` to change the machine.
    """
    monkeypatch.setenv("PYTHONPATH", str(EMULATED_GPU))
    monkeypatch.syspath_prepend(EMULATED_GPU)
    real_modules = _forget_gpu_modules()
    import cupy
    import emulated_machine
    from host_library import keep_sources

    keep_sources(monkeypatch.setattr)
    cupy.emulated.patch_driver(monkeypatch.setattr)
    monkeypatch.setattr(driver, "cuInit", lambda flags: (driver.CUresult.CUDA_SUCCESS,))
    monkeypatch.setattr(driver, "cuDeviceGet", lambda ordinal: (driver.CUresult.CUDA_SUCCESS, ordinal))
    yield lambda **settings: monkeypatch.setenv(emulated_machine.VARIABLE, json.dumps(settings))
    cupy.emulated.release_contexts()
    _forget_gpu_modules()
    sys.modules.update(real_modules)


@pytest.fixture
def cupy(emulation):
    """The stand-in."""
    return sys.modules["cupy"]


def _forget_gpu_modules():
    """Takes CuPy, NVML and those of our modules that hold CuPy out of `sys.modules`, and returns them."""
    forgotten = {}
    for name, module in list(sys.modules.items()):
        package = name.partition(".")[0]
        holds_cupy = package in ("collectors", "costmodel") and "cp" in vars(module)
        if holds_cupy or package in ("cupy", "emulated_machine", "pynvml"):
            forgotten[name] = sys.modules.pop(name)
    return forgotten


@pytest.fixture(scope="session")
def mock_driver(tmp_path_factory, own_cache):
    """The environment of a process whose libcuda.so.1 is mock_driver.c, and whose CuPy is the stand-in."""
    folder = tmp_path_factory.mktemp("driver")
    compiler = ["cc", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run([*compiler, EMULATED_GPU / "mock_driver.c", "-ldl", "-o", folder / "libcuda.so.1"], check=True)
    return {
        **os.environ,
        "LD_LIBRARY_PATH": os.pathsep.join([str(folder), *filter(None, [os.environ.get("LD_LIBRARY_PATH")])]),
        "PYTHONPATH": os.pathsep.join(map(str, [EMULATED_GPU / "startup", EMULATED_GPU, ROOT])),
    }
