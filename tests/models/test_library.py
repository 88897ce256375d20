"""The model of library kernels."""

import itertools
import json
from dataclasses import replace

import pandas as pd
import pytest

from costmodel.data.logs.importer import import_logs
from costmodel.devices.catalog import GPUS, find_gpu
from costmodel.errors import DatasetError, ModelError
from costmodel.kernels.library import Attention, Convolution, Elementwise, Gemm, Pooling, RowWise
from costmodel.latency.suite import standard_kernels
from costmodel.models.analytic import Analytic
from costmodel.models.interface import Run
from costmodel.models.library.adaptation import adapt_library_model, representative_rows
from costmodel.models.library.boards import GEMM, KernelBoards
from costmodel.models.library.groups import KernelGroup, Source, generation_of, shape_key
from costmodel.models.library.model import load_library_model
from costmodel.models.library.prediction import predict_kernels
from costmodel.models.library.records import load_kernel_groups
from costmodel.models.library.training import train_library_model
from costmodel.models.mlp import Mlp
from costmodel.models.registry import model_class
from costmodel.models.transfer import Transfer
from tests.models.library_timings import GEMMS, SIDES, slowdown, times_us, write_table

SLOWDOWNS = {"a100-80gb-sxm": 1.5, "l40s": 1.5, "h100": 3.0, "h200": 3.0, "b200": 1.5}
LARGE = Gemm(dtype="bfloat16", m=2048, n=4096, k=4096)


def made_up(name, factor, kernels=GEMMS, library="trtllm 1"):
    gpu = find_gpu(name)
    latency_us = factor * times_us(kernels, gpu, "analytic")
    return KernelGroup.of(kernels, gpu, Source(gpu.name, library), latency_us=latency_us)


def small_mlp():
    return Mlp(epochs=3, width=16, depth=1, batch_size=64, learning_rate=0.03)


@pytest.fixture(scope="module")
def groups():
    return [made_up(name, factor) for name, factor in SLOWDOWNS.items()]


@pytest.fixture(scope="module")
def model(groups):
    return train_library_model(groups, small_mlp(), small_mlp(), Run())


def test_a_timed_gpu_gets_its_own_correction_and_a_new_one_the_typical(model):
    assert slowdown(model, "h100") == pytest.approx(3, rel=0.1)
    assert slowdown(model, "l40s") == pytest.approx(1.5, rel=0.1)
    assert 1.3 < slowdown(model, "rtx-3090") < 2.3


def test_a_new_gpu_leans_toward_the_timed_ones_of_its_generation(model):
    general_alone = replace(model, learned=[each for each in model.learned if each.part == "general"])
    assert slowdown(model, "h100-pcie") > slowdown(general_alone, "h100-pcie")
    assert slowdown(model, "rtx-3090") == slowdown(general_alone, "rtx-3090")


def test_it_leans_further_the_more_alike_they_are(model):
    twin = replace(GPUS["h100"], name="twin")
    assert 3 > slowdown(model, twin) > slowdown(model, "h100-pcie") > slowdown(model, "h20")
    spreads = [each.high_us / each.time_us for gpu in (twin, "h20") for each in predict_kernels([LARGE], gpu, model)]
    assert spreads[0] < spreads[1]


def test_plain_attention_borrows_from_a_servers_but_skips_its_cache_update():
    shapes = itertools.product((1, 4, 16, 64), (64, 128, 256, 512), (8, 16, 32))
    plain = [Attention(dtype="bfloat16", batch=b, heads=h, queries=n, keys=n, depth=64) for b, n, h in shapes]
    served = [replace(kernel, updates_cache=True) for kernel in plain]
    model = train_library_model([made_up("h100", 2, served)], None, small_mlp(), Run())
    assert slowdown(model, "h100", plain) == pytest.approx(2, rel=0.15)
    assert (times_us(plain, "h100", model) < times_us(served, "h100", model)).all()
    assert [each.source for each in predict_kernels([plain[-1], served[-1]], "h100", model)] == [
        "extrapolated",
        "model",
    ]


