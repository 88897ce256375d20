"""The family whose knobs have not run on hardware."""

import ctypes
import os
import random
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.builder import Builder
from collectors.collector import Collector
from costmodel.backends.cuda.grid import SPLITS
from costmodel.backends.cuda.wgmma_wide import BANDS
from costmodel.backends.registry import FAMILIES
from costmodel.kernels.family import device_code
from costmodel.kernels.lowering.fusion import fusions
from costmodel.models.registry import load_model
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel
from tests.kernels.test_tensor_cores import FUSED
from tests.support import H100, edited, emulated_target, measure

PLAIN = {"turns": 0, "swap": 0, "cluster": 1, "cluster_n": 1, "splits": 1, "band": 8}
STREAMED = {"bm": 64, "bn": 48, "splits": 4}
TURNS = {"bm": 64, "bn": 48, "turns": 1}
WALKER = """
#define __device__
constexpr int BM = 1, BN = 1, BK = 1, CLUSTER = 1, CLUSTER_M = 1, CLUSTER_N = 1;
struct Problem { int M, N, K, splits; };
struct { int x; } blockIdx, gridDim;
int min(int a, int b) { return a < b ? a : b; }
int max(int a, int b) { return a > b ? a : b; }
int ceil_div(int a, int b) { return (a + b - 1) / b; }
NEXT_PIECE
extern "C" int walk(int m, int n, int k, int splits, int band, int blocks, Piece* found) {
  int count = 0;
  for (gridDim.x = blocks, blockIdx.x = 0; blockIdx.x < blocks; blockIdx.x++)
    for (int round = 0; next_piece(round, found[count], {m, n, k, splits}, band);) count++;
  return count;
}
"""


def space(task, device=H100):
    return FAMILIES["wgmma_wide"].space(fusions(task)[0][0], device)


def pick(task, knobs):
    return next(schedule for schedule in space(task) if (PLAIN | knobs).items() <= schedule.items())


def half(task):
    return costmodel.task(task, "float16") if isinstance(task, str) else task.with_dtype("bfloat16")


def emulate(task, schedule, sms, change=lambda program: program):
    """Launched twice, because stream-K's counters must reset themselves."""
    target = emulated_target(H100, units=sms)
    program = change(catalog.program(task, schedule, target.device))
    with Collector(target) as collector:
        return list(collector.measure(replace(catalog.check_data(task, H100), launches=1), [program, program]))


@pytest.mark.parametrize(
    ("task", "knobs", "sms"),
    [
        ("linear-130x56x520", STREAMED, 5),
        ("linear-70x136x584", {"bm": 64, "bn": 48, "cluster_n": 2, "splits": 2}, 6),
        ("linear-130x136x200", TURNS, 2),
        ("conv2d-b2-19x17x64-o56-f3s2", {**TURNS, "cluster": 2}, 2),
        ("conv2d-b1-9x9x64-o56-f3s1", STREAMED, 7),
        ("conv2d-b1-9x9x64-o40-f3s1", {"bm": 64, "bn": 16, "bk": 128, "splits": 2}, 3),
        ("linear-200x248x72", {"bm": 256, "bn": 192}, 1),
        (FUSED, {"bm": 192, "bn": 96, "splits": 2}, 2),
        ("linear-13x136x520", {"bm": 8, "bn": 64, "bk": 128, "swap": 1, "splits": 2}, 4),
    ],
    ids=[
        "stream-K",
        "shared x",
        "turns",
        "turns in a cluster",
        "streamed image",
        "deep",
        "large",
        "three consumers",
        "swap",
    ],
)
def test_each_knob_is_right_on_the_emulation(emulation, task, knobs, sms):
    assert [result.message for result in emulate(half(task), pick(half(task), knobs), sms)] == [None, None]


def test_consumers_that_do_not_wait_for_their_turn_fail(emulation):
    task = half("linear-130x104x1544")
    results = emulate(task, pick(task, TURNS), 5, lambda p: edited(p, "if (TURNS && count) wait", "if (false) wait"))
    assert results[0].status in ("wrong_result", "crashed")


