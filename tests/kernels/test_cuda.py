import hashlib
import random
import runpy
import struct
import subprocess
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.builder import Binary, Builder
from collectors.collector import Collector
from collectors.platforms import platform_of
from collectors.program import TensorMap
from collectors.targets import find_targets
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.search.budget import Budget
from costmodel.search.runners import LiveRunner
from costmodel.search.tuner import Tuner
from costmodel.vendor import compare
from tests.support import A100, H100, T4, gpu, measure

DEVICES = [T4, A100, gpu("rtx-4090", "sm_89", 128, 99), H100, gpu("b200", "sm_100", 148, 227)]
RAGGED = [
    "linear-1x128x1",
    "linear-197x1000x264",
    "linear-33x7x129",
    "conv2d-b2-15x9x64-o72-f3s2",
    "conv2d-b1-30x30x3-o10-f7s2",
]


# Of each family's preprocessed source for one schedule. The first two are also those of the kernels that were timed.
PINNED = {
    "mma": ("conv2d-b1-14x14x64-o64-f3s1", "float16", 1, "dadaa799c51fcc86"),
    "wgmma": ("linear-256x256x256", "float16", 1, "d4c0144fe47d7cbf"),
    "outer": ("linear-256x256x256", "float32", 2, "2f06f7c2313b8aa8"),
    "dot": ("conv2d-b1-14x14x64-o64-f3s1", "float32", 2, "faa1a432533a4f96"),
    "winograd": ("conv2d-b1-14x14x64-o64-f3s1", "float32", 1, "90b7b6c02dc8208e"),
    "rows": ("softmax-64x64", "float32", 1, "37978710d2ef7eec"),
    "nest": ("maxpool-b1-14x14x64-f3s2", "float32", 1, "2f08302d1481baa7"),
    "gemv": ("linear-1x256x256", "float32", 1, "b20e79844e5123fd"),
    "window": ("depthwise-b1-14x14x64-f3s1", "float32", 1, "ccd4f2d31554d3d5"),
}


def families(name, dtype, device):
    return {schedule.family for schedule in catalog.space(costmodel.task(name, dtype), device)}


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
def test_every_family_compiles_for_every_architecture(device):
    sources = [platform_of(device).harness(device)]
    names = ["linear-256x256x256", "conv2d-b1-14x14x64-o64-f3s1", "attention-b1-h2-64x64x64", "softmax-64x64"]
    picker = random.Random(device.arch)
    for name, dtype in zip(names, ("float16", "float32", "bfloat16", "float16"), strict=True):
        task = costmodel.task(name, dtype)
        space = catalog.space(task, device)
        for schedule in {schedule.family: schedule for schedule in picker.sample(space, len(space))}.values():
            sources += catalog.program(task, schedule, device).sources
    for built in Builder().build(sources).values():
        assert isinstance(built, Binary), built.message
        assert built.report.registers > 0


@pytest.mark.parametrize("family", PINNED)
def test_a_version_is_the_code_that_was_timed(family, cpu):
    """Other code for an existing schedule needs a new family version, or a knob whose default gives the old code."""
    name, dtype, version, digest = PINNED[family]
    task, device = costmodel.task(name, dtype), H100 if dtype == "float16" else replace(cpu.device, isas=("avx2",))
    schedule = next(schedule for schedule in catalog.space(task, device) if schedule.family == family)
    (source,) = catalog.program(task, schedule, device).sources
    expanded = subprocess.run(
        ["cc", "-E", "-P", "-undef", "-xc", "-"], input=source.text, text=True, capture_output=True
    )
    tokens = "".join(expanded.stdout.split()).encode()
    assert (catalog.VERSIONS[family], hashlib.sha256(tokens).hexdigest()[:16]) == (version, digest)


def test_the_space_holds_every_recorded_program():
    for name, size in (("conv2d-b1-14x14x256-o256-f3s1", 3324), ("conv2d-b1-14x14x256-o1024-f1s1", 1418)):
        space = catalog.space(costmodel.task(name, "float16"), H100)
        records = costmodel.read("h100", task=name)
        assert len(space) == size
        assert set(map(Schedule.from_json, records["family"], records["schedule"])) <= set(space)


def test_a_task_gets_the_best_families_that_can_run_it():
    assert families("linear-64x64x64", "float16", H100) == {"mma", "wgmma"}
    assert families("linear-64x64x64", "float16", A100) == {"mma"}
    assert families("linear-64x66x64", "float16", H100) == {"mma"}
    assert families("conv2d-b1-8x8x32-o64-f3s1", "float16", H100) == {"mma"}
    assert families("conv2d-b1-32x32x64-o64-f16s16p0", "float16", H100) == {"mma"}
    assert families("linear-64x64x64", "float16", T4) == {"simt"}
    assert families("linear-64x64x64", "float32", H100) == {"simt"}
    assert families("linear-64x65x64", "bfloat16", H100) == {"mma"}
    assert families("conv2d-b1-8x8x3-o64-f4s1", "float16", H100) == {"mma"}
    assert families("matmul-64x64x64", "float16", H100) == {"mma", "wgmma"}
    assert families("depthwise-b1-8x8x32-f3s1", "float16", H100) == {"cuda_nest"}