def test_each_number_says_where_it_came_from(model):
    kernels = [LARGE, replace(LARGE, batch=4), RowWise(dtype="float16", operator="softmax", rows=64, columns=64)]
    timed, borrowed, estimated = predict_kernels(kernels, "h100", model)
    assert [each.source for each in (timed, borrowed, estimated)] == ["model", "extrapolated", "analytic"]
    assert timed.basis == borrowed.basis == "learned from gemm tensor kernels of trtllm on h100"
    assert estimated == predict_kernels(kernels[2:], "h100", "analytic")[0]
    (elsewhere,) = predict_kernels([LARGE], "rtx-3090", model)
    assert elsewhere.source == "extrapolated" and "l40s" in elsewhere.basis
    assert elsewhere.high_us / elsewhere.time_us > timed.high_us / timed.time_us


def test_the_correction_fades_for_kernels_shorter_than_any_that_was_timed():
    long_ones = [kernel for kernel in GEMMS if kernel.m == 4096 and kernel.n * kernel.k >= 1 << 22]
    model = train_library_model([made_up("t4", 3, long_ones)], None, small_mlp(), Run())
    assert slowdown(model, "t4", long_ones) == pytest.approx(3, rel=0.1)
    assert slowdown(model, "t4", GEMMS[:1]) == pytest.approx(1, rel=0.05)
    assert predict_kernels(GEMMS[:1], "t4", model)[0].source == "analytic"


def test_no_prediction_beats_the_published_peak():
    model = train_library_model([made_up("h100", 0.1)], None, small_mlp(), Run())
    assert times_us([LARGE], "h100", model)[0] == pytest.approx(2 * 2048 * 4096 * 4096 / 989.4e6)


@pytest.mark.parametrize("kind", ["trees", "transformer"])
def test_other_kinds_of_model_learn_and_are_stored(groups, kind, tmp_path):
    settings = {"trees": 10} if kind == "trees" else {"epochs": 1, "width": 16, "depth": 1, "batch_size": 32}
    model = train_library_model(groups[:2], None, model_class(kind)(**settings), Run())
    model.save(tmp_path)
    assert slowdown(tmp_path, "l40s") == slowdown(model, "l40s") == pytest.approx(1.5, rel=0.1)


@pytest.mark.parametrize("method", ["finetune", "moses", "joint"])
def test_adapting_changes_only_that_gpu(model, groups, method):
    adapted = adapt_library_model(
        model, [made_up("rtx-3090", 4, GEMMS[::3])], Transfer(method=method, steps=60, learning_rate=0.02), groups
    )
    assert slowdown(adapted, "rtx-3090") == pytest.approx(4, rel=0.2)
    assert predict_kernels([LARGE], "rtx-3090", adapted)[0].source == "model"
    assert predict_kernels(GEMMS, "a40", adapted) == predict_kernels(GEMMS, "a40", model)


def test_a_users_timings_come_before_the_shipped_ones_and_may_be_of_new_families():
    kernels = standard_kernels(60, "float16")
    families = pd.Series(kernels).groupby([KernelGroup.of([kernel], GPUS["h100"]).family for kernel in kernels])
    target = [made_up("h100", 2, list(own), "pytorch 2") for _, own in families]
    adapted = adapt_library_model(load_library_model(), target, Transfer(steps=30))
    assert {each.source for each in predict_kernels(kernels, "h100", adapted)} == {"model"}
    assert slowdown(adapted, "h100", kernels) == pytest.approx(2, rel=0.15)


def test_chosen_kernels_are_distinct_and_span_the_shapes(groups):
    chosen = [GEMMS[row] for row in representative_rows(groups[0], 12, seed=0)]
    assert len(set(chosen)) == 12 and {1, 16} & {kernel.m for kernel in chosen} and 4096 in {each.m for each in chosen}