def test_stream_k_covers_each_step_once_and_parks_each_share_apart(tmp_path):
    """The emulation runs one cluster after another, so it would not see two of them park in one place."""
    kernel = device_code("cuda/wgmma_wide.cu")
    source = WALKER.replace("NEXT_PIECE", kernel[kernel.index("struct Piece") : kernel.index('extern "C"')])
    subprocess.run(
        ["c++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "walk"], input=source.encode(), check=True
    )
    walk, picker, found = ctypes.CDLL(str(tmp_path / "walk")).walk, random.Random(0), np.zeros((2000, 8), np.int32)
    for _ in range(300):
        m, n, splits, band = picker.randint(1, 40), picker.randint(1, 12), picker.choice(SPLITS), picker.choice(BANDS)
        k, blocks = picker.randint(2 * splits, 50), min(m * n * splits, picker.choice((3, 32, 132)))
        pieces = found[: walk(m, n, k, splits, band, blocks, found.ctypes)]
        taken = np.zeros((m, n, k), int)
        for row, column, begin, end in pieces[:, :4]:
            taken[row, column, begin:end] += 1
        assert (taken == 1).all() and (pieces[:, 2] < pieces[:, 3]).all()
        tile, share, shares, slot = pieces[pieces[:, 6] > 1, 4:].T
        assert len(set(slot + share)) == len(slot) and (slot + shares <= 2 * blocks).all()
        assert (np.bincount(tile)[tile] == shares).all() and ((share >= 0) & (share < shares)).all()


@pytest.mark.parametrize("knobs", [{"bm": 256, "bn": 144}, {"bm": 128, "bn": 192, "turns": 1, "cluster": 2}])
def test_a_kernel_that_reallocates_starts_with_all_registers_and_spills_none(knobs):
    """With fewer, its consumers would wait for ever."""
    task = half("linear-1024x1024x1024")
    (built,) = Builder().link([catalog.program(task, pick(task, knobs), H100)])
    assert (built.report.registers, built.report.spill_bytes) == (168, 0)


@pytest.mark.parametrize("name", ["linear-1x4096x4096", "linear-1576x3072x1024", "conv2d-b32-56x56x64-o64-f3s1"])
def test_every_program_fits_and_has_a_plan(name):
    task = half(name)
    for schedule in space(task)[::5]:
        launch = catalog.program(task, schedule, H100).steps[0].launch
        assert launch.shared_bytes <= H100.block_shared_bytes and launch.grid[0] <= H100.units
        assert launch.grid[0] % (schedule["cluster"] * schedule["cluster_n"]) == 0
    for model in ("analytic", "transformer"):
        assert np.isfinite(np.log(load_model(model, "cuda").predict(task, H100, space(task)))).all()


def test_it_is_offered_only_on_request():
    asked = "from costmodel.backends.registry import BACKENDS; print(*BACKENDS['cuda'].gemm_tiers[0])"
    offered = [
        subprocess.check_output([sys.executable, "-c", asked], env=os.environ | {"COSTMODEL_UNPROVEN": value})
        for value in "01"
    ]
    assert offered == [b"mma wgmma\n", b"mma wgmma wgmma_wide\n"]


@pytest.mark.hopper
@pytest.mark.parametrize(
    "task", ["linear-1576x3072x1024", "linear-13x4096x4096", "conv2d-b4-28x28x128-o128-f3s2", FUSED]
)
def test_sampled_programs_are_right_on_the_gpu(gpu_collector, task):
    schedules = random.Random(0).sample(space(half(task), gpu_collector.target.device), 48)
    assert [result.message for result in measure(gpu_collector, half(task), schedules) if result.status != "ok"] == []


@pytest.mark.hopper
@pytest.mark.parametrize("splits", [1, 2])
def test_an_early_start_never_reads_what_the_kernel_before_has_yet_to_write(gpu_collector, splits):
    """Each launch reads the last one's output as its input, its weights and its residual."""
    import torch

    side = 512
    shapes = dict.fromkeys("XWR", (side, side))
    task = costmodel.expression("Y[i,j] = tanh(sum(X[i,k] * W[j,k]) / 16 - R[i,j])", shapes).with_dtype("float16")
    schedule = pick(task, {"bm": 64, "bn": 32, "bk": 64, "stages": 8, "splits": splits})
    program = catalog.program(task, schedule, gpu_collector.target.device)
    kernel = Kernel(task.name, catalog.parameters(task), program, gpu_collector.target)
    start = torch.randn(side, side, generator=torch.Generator().manual_seed(0)).half().cuda()

    def iterate(after_each):
        y = start
        for _ in range(50):
            y = kernel(y, y, y)
            after_each()
        return y

    expected = iterate(torch.cuda.synchronize)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        replayed = iterate(lambda: None)
    for _ in range(20):
        graph.replay()
        assert torch.equal(replayed, expected) and torch.equal(iterate(lambda: None), expected)
