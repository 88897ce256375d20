"""The real cuda-bindings against tests/emulated_gpu/mock_driver.c. Each test needs a new process."""

import json
import os
import subprocess
import sys
import textwrap
import tomllib

import pytest

from collectors.cuda import installation
from collectors.device import Device
from costmodel.data.replay import recorded_devices
from tests.support import ROOT

PRELUDE = """
import json, os, struct, warnings
from collectors.errors import DeviceError
from collectors.targets import find_targets

def refusal(name):
    try:
        find_targets(name)
    except DeviceError as error:
        return str(error)
"""
CUDA_12_4 = 12040
EXCLUSIVE_PROCESS = 3

needs_nvrtc_13 = pytest.mark.skipif(installation.nvrtc_version().major != 13, reason="needs the packages of CUDA 13")


@pytest.fixture
def answer(mock_driver):
    """Runs a script with the mock's settings, and returns what it leaves in `answer`."""

    def run(script, **settings):
        program = f"{PRELUDE}\n{textwrap.dedent(script)}\nprint(json.dumps(answer))"
        environment = mock_driver | {name: str(value) for name, value in settings.items()}
        done = subprocess.run([sys.executable, "-c", program], env=environment, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    return run


def test_a_live_h100_is_described_like_the_recorded_one(answer):
    script = """
        answer = [(t.device.json, t.ordinal, t.hardware, t.exclusive_process) for t in find_targets("auto")]
    """
    devices, ordinals, hardware, exclusive = zip(*answer(script, MOCK_GPUS=2), strict=True)
    assert set(map(Device.from_json, devices)) == {recorded_devices("h100")["h100"]}
    assert (ordinals, exclusive) == ((0, 1), (False, False))
    assert hardware[1] == "GPU-e1e1e1e1-e1e1-e1e1-e1e1-e1e1e1e1e1e1"


def test_exclusive_mode_and_an_open_context_are_noticed(answer):
    script = """
        from collectors.platforms import platform_of
        answer = [(t.exclusive_process, platform_of(t.device).holds_device(t)) for t in find_targets("cuda")]
    """
    found = answer(script, MOCK_GPUS=2, MOCK_COMPUTE_MODE=EXCLUSIVE_PROCESS, MOCK_CONTEXT_ON=1)
    assert found == [[True, False], [True, True]]


def test_a_partition_is_rounded_up_and_gets_a_stream_of_its_own(answer):
    script = """
        from collectors.cuda.driver import ConfinedStream
        (target,) = find_targets("cuda:1/30sm")
        stream = ConfinedStream(target.ordinal, target.partition_sms).__cuda_stream__()
        answer = [target.device.name, target.device.units, stream, refusal("cuda:0/132sm"), refusal("cuda:2")]
    """
    name, units, stream, too_large, missing = answer(script, MOCK_GPUS=2)
    assert (name, units, stream) == ("h100-32sm", 32, [0, 1032])
    assert "1 to 131 SMs" in too_large
    assert "the last visible GPU is cuda:1" in missing


def test_tma_descriptors_list_axes_from_the_innermost(answer):
    script = """
        from collectors.cuda.tensor_map import encode_tensor_map
        tiled = encode_tensor_map(4096, (70, 264), 32, 48, None)
        im2col = encode_tensor_map(4096, (2, 9, 7, 64), 64, 128, (3, 2, 1))
        answer = [struct.unpack("32i", tiled), struct.unpack("32i", im2col)]
        try:
            encode_tensor_map(4098, (70, 264), 32, 48, None)
        except ValueError as error:
            answer.append(str(error))
    """
    tiled, im2col, misaligned = answer(script)
    float16, swizzle_64, swizzle_128, promote_128 = 6, 2, 3, 2  # from cuda.h
    assert tiled[:14] == [float16, 2, 4096, *(264, 70), 528, *(32, 48), *(1, 1), 0, swizzle_64, promote_128, 0]
    assert im2col[:10] == [float16, 4, 4096, *(64, 7, 9, 2), *(128, 896, 8064)]
    assert im2col[10:24] == [*(-1, -1), *(-1, -1), 64, 128, *(1, 2, 2, 1), 0, swizzle_128, promote_128, 0]
    assert "CUDA_ERROR_INVALID_VALUE" in misaligned


@needs_nvrtc_13
def test_a_gpu_that_cannot_be_used_leaves_the_cpu_and_names_the_fix(answer):
    cases = {
        "MOCK_CUDA=12040": 'pip install ".[cuda12]"',
        "MOCK_CUDA=11080": "12.0 is needed; update it",
        "MOCK_CAPABILITY=70": "cannot compile for the NVIDIA H100 80GB HBM3 (sm_70); run: pip uninstall",
        "MOCK_INIT_STATUS=803": "does not start (CUDA error 803)",
        "MOCK_INIT_STATUS=3": "'spawn'",
    }
    script = f"""
        answer = []
        for case in {list(cases)}:
            name, value = case.split("=")
            os.environ[name] = value
            with warnings.catch_warnings(record=True) as caught:
                (target,) = find_targets("auto")
            answer.append([target.device.kind, str(caught[0].message), refusal("cuda")])
            del os.environ[name]
    """
    for fix, (kind, warning, error) in zip(cases.values(), answer(script), strict=True):
        assert kind == "cpu" and fix in warning and fix in error


def test_a_cuda_12_driver_works_with_the_packages_of_cuda_12(answer):
    script = """
        from collectors import compilers
        from collectors.cuda import installation
        installation.nvrtc_version = compilers.nvrtc_version = lambda: installation.Version(12, 6)
        installation.CUPY_PACKAGES = {"cupy-cuda12x": 12}
        answer = [find_targets("auto")[0].device.name, compilers.command("cuda"), refusal("cuda:0/32sm")]
    """
    name, command, partition = answer(script, MOCK_CUDA=CUDA_12_4)
    assert name == "h100"
    assert "--no-cache" not in command
    assert "a partition needs CUDA 12.5" in partition


@pytest.mark.parametrize(
    ("extra", "runtime"), [("cuda", "nvidia-cuda-runtime"), ("cuda12", "nvidia-cuda-runtime-cu12")]
)
def test_each_extra_brings_the_headers_that_cupy_compiles_with(extra, runtime):
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert runtime in {requirement.partition(">")[0] for requirement in extras[extra]}


@pytest.mark.parametrize(
    ("gpus", "extra"),
    [("", "nvrtc"), ("580.65.06, 9.0", "cuda"), ("550.54.15, 9.0", "cuda12"), ("580.1, 8.0\n580.1, 7.0", "cuda12")],
)
def test_make_installs_the_extra_that_fits_the_driver(tmp_path, gpus, extra):
    tool = tmp_path / "nvidia-smi"
    tool.write_text(f"#!/bin/sh\necho '{gpus}'\n")
    tool.chmod(0o755)
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    dry_run = subprocess.check_output(["make", "-n", "-B", "install"], cwd=ROOT, env=environment, text=True)
    assert f'".[dev,{extra}]"' in dry_run
