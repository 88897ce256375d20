"""The prior for a Triton GEMM's configs."""

import itertools

import numpy as np
import pytest

from costmodel.backends.cuda.triton_gemm import TritonGemm
from costmodel.kernels.schedule import Schedule
from costmodel.search.gemm_prior import GemmPrior, device_for
from costmodel.search.shapes import Problem, ShapeSearch

PRIOR = GemmPrior(device=device_for("NVIDIA A100-SXM4-80GB", 108), item_bytes=2)
LARGE = {"M": 4096, "N": 4096, "K": 4096}


def configs(spelling="BLOCK_{}", **others):
    return [
        Schedule.of("triton", **{spelling.format(axis): size for axis, size in zip("MNK", tile, strict=True)}, **knobs)
        for tile in itertools.product((16, 128), (32, 128), (32, 64))
        for knobs in [{"num_warps": 4, "num_stages": 4, **others}]
    ]


def favourite(sizes, prior=PRIOR):
    best = configs()[np.argmin(prior(sizes, configs()))]
    return best["BLOCK_M"], best["BLOCK_N"]


@pytest.mark.parametrize(("item_bytes", "tensor_cores"), [(1, True), (2, True), (4, True), (4, False)])
def test_a_large_product_gets_large_tiles_and_a_thin_one_small_tiles(item_bytes, tensor_cores):
    prior = GemmPrior(device=PRIOR.device, item_bytes=item_bytes, tensor_cores=tensor_cores)
    assert favourite(LARGE, prior) == (128, 128 if tensor_cores else 32)  # on CUDA cores the largest would spill
    assert favourite({"m": 8, "n": 1024, "k": 4096}, prior) == (16, 32)


@pytest.mark.parametrize("spelling", ["BLOCK_SIZE_{}", "B{}", "TILE_{}", "block{}", "{}BLOCK"])
def test_the_usual_spellings_are_known(spelling):
    assert np.array_equal(PRIOR(LARGE, configs(spelling, GROUP_M=8)), PRIOR(LARGE, configs()))


@pytest.mark.parametrize(
    ("sizes", "candidates"),
    [
        ({"M": 64, "N": 64}, configs()),
        (LARGE | {"K": 0}, configs()),
        (LARGE | {"K": "None"}, configs()),
        (LARGE, configs("SIDE_{}")),
        (LARGE, configs(num_warps=0)),
        (LARGE, [*configs(), Schedule.of("triton", BLOCK=64, num_warps=4, num_stages=2)]),
    ],
)
def test_what_is_no_gemm_gets_no_prediction(sizes, candidates):
    assert PRIOR(sizes, candidates) is None


def test_warps_are_placed_as_triton_places_them():
    knobs = {"bm": [128, 128, 16, 64], "bn": [128, 64, 128, 64], "warps": [8, 4, 4, 1], "bk": 32, "stages": 3}
    ours = TritonGemm(m=1, n=1, k=1, item_bytes=2).our_knobs({name: np.array(each) for name, each in knobs.items()})
    assert (ours["warps_m"].tolist(), ours["warps_n"].tolist()) == ([4, 4, 1, 1], [2, 1, 4, 1])


def test_an_unknown_gpu_keeps_its_own_sms():
    assert (device_for("Some Future GPU", 200).units, device_for("host", 0).units) == (200, 132)


def test_the_prior_gives_the_first_pick_and_timings_of_other_shapes_overrule_it(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTMODEL_CACHE", str(tmp_path))
    search = ShapeSearch("kernel", PRIOR)

    def tried(m, trials):
        problem = Problem(LARGE | {"M": m}, dict.fromkeys(configs(), 1))
        return search.search(problem, trials, lambda config: float(config["BLOCK_M"]), np.random.default_rng(0))

    assert tried(4096, 8)[0]["BLOCK_M"] == 128
    tried(8192, 8)
    assert tried(6144, 1)[0]["BLOCK_M"] == 16
