from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import costmodel
from collectors.measurement import Measurement, Status
from costmodel.backends import timing
from costmodel.data.validation import validate
from costmodel.dispatch import variants
from costmodel.dispatch.callables import time_callables
from costmodel.dispatch.dynamic_kernel import within_portfolio
from costmodel.dispatch.variant_selector import Observations, VariantSelector
from costmodel.programs import catalog
from costmodel.transfer.device_features import probed_features, published_features
from tests.support import A100, H100


def test_device_features_are_chosen_by_leaving_devices_out():
    sizes, random = np.arange(1.0, 41, 2)[:, None], np.random.default_rng(0)

    def device(units):
        facts = {"units": units, "colour": random.uniform(1, 9), "same": 1}
        return Observations(facts, sizes, np.hstack([np.where(sizes < units, 1, 0.5), np.where(sizes < units, 0.5, 1)]))

    selector = VariantSelector([device(units) for units in (5, 6, 7, 18, 19, 21, 33, 34, 36)])
    row = selector.device_row({"units": 20, "colour": 3})
    assert selector.device_features == ["units"]
    assert [selector.forest.ranking([size, *row])[0] for size in (3, 15, 25, 38)] == [0, 0, 1, 1]


@pytest.fixture
def probed(monkeypatch, cpu):
    monkeypatch.setattr(variants, "probed_features", lambda _: (cpu.device, {"units": 2.0}))


@pytest.fixture
def make(tmp_path, monkeypatch, cpu):
    """Times are made up: `small` wins below the device's `units`."""
    facts = {"units": 10.0}

    def timed(functions, arguments, target):
        times = {"default": 2, "small": 1 if arguments[0] < facts["units"] else 3, "even": 0.5}
        return {name: Measurement(status=Status.OK, runs_us=(times[name],)) for name in functions}

    monkeypatch.setattr(variants, "time_callables", timed)

    def make(units=10.0):
        facts["units"], device = units, replace(cpu.device, name=f"device{units}")
        monkeypatch.setattr(variants, "probed_features", lambda _: (device, dict(facts)))
        function = costmodel.Variants("f", lambda n: "default", lambda n: [n], records=tmp_path, device="cpu")
        function.add(lambda n: "small", name="small")
        function.add(lambda n: "even", name="even", when=lambda n: n % 2 == 0)
        return function

    return make


def test_it_calls_the_default_then_learns_keeps_to_constraints_and_remembers(make, tmp_path):
    function = make()
    assert function(3) == "default"
    function.measure(range(20))
    function.measure([3])
    assert (
        [function(n) for n in (3, 15, 4, 999)]
        == [make()(n) for n in (3, 15, 4, 999)]
        == ["small", "default", "even", "default"]
    )
    assert validate(tmp_path).faults == []


def test_a_new_device_is_served_from_the_records_of_others(make):
    for units in (4.0, 5.0, 30.0, 32.0):
        make(units).measure(range(1, 41, 4))
    assert (make(4.5)(15), make(31.0)(15)) == ("default", "small")


def test_misuse_is_named(make, tmp_path):
    function = make()
    function.measure([1])
    with pytest.raises(ValueError, match="already has a variant called 'small'"):
        function.add(print, name="small")
    with pytest.raises(ValueError, match="list of finite numbers"):
        function.measure([float("nan")])
    with pytest.raises(costmodel.DatasetError, match="now has 2 features"):
        costmodel.Variants("f", abs, lambda n: [n, n], records=tmp_path)(1)


@pytest.mark.parametrize("array", [np.array([3.0, 1, 2]), torch.tensor([3.0, 1, 2], dtype=torch.bfloat16), [3, 1, 2]])
def test_a_variant_that_disagrees_raises_or_spoils_its_input_fails(array, cpu):
    def spoil(values):
        total, values[0] = sum(values), 0
        return total

    functions = {
        "default": sum,
        "same": lambda v: sum(reversed(v)),
        "wrong": max,
        "raises": lambda v: 1 / 0,
        "spoils": spoil,
    }
    statuses = [time_callables(functions, (array,), cpu)[name].status for name in functions]
    assert statuses == ["ok", "ok", "wrong_result", "run_error", "wrong_result"] and array[0] == 3


