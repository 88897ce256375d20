"""Generated kernels against the float64 reference, on both back ends."""

import os
import random
import runpy
from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
import scipy.special

import costmodel
from collectors.collector import Collector
from costmodel.kernels.lowering.fusion import fusions
from costmodel.programs import catalog
from costmodel.search.in_process import InProcessRunner
from costmodel.search.network import NetworkScheduler
from costmodel.tasks.functions import FUNCTIONS
from tests.random_expressions import random_task
from tests.support import H100, T4, emulated_target

# For a longer run: COSTMODEL_TEST_SEEDS=500 pytest tests/kernels/test_expressions.py
SEEDS = int(os.environ.get("COSTMODEL_TEST_SEEDS", 24))
NAMED = [
    "conv2d-b2-9x11x17-o21-f3s1-frozen",
    "conv2d-b1-9x8x32-o40-f3s1p0g2",
    "depthwise-b2-9x7x20-f3s2d2",
    "maxpool-b1-9x9x5-f3s2",
    "layernorm-7x300",
    "softmax-2x5001",
    "gatedmlp-5x24x40-frozen",
    "attention-b2-h2-9x13x24-causal",
]


def failures(collector, task, device, seed, count=1):
    """Of some random schedules of each family. A third have their sizes compiled in."""
    picker, by_family = random.Random(seed), defaultdict(list)
    space = catalog.space(task, device)
    assert all(np.isfinite(plan.time_us).all() for _, _, plan in catalog.plans(task, space, device))
    for schedule in space:
        by_family[schedule.family].append(schedule)
    picks = [picker.choice(family) for family in by_family.values() for _ in range(count)]
    picks = [pick.with_fixed_sizes() if picker.random() < 1 / 3 else pick for pick in picks]
    data = replace(catalog.check_data(task, device), launches=1)
    results = collector.measure(data, [catalog.program(task, pick, device) for pick in picks])
    return [(task, str(pick), result.message) for pick, result in zip(picks, results, strict=True) if result.message]


def test_random_expressions_are_right_on_the_cpu(collector, cpu):
    for seed in range(SEEDS):
        device = replace(cpu.device, isas=cpu.device.isas[:1] if seed % 4 else ("portable",), units=1 + seed % 3)
        assert failures(collector, random_task(seed, "float32"), device, seed) == []


