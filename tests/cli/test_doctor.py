"""`costmodel doctor` on sound and broken machines. Its GPUs are the mock driver's, and run on the stand-in for CuPy."""

import os
import re
import subprocess
import sys

import pytest

from collectors.cuda import installation

# The emulation would take minutes over the usual task.
DOCTOR = """
import sys
from costmodel.cli import doctor, main
doctor.TASK = "linear-8x8x16"
sys.argv[:1] = ["costmodel", "doctor"]
main.main()
"""
PATIENT = "limit_s=600"
NO_CPU = {"CC": "no-such-cc"}  # it also spares a test the CPU's checks
LINE = re.compile(r"^(ok|FAILED|skipped) +(.{16})(.*)$", re.MULTILINE)


@pytest.fixture
def doctor(mock_driver):
    """Returns the exit status, and each check's outcome and text."""

    def run(option=PATIENT, before="", **settings):
        environment = mock_driver | {"MOCK_SMS": "2"} | {name: str(value) for name, value in settings.items()}
        command = [sys.executable, "-c", before + DOCTOR, option]
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        assert "Traceback" not in done.stderr, done.stderr
        lines = LINE.findall(done.stdout)
        return done.returncode, {name.strip(): f"{outcome}: {text}" for outcome, name, text in lines}

    return run


def failures(checks):
    return [name for name, text in checks.items() if text.startswith("FAILED")]


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def test_a_sound_machine_passes_on_each_device(doctor):
    status, checks = doctor(MOCK_CAPABILITY=75)
    assert status == 0 and all(text.startswith("ok") for text in checks.values()), checks
    devices = {f"{device} {part}" for device in ("cpu", "cuda:0") for part in ("worker", "kernel")}
    assert checks.keys() == {"cache", "C compiler", "driver", "NVRTC", "CuPy"} | devices


def test_a_kernel_that_the_compiler_gets_wrong_fails(doctor, tmp_path):
    # Its kernels return at once, and write nothing.
    compiler = script(
        tmp_path / "cc", r"""[ -f kernel.c ] && sed -i 's/^void kernel(.*{/& return;/' kernel.c; cc "$@" """
    )
    status, checks = doctor(CC=compiler, MOCK_GPUS=0)
    assert (status, failures(checks)) == (1, ["cpu kernel"])
    assert "wrong_result" in checks["cpu kernel"]
    assert checks["CuPy"] == "skipped: only a GPU needs it"


def test_each_fault_is_named_though_others_come_before_it(doctor, tmp_path):
    (tmp_path / "file").touch()
    compiler = script(
        tmp_path / "cc", """[ "$1" = -O2 ] && [ -f kernel.c ] && echo "no omp.h" >&2 && exit 1; cc "$@" """
    )
    status, checks = doctor(COSTMODEL_CACHE=tmp_path / "file/cache", CC=compiler, MOCK_INIT_STATUS=803)
    assert (status, failures(checks)) == (1, ["cache", "C compiler", "driver"])
    assert "name another in COSTMODEL_CACHE" in checks["cache"]
    assert "cannot build with OpenMP; install gcc" in checks["C compiler"]
    assert "reboot" in checks["driver"]


@pytest.mark.skipif(installation.nvrtc_version().major != 13, reason="needs the packages of CUDA 13")
def test_packages_that_are_newer_than_the_driver_fail(doctor, mock_driver, tmp_path):
    (tmp_path / "cupy_cuda13x-14.2.0.dist-info").mkdir()
    path = os.pathsep.join([mock_driver["PYTHONPATH"], str(tmp_path)])
    status, checks = doctor(MOCK_CUDA=12040, PYTHONPATH=path, **NO_CPU)
    assert (status, failures(checks)) == (1, ["C compiler", "NVRTC", "CuPy"])
    assert "install gcc, or name one in CC" in checks["C compiler"]
    assert 'pip install ".[cuda12]"' in checks["NVRTC"] and 'pip install ".[cuda12]"' in checks["CuPy"]


def test_a_cupy_that_cannot_run_fails(doctor, mock_driver, tmp_path):
    (tmp_path / "cupy.py").write_text("raise RuntimeError('cuda_fp16.h was not found')")
    status, checks = doctor(PYTHONPATH=os.pathsep.join([str(tmp_path), mock_driver["PYTHONPATH"]]), **NO_CPU)
    assert (status, failures(checks)) == (1, ["C compiler", "CuPy"])
    assert "cuda_fp16.h was not found" in checks["CuPy"] and "pip install" in checks["CuPy"]


def test_a_gpu_on_which_no_worker_starts_fails(doctor):
    # The driver lists it, and the runtime cannot open it.
    one_gpu = "from costmodel.cli import doctor; doctor._usable_gpus = lambda checklist: ['cuda:1']"
    status, checks = doctor(before=one_gpu, MOCK_GPUS=2, EMULATED_MACHINE='{"gpus": 1}', **NO_CPU)
    assert (status, failures(checks)) == (1, ["C compiler", "cuda:1 worker"])
    assert "no worker starts on h100" in checks["cuda:1 worker"]


def test_a_check_that_hangs_is_given_up_and_leaves_no_files(doctor, tmp_path):
    compiler = script(tmp_path / "cc", """[ -f kernel.c ] && sleep 999; cc "$@" """)
    status, checks = doctor("limit_s=1", CC=compiler, COSTMODEL_CACHE=tmp_path / "cache")
    assert (status, failures(checks)) == (1, ["C compiler"])
    assert "no answer within 1 s" in checks["C compiler"]
    assert checks["driver"] == "skipped: no time is left"
    assert list((tmp_path / "cache").iterdir()) == []