def test_real_calls_are_timed_and_a_wrong_variant_is_never_chosen(probed, tmp_path, monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def taking(seconds, function):
        def variant(x):
            clock.now += seconds
            return function(x)

        return variant

    total = costmodel.Variants("total", taking(3e-5, sum), lambda x: [len(x)], records=tmp_path / "data", device="cpu")
    total.add(taking(2e-5, np.sum), name="numpy")
    total.add(taking(1e-5, lambda x: 0.0), name="wrong")
    with pytest.warns(UserWarning, match="wrong failed on total"):
        total.measure([np.ones(9)])
    assert total.choose(np.ones(9)) == "numpy" and total(np.ones(7)) == 7
    assert sorted(costmodel.read(total.records)["latency_us"].dropna()) == pytest.approx([20, 30])


def test_a_device_is_probed_once_with_our_own_kernels(empty_database, made_up_times):
    measured = made_up_times(lambda task, schedule: 4.0)
    _, features = probed_features("cpu")
    assert features.keys() >= {"units", "launch_us", "memory_gb_s", "l2_gb_s", "fma_gflop_s"}
    assert (features["launch_us"], features["fma_gflop_s"]) == (4, pytest.approx(2 * 512**3 / 4e3))
    measured.clear()
    assert probed_features("cpu")[1] == features and not measured
    assert published_features(A100)["fma_gflop_s"] == pytest.approx(2 * 64 * 108 * 1.98)


def negation(name, **options):
    function = costmodel.Variants(name, lambda n: -n, lambda n: [n], device="cpu", **options)
    function.add(lambda n: 0 - n, name="other")
    return function


@pytest.fixture
def other_wins(monkeypatch):
    times = {"default": 2.0, "other": 1.0}
    results = {name: Measurement(status=Status.OK, runs_us=(time,)) for name, time in times.items()}
    monkeypatch.setattr(variants, "time_callables", lambda *_: results)


def test_names_that_look_alike_keep_their_records_apart(probed, other_wins, empty_database):
    names = ["a-b", "a b", "A-B", "a/b", "../a-b", "和", "积", "", "variants", "x" * 300, "x" * 301]
    folders = {negation(name).records for name in names}
    assert len(folders) == len(names) and {folder.parent for folder in folders} == {empty_database / "variants"}
    for name in ("a b", "x" * 300):
        negation(name).measure([1])
    assert [name for name in names if negation(name).choose(1) == "other"] == ["a b", "x" * 300]


def test_records_in_the_first_releases_folder_still_count(probed, other_wins, empty_database):
    negation("My sum", records=empty_database / "variants" / "my-sum").measure([1])
    assert (negation("My sum").choose(1), negation("my-sum").choose(1)) == ("other", "default")


def test_records_that_cannot_be_stored_are_still_learned_from(probed, other_wins, tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    (tmp_path / "file").touch()
    function = negation("f", records=tmp_path / "file" / "records")
    with pytest.warns(UserWarning, match="cannot write to .*file/records.*what belongs there is in"):
        function.measure([1])
    assert function.choose(1) == "other"


@pytest.mark.parametrize(
    ("window", "names"),
    [
        ({}, ["linear-1x5x3", "linear-70x33x9", "linear-71x33x9"]),
        ({"stride": 2, "padding": 0}, ["conv2d-b2-9x7x3-o5-f3s2p0"]),
    ],
)
def test_a_dynamic_kernel_takes_any_shape(window, names):
    kernel = costmodel.DynamicKernel(names[0].split("-")[0], device="cpu", **window)
    for task in map(costmodel.task, names):
        x, w = (torch.randn(shape, generator=torch.Generator().manual_seed(0)) for shape in task.input_shapes.values())
        np.testing.assert_allclose(kernel(x, w), task.reference(x.numpy(), w.numpy()), atol=1e-4)
    with pytest.raises(ValueError, match=r"takes x\["):
        kernel(x, w[..., 1:])


def test_a_gpus_portfolio_has_sixteen_kernels_that_it_can_run():
    schedules = catalog.space(costmodel.task("linear-512x512x512", "float16"), H100)
    assert len({*map(catalog.kernel_of, within_portfolio(schedules, H100))}) == 16