def test_random_expressions_are_right_on_the_emulated_gpu(emulation):
    with Collector(emulated_target(H100, units=2)) as collector:
        for seed in range(1000, 1000 + SEEDS // 3):
            task = random_task(seed, ("float16", "bfloat16", "float32")[seed % 3], largest=40)
            assert failures(collector, task, T4 if seed % 5 == 0 else H100, seed) == []


@pytest.mark.gpu
def test_random_and_named_expressions_are_right_on_the_gpu(gpu_collector):
    for seed, dtype in enumerate(["float16", "bfloat16", "float32"] * len(NAMED)):
        for task in (random_task(seed, dtype, largest=300), costmodel.task(NAMED[seed // 3], dtype)):
            assert failures(gpu_collector, task, gpu_collector.target.device, seed, count=2) == []


def test_named_operators_are_right_on_the_cpu(collector, cpu):
    for name in NAMED:
        assert failures(collector, costmodel.task(name, "float32"), cpu.device, name) == []


def test_rows_are_right_across_warps_and_in_registers(emulation):
    task = costmodel.task("layernorm-5x1000", "float16")
    wanted = {(8, 128, 1), (2, 8, 0), (4, 256, 0)}
    picks = {
        key: s for s in catalog.space(task, H100) if (key := tuple(map(s.get, ("unroll", "across", "items")))) in wanted
    }
    assert picks.keys() == wanted
    with Collector(emulated_target(H100)) as collector:
        results = collector.measure(
            catalog.check_data(task, H100), [catalog.program(task, s, H100) for s in picks.values()]
        )
        assert [result.message for result in results] == [None] * 3


def test_every_function_is_accurate_and_keeps_nan_and_infinity():
    names = [name for name, function in FUNCTIONS.items() if function.arity == 1 and name != "neg"]
    text = "Y[f,i] = " + " + ".join(f"where(f == {at}, {name}(X[i]), 0)" for at, name in enumerate(names))
    sizes = np.geomspace(1e-30, 80, 2000)
    x = np.concatenate([sizes, -sizes, np.linspace(-8, 8, 2001), [0, np.nan, np.inf, 1e4, -1e4]]).astype(np.float32)
    task = costmodel.expression(text, {"X": x.shape, "Y": (len(names), len(x))})
    results = costmodel.tune(task, trials=0, device="cpu", model="analytic").kernel(x)
    for name, got in zip(names, results, strict=True):
        with np.errstate(all="ignore"), scipy.special.errstate(all="ignore"):
            expected = FUNCTIONS[name].meaning(x.astype(np.float64)).astype(np.float32)
        np.testing.assert_allclose(got, expected, rtol=1e-6, atol=3e-7 * ("gelu" in name) + 1e-37, err_msg=name)


@pytest.mark.parametrize(
    ("task", "kernels"),
    [
        ("softmax-64x128", 1),
        ("layernorm-64x128", 1),
        ("gatedmlp-64x64x128", 3),
        ("gatedmlp-1x64x128", 2),
        ("attention-b1-h2-64x64x32", 3),
        ("H[i,j] = gelu(sum(relu(X[i,k]) * W[j,k])); Y[i,j] = H[i,j] + X[i,j]", 1),
        ("H[i,j] = sum(X[i,k] * W[j,k]); Y[i,j] = H[i,j] / sum(H[i,k])", 2),
        ("H[i,j] = sum(X[i,k] * W[j,k]); Y[i,j] = H[i,j] + H[j,i]", 2),
    ],
)
def test_dependences_decide_how_far_a_task_fuses(task, kernels):
    task = costmodel.expression(task, {"X": (64, 64), "W": (64, 64)}) if "=" in task else costmodel.task(task)
    assert min(map(len, fusions(task))) == kernels


def test_the_logarithm_of_a_subnormal_exponential_is_finite():
    x = np.array([-np.inf, -1e30, -120, -95, -90, -87.4, -80.5, -79.5, 0, 88, np.nan], np.float32)
    task = costmodel.expression("Y[i] = log(exp_subnormal(X[i]))", {"X": x.shape})
    result = costmodel.tune(task, trials=0, device="cpu", model="analytic").kernel(x)
    np.testing.assert_allclose(result, np.where(x < -104, -np.inf, x), rtol=1e-5)


def test_without_winograd_a_nan_pixel_spoils_only_the_outputs_that_read_it(cpu):
    task = costmodel.task("conv2d-b1-16x16x64-o64-f3s1-frozen", "float32")
    x = np.ones(task.input_shapes["x"], np.float32)
    w = np.ones(task.input_shapes["w"], np.float32)
    x[0, 5, 5, 0] = np.nan
    for winograd in (True, False, True):
        scheduler = NetworkScheduler(InProcessRunner(cpu, None), "analytic", winograd=winograd)
        assert (scheduler.choose({task: 1}, timed=False)[task].family == "winograd") == winograd
    result = costmodel.tune(task, trials=0, device="cpu", model="analytic", winograd=False)
    np.testing.assert_array_equal(result.kernel(x, w), task.reference(x, w))


def test_a_chain_of_stencils_is_cut_before_it_explodes(collector, cpu):
    text = "; ".join(f"T{n + 1}[i] = (T{n}[i-{n + 1}] + T{n}[i+{n + 1}]) / 2" for n in range(12))
    task = costmodel.expression(text, {"T0": (100,)}, "float32")
    assert 1 < len(fusions(task)[0]) < 12
    assert np.isfinite(
        costmodel.load_model("analytic").predict(task, cpu.device, catalog.space(task, cpu.device))
    ).all()


def test_a_tuned_expression_takes_inputs_in_order_and_freezes_exports_and_specializes(tmp_path):
    shapes = {"W": (33, 40), "b": (33,), "X": (19, 40)}
    task = costmodel.expression(
        "H[i,j] = sum(X[i,k] * W[j,k]) + b[j]; Y[i,j] = H[i,j] - max(H[i,k])", shapes, frozen=["W"]
    )
    result = costmodel.tune(task, trials=2, device="cpu", model="analytic", specialize=True)
    w, b, x = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes.values())
    expected = (h := x @ w.T + b) - h.max(1, keepdims=True)
    result.export(tmp_path)
    for got in (
        result.kernel(w, b, x),
        result.kernel.freeze(w)(b, x),
        runpy.run_path(str(tmp_path / "launcher.py"))["kernel"](w, b, x),
    ):
        np.testing.assert_allclose(got, expected, atol=1e-4)
    with pytest.raises(ValueError, match=r"W has shape \(19, 40\)"):
        result.kernel(x, b, w)


def test_users_names_never_reach_the_source(cpu):
    task = costmodel.expression("système[int] = 2 * system[int]", {"system": (9,)}, "float32")
    for device in (cpu.device, H100):
        (source,) = catalog.program(task, catalog.space(task, device)[0], device).sources
        assert "système" not in source.text and "system[" not in source.text
