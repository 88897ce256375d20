import ctypes
import hashlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from collectors.builder import Builder
from collectors.collector import Collector
from collectors.files import cache_folder, write_text
from collectors.targets import find_targets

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
        patch.setenv("COSTMODEL_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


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
    """Replaces CuPy, here and in workers, with a stand-in that runs CUDA source on the host."""
    folder, build = str(Path(__file__).parent / "emulated_gpu"), Builder.build
    monkeypatch.setenv("PYTHONPATH", folder)
    monkeypatch.syspath_prepend(folder)

    def build_and_keep_sources(*arguments):
        built = build(*arguments)
        for source, binary in built.items():
            assert hasattr(binary, "path"), binary.message
            name = hashlib.sha256(Path(binary.path).read_bytes()).hexdigest()
            write_text(cache_folder() / "emulated" / f"{name}.cu", source.text)
        return built

    monkeypatch.setattr(Builder, "build", build_and_keep_sources)
    users = ["cupy", "costmodel.backends.cuda.caller", "costmodel.backends.cuda.memory"]
    users += [f"collectors.cuda.{name}" for name in ("bench", "capture", "function", "launcher", "memory", "timer")]
    real = {name: sys.modules.pop(name) for name in users if name in sys.modules}
    import cupy

    monkeypatch.setitem(vars(ctypes.cdll), "libcuda.so.1", cupy.LIBCUDA)
    for name, encoder in cupy.ENCODERS.items():
        monkeypatch.setattr(cupy.driver, name, encoder)
    yield
    for name in users:
        sys.modules.pop(name, None)
    sys.modules.update(real)