@pytest.mark.parametrize("device", DEVICES, ids=lambda device: device.arch)
@pytest.mark.parametrize("name", RAGGED)
def test_every_program_fits_the_device(device, name):
    task = costmodel.task(name, "float16")
    for schedule in catalog.space(task, device)[::7]:
        launch = catalog.program(task, schedule, device).steps[0].launch
        assert launch.shared_bytes <= device.block_shared_bytes and launch.block[0] <= 1024
        assert schedule["splits"] <= task.mnk[2]


def test_a_wgmma_launch_is_that_of_the_recorded_sweeps():
    schedule = Schedule.of("wgmma", bm=128, bn=96, bk=64, stages=4, consumers=2, cluster=2, tma_store=1, splits=2)
    launch = catalog.program(costmodel.task("conv2d-b1-56x56x128-o128-f3s2", "float16"), schedule, H100).steps[0].launch
    assert (launch.grid, launch.block, launch.shared_bytes, launch.persistent) == ((32,), (288,), 140368, True)
    assert launch.arguments[:3] == (
        TensorMap(0, (1, 56, 56, 128), 64, 128, (3, 2, 1)),
        TensorMap(1, (128, 1152), 64, 48),
        TensorMap(2, (784, 128), 32, 16),
    )
    assert launch.arguments[4].size_bytes == 32 * 128 * 96 * 4
    assert struct.unpack("12i", launch.arguments[6].raw) == (784, 128, 1152, 2, 56, 56, 128, 28, 28, 3, 2, 1)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("name", [*RAGGED, "linear-64x64x32768"])
def test_sampled_programs_are_right_on_the_gpu(gpu_collector, name, dtype):
    task = costmodel.task(name, dtype)
    results = measure(
        gpu_collector, task, random.Random(0).sample(catalog.space(task, gpu_collector.target.device), 24)
    )
    assert [result.message for result in results if result.status != "ok"] == []


@pytest.mark.gpu
def test_a_gpu_kernel_takes_each_library():
    import cupy
    import torch

    kernel = costmodel.tune("linear-33x72x520", trials=4).kernel
    x, w = np.ones((33, 521), np.float16), np.ones((72, 520), np.float16)
    assert (kernel(x[:, 1:], w) == 520).all()
    assert (kernel(cupy.asarray(x)[:, 1:], cupy.asarray(w)).get() == 520).all()
    with torch.cuda.stream(torch.cuda.Stream()):
        assert (kernel(torch.from_numpy(x).cuda()[:, 1:], torch.from_numpy(w).cuda()) == 520).all()
    with pytest.raises(ValueError, match="on device cpu"):
        kernel(torch.from_numpy(x[:, 1:]), torch.from_numpy(w))


@pytest.mark.gpu
def test_split_k_is_right_on_two_streams_at_once_in_a_graph_and_exported(gpu_collector, tmp_path):
    import cupy
    import torch

    task, runner = costmodel.task("linear-16x64x8192", "float16"), LiveRunner(gpu_collector)
    runner.candidates = lambda task: [s for s in catalog.space(task, runner.device) if s["splits"] == 8]
    result = Tuner(Budget(0), reuse=False).tune(task, runner)
    w = torch.full((64, 8192), 2.0**-6, dtype=torch.half, device="cuda")
    xs = [torch.full((16, 8192), value, dtype=torch.half, device="cuda") for value in (1, 2)]
    streams, outputs = [torch.cuda.Stream(), torch.cuda.Stream()], []
    torch.cuda.synchronize()
    for turn in range(200):
        with torch.cuda.stream(streams[turn % 2]):
            outputs.append(result.kernel(xs[turn % 2], w))
    torch.cuda.synchronize()
    assert all((y == 128 * (1 + turn % 2)).all() for turn, y in enumerate(outputs))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = result.kernel(xs[0], w)
    xs[0].fill_(3)
    graph.replay()
    assert (y == 384).all()
    result.export(tmp_path)
    exported = runpy.run_path(str(tmp_path / "launcher.py"))["kernel"]
    assert (exported(cupy.asarray(xs[1]), cupy.asarray(w)).get() == 256).all()


@pytest.mark.hopper
@pytest.mark.parametrize(("device", "sms"), [("cuda:0", None), ("cuda:0/32sm", 32)])
@pytest.mark.parametrize("name", ["linear-1024x3072x768", "conv2d-b4-28x28x128-o128-f3s2"])
def test_wgmma_is_right_on_a_whole_gpu_and_on_a_partition(device, sms, name):
    (target,), task = find_targets(device), costmodel.task(name, "float16")
    assert sms in (None, target.device.units)
    schedules = random.Random(0).sample([s for s in catalog.space(task, target.device) if s.family == "wgmma"], 24)
    with Collector(target) as collector:
        assert {result.status for result in measure(collector, task, schedules)} == {"ok"}


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "library"), [("linear-64x64x512", "cuBLAS"), ("conv2d-b1-9x9x64-o64-f3s1", "cuDNN")])
def test_the_vendor_library_agrees_and_is_timed(name, library):
    times_us = compare(costmodel.tune(name, trials=0), find_targets()[0], rounds=1)
    assert set(times_us) == {"costmodel", library} and min(times_us.values()) > 0
