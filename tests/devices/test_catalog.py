"""The catalogue of GPUs, and the files that add to it."""

import math

import pytest

from costmodel.devices.catalog import GPUS, find_gpu, gpu_of
from costmodel.devices.log_names import named_device
from costmodel.errors import DeviceError
from tests.command_line import succeed


@pytest.mark.parametrize("gpu", GPUS.values(), ids=list(GPUS))
def test_a_gpus_figures_agree_with_each_other(gpu):
    assert find_gpu(gpu.name) is gpu and gpu_of(gpu.device) is gpu
    cycles_per_us = gpu.units * gpu.boost_mhz
    lanes = gpu.tflops["vector"] * 1e6 / cycles_per_us / 2
    assert min(abs(lanes / whole - 1) for whole in (64, 128, 192)) < 0.03
    # NVIDIA quotes the tensor rates of its largest GPUs at a clock below the boost.
    matrix_flops = gpu.peak_tflops("float16") * 1e6 / cycles_per_us
    assert gpu.arch == "sm_37" or 0.85 < matrix_flops / 2 ** round(math.log2(matrix_flops)) < 1.02


@pytest.mark.parametrize(
    ("given", "name"),
    [
        ("NVIDIA GeForce RTX 4090", "rtx-4090"),
        ("rtx4090", "rtx-4090"),
        ("a100", "a100-80gb-sxm"),
        ("NVIDIA A100-PCIE-40GB", "a100-40gb-pcie"),
        ("NVIDIA A100 80GB PCIe", "a100-80gb-pcie"),
        ("Tesla_V100-PCIE-32GB", "v100-pcie"),
        ("NVIDIA H100 80GB HBM3", "h100"),
        ("AMD Instinct MI210", "mi210"),
    ],
)
def test_a_gpu_is_found_by_the_names_that_people_and_drivers_use(given, name):
    assert find_gpu(given).name == name


def test_an_unknown_name_gets_the_nearest():
    with pytest.raises(DeviceError, match="rtx-4090"):
        find_gpu("rtx-4095")


def test_a_logs_gpu_keeps_the_figures_that_were_stored():
    assert named_device("a100", gpu=True).json == (
        '{"name":"a100","kind":"cuda","model":"a100","arch":"sm_80","units":108,"clock_mhz":1410,"near_bytes":167936,'
        '"l2_bytes":41943040,"l3_bytes":0,"block_shared_bytes":0,"threads_per_unit":2048,"memory_gb_s":1555,"isas":[]}'
    )


def test_a_file_describes_a_gpu_by_its_differences_from_another(tmp_path):
    path = tmp_path / "Half 4090.YAML"
    path.write_bytes("like: RTX 4090\r\nUnits: 64\r\ntflops: {int8: '100'}\r\n".encode("utf-16"))
    gpu = find_gpu(path)
    assert (gpu.name, gpu.units, gpu.memory_gb_s) == ("half-4090", 64, 1008)
    assert (gpu.peak_tflops("float16"), gpu.peak_tflops("int8")) == (82.6, 100)


@pytest.mark.parametrize(("line", "usable_gib"), [("", 14.4), ("inline_ecc: no", 15.4)])
def test_error_correction_is_inherited_and_can_be_turned_off(tmp_path, line, usable_gib):
    (tmp_path / "mine.yaml").write_text(f"like: t4\n{line}")
    assert round(find_gpu(tmp_path / "mine.yaml").free_memory_bytes / 2**30, 1) == usable_gib


@pytest.mark.parametrize(("written", "name"), [("Caf\u00e9s", "cafes"), ("Cafe\u0301s", "cafes"), ("", "mine")])
def test_a_files_name_is_the_same_however_its_accents_are_stored(tmp_path, written, name):
    (tmp_path / "mine.yaml").write_text(f"like: t4\nname: {written}", encoding="utf-8")
    assert find_gpu(tmp_path / "mine.yaml").name == name


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "key: value"),
        ("units: 4", "lacks arch, boost_mhz"),
        ("like: t4\nunit: 4", "unknown key 'unit'"),
        ("like: t5", "not a GPU"),
        ("like: t4\nmemory_gb: 16 GB", "without its unit"),
        ("like: t4\nunits: .nan", "above 0"),
        ("like: t4\ninline_ecc: maybe", "true or false"),
        ("like: t4\narch: sm_1", "nearest of"),
        ("like: t4\nname: l4", "cannot be its name"),
        ("like: t4\nname: '?'", "no Latin letter"),
        pytest.param("[" * 5000, "cannot read", id="nested"),
        pytest.param("#" * 70000, "larger than", id="large"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, message):
    (tmp_path / "mine.yaml").write_text(text)
    with pytest.raises(DeviceError, match=message):
        find_gpu(tmp_path / "mine.yaml")


def test_the_command_lists_every_gpu_or_shows_the_figures_of_some(tmp_path):
    assert set(GPUS) <= set(succeed("devices").split())
    (tmp_path / "mine.yaml").write_text("like: t4\nunits: 20\n")
    lines = [line.split() for line in succeed("devices", f"device=[t4,{tmp_path}/mine.yaml]").splitlines()]
    assert ["units", "40", "20"] in lines and ["float16", "65", "32.5"] in lines