def test_no_board_trains_on_what_it_tests(groups):
    other_dtype = made_up("h100-pcie", 1, [replace(kernel, dtype="float8") for kernel in GEMMS])
    boards = KernelBoards([*groups, other_dtype], max_kernels=1000)
    splits = list(boards.left_out_splits())
    assert sorted([group.gpu.name for group in test] for _, test in splits) == [
        ["a100-80gb-sxm"],
        ["b200"],
        ["h100", "h200"],
        ["l40s"],
    ]
    for training, test in splits:
        assert generation_of(test[0].gpu) not in {generation_of(group.gpu) for group in training}
    sides = (boards.seen_shapes(GEMM), boards.unseen_shapes(GEMM))
    trained, tested = ({shape_key(each) for group in side for each in group.kernels} for side in sides)
    assert tested and not trained & tested and len(trained | tested) == len(SIDES) ** 2


def test_a_boards_error_is_relative_to_the_measured_time(groups):
    scores = KernelBoards(groups, 1000).score_left_out(Analytic, {})
    assert {each["gpu"]: each["error"] for each in scores} == pytest.approx(
        {name: 1 - 1 / factor for name, factor in SLOWDOWNS.items()}
    )
    assert {each["gpu"]: each["coverage"] for each in scores} == {
        name: factor < 1.6 for name, factor in SLOWDOWNS.items()
    }


def test_single_calls_lose_their_launch(tmp_path):
    """The floor is 30 us, and the kernel of the middle row is mostly that."""
    rows = "relu,0.030,T4,1,1\nrelu,0.040,T4,512,512\nrelu,1.018,T4,8192,4096\n"
    (tmp_path / "table.csv").write_text(f"OPName,Latency,Device,B,H\n{rows}")
    import_logs(tmp_path / "table.csv", tmp_path / "data")
    (group,) = load_kernel_groups(tmp_path / "data")
    assert [kernel.rows for kernel in group.kernels] == [8192] and group.latency_us == pytest.approx([1000])


def test_a_gpu_outside_the_catalogue_needs_its_description(tmp_path):
    import_logs(write_table(tmp_path / "table.csv", {"h100": 1}, GEMMS[:4], "Prototype"), tmp_path / "data")
    with pytest.raises(DatasetError, match="prototype is no GPU of the catalogue"):
        load_kernel_groups(tmp_path / "data")
    described = replace(GPUS["h100"], name="mine")
    assert [group.gpu for group in load_kernel_groups(tmp_path / "data", gpu=described)] == [described]


def test_other_models_and_damaged_ones_are_refused(model, tmp_path):
    with pytest.raises(ModelError, match="transformer is no model of library kernels"):
        load_library_model("transformer")
    model.save(tmp_path)
    (tmp_path / "library.json").write_text(json.dumps({"format": 1}))
    with pytest.raises(ModelError, match="cannot read the model"):
        load_library_model(tmp_path)


@pytest.mark.parametrize("gpu", ["p4", "t4", "a10g", "rtx-4090", "h100", "gb200", "rtx-5090", "mi300x", "w7800"])
def test_the_shipped_model_stays_near_the_physics_for_any_kernel(gpu):
    kernels = [kernel for dtype in ("float32", "float16") for kernel in standard_kernels(60, dtype)]
    assert {type(kernel) for kernel in kernels} == {Gemm, Convolution, Pooling, Attention, RowWise, Elementwise}
    for prediction, estimate_us in zip(predict_kernels(kernels, gpu), times_us(kernels, gpu, "analytic"), strict=True):
        assert prediction.low_us < prediction.time_us < prediction.high_us
        assert 0.4 < prediction.time_us / estimate_us < 10


def test_the_shipped_model_gives_a_large_gemm_most_of_each_gpus_peak():
    kernel = Gemm(dtype="float16", m=8192, n=8192, k=8192)
    for gpu in GPUS.values():
        tflops = 2 * 8192**3 / times_us([kernel], gpu, None)[0] / 1e6
        assert 0.25 < tflops / gpu.peak_tflops("float16") <= 1.0001, gpu.name
