"""Tuning for a GPU that is neither here nor recorded."""

import json

import pytest

import costmodel
from collectors.builder import Builder
from costmodel.backends.cuda.costs import tensor_flops
from costmodel.devices.catalog import GPUS, plannable_device
from costmodel.errors import DatasetError, DeviceError, TuningError
from costmodel.programs import catalog

TASK = "linear-96x328x520"  # no dataset has it


@pytest.fixture(scope="module")
def result():
    return costmodel.tune(TASK, trials=0, device="a100-80gb-sxm", model="analytic")


def test_a_predicted_result_says_so_everywhere(result, tmp_path):
    assert (result.predicted, result.predicted_by, result.replayed, result.history) == (True, "analytic", False, ())
    assert result.latency_us == min(result.times_us.values()) and "mma" in result.source
    with pytest.raises(TuningError, match="predicted for a100-80gb-sxm"):
        _ = result.kernel
    result.export(tmp_path)
    saved = json.loads((tmp_path / "result.json").read_text())
    assert (saved["latency_us"], saved["predicted_us"]) == (None, result.latency_us)


def test_a_recorded_device_predicts_only_a_task_without_records_and_only_without_trials():
    recorded = costmodel.read("h100", columns=["task", "dtype"]).query("dtype == 'float16'")["task"].iloc[0]
    results = costmodel.tune_network([TASK, recorded], trials=0, device="h100", model="analytic")
    assert [(result.predicted, result.replayed) for result in results] == [(True, False), (False, True)]
    with pytest.raises(DatasetError, match="trials=0"):
        costmodel.tune(TASK, trials=1, device="h100")


@pytest.mark.parametrize(("device", "message"), [("l4", "give trials=0"), ("mi300x", "NVIDIA"), ("v100", "Turing")])
def test_what_cannot_be_measured_is_refused(device, message):
    with pytest.raises(DeviceError, match=message):
        costmodel.tune("softmax-8x8", trials=2, device=device, model="analytic")


@pytest.mark.parametrize("name", ["t4", "rtx-3090", "b300", "rtx-5090"])
def test_the_predicted_source_compiles_for_its_gpu(name):
    result = costmodel.tune(TASK, trials=0, device=name, model="analytic")
    for source in catalog.program(result.task, result.schedule, plannable_device(name)).sources:
        assert f"-arch={GPUS[name].arch}" in source.options
        Builder().require(source)


def test_a_geforce_card_accumulates_at_half_the_rate_of_its_architecture():
    assert [tensor_flops(plannable_device(name)) for name in ("rtx-4090", "l40s", "h100")] == [512, 1024, 4096]


def test_an_explanation_names_the_knobs_and_the_cost_that_differ(result):
    slowest = list(result.times_us)[-1]
    words = result.explain(slowest)
    assert str(slowest) in words and "predicted for a100-80gb-sxm by the analytic model" in words
    assert "The analytic estimate agrees" in words and "waiting for loads" in words
    with pytest.raises(TuningError, match="no schedule with"):
        result.explain({"bm": 7})
