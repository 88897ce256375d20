"""`predict_latency` and `costmodel latency`."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import costmodel
from costmodel.devices.catalog import GPUS
from costmodel.errors import DeviceError, TaskError
from costmodel.latency.timeline import QUEUE_LENGTH, idle_times_us
from tests.command_line import run_command, succeed
from tests.latency.support import Function

LLAMA = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "num_hidden_layers": 2,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}


def mlp(width):
    with torch.device("meta"):
        return nn.Sequential(nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))


def eager(module, *shape, device="rtx-4090", **settings):
    inputs = torch.empty(shape, device="meta")
    return costmodel.predict_latency(module, inputs, device=device, runtime="pytorch", **settings)


def total_us(rows):
    return rows["predicted_us"].sum()


def test_a_row_says_where_it_is_what_bounds_it_and_whence_it_comes():
    rows = eager(mlp(8192), 16384, 8192, dtype="float16", model="analytic")
    assert list(rows["module"]) == ["0", "1", "2"] and set(rows["source"]) == {"analytic"}
    assert list(rows["bound"][1:]) == ["memory", "compute"] and rows["task"][0] == "linear-16384x8192x8192"
    assert rows["shapes"][1] == "float16[16384,8192] -> float16[16384,8192]"


@pytest.mark.parametrize("name", GPUS)
def test_no_gpu_beats_its_peak_or_falls_far_below_it(name):
    rows = eager(mlp(4096), 8192, 4096, dtype="float16", device=name)
    peak_us = 4 * 8192 * 4096**2 / GPUS[name].peak_tflops("float16") / 1e6
    assert 0.85 * peak_us < total_us(rows) < 5 * peak_us  # some cards run above their published boost clock
    assert (rows["low_us"] <= rows["predicted_us"]).all() and (rows["predicted_us"] <= rows["high_us"]).all()


def test_precisions_are_ordered_as_their_work_is():
    settings = [{"dtype": torch.half}, {"autocast": True}, {"dtype": "tfloat32"}, {}]
    times_us = [total_us(eager(mlp(4096), 4096, 4096, device="a100", **each)) for each in settings]
    assert times_us == sorted(set(times_us))


def test_a_small_network_is_bound_by_the_host_on_any_gpu():
    slow, fast = (eager(mlp(32), 1, 32, device=name) for name in ("a10", "h100"))
    assert set(fast["bound"]) == {"host"} and total_us(fast) == pytest.approx(total_us(slow), rel=0.15)
    assert fast["kernel_us"].sum() < total_us(fast) / 2


def test_the_host_runs_ahead_until_it_reads_a_value_or_fills_the_queue():
    issue_us, gpu_us = np.full(3, 10.0), np.array([100.0, 1, 1])
    assert list(idle_times_us(issue_us, gpu_us, [False] * 3)) == [10, 0, 0]
    assert list(idle_times_us(issue_us, gpu_us, [False, True, False])) == [10, 0, 10]
    count = 3 * QUEUE_LENGTH
    gpu_us = np.array([1e6] + [0] * (count - 1))
    assert idle_times_us(np.ones(count), gpu_us, [False] * count).sum() == 1 + count - QUEUE_LENGTH


def test_it_says_what_will_not_fit():
    assert eager(mlp(48_000), 1, 48_000, device="t4", dtype="float16").attrs["fits"]
    with pytest.warns(UserWarning, match=r"the weights \(17.2 GiB\) will not fit in the 14.4 GiB that t4"):
        assert not eager(mlp(48_000), 1, 48_000, device="t4").attrs["fits"]
    with pytest.warns(UserWarning, match="and the activations"):
        eager(mlp(1024), 1 << 22, 1024, device="t4")


def test_it_says_that_an_older_gpu_lacks_bfloat16():
    with pytest.warns(UserWarning, match="t4 multiplies bfloat16 at the rate of float32"):
        eager(mlp(64), 64, 64, device="t4", dtype="bfloat16")


def test_an_operator_without_a_rule_is_named():
    with pytest.warns(costmodel.FarFromTraining, match="sort: counted only by the bytes"):
        assert list(eager(Function(torch.sort), 4096, 4096)["source"]) == ["roofline"]


@pytest.mark.parametrize(
    ("settings", "error", "message"),
    [
        ({"device": "cpu"}, DeviceError, "name one, as in device=rtx-4090"),
        ({"device": "rtx-4095"}, DeviceError, "nearest names"),
        ({"dtype": "int8"}, TaskError, "must be one of float16"),
        ({"dtype": "float32", "autocast": True}, TaskError, "lower precision"),
        ({"runtime": "onnx"}, TaskError, "costmodel or pytorch"),
        ({"runtime": "costmodel", "autocast": True}, TaskError, "runtime=pytorch"),
    ],
)
def test_a_bad_setting_is_named(settings, error, message):
    with pytest.raises(error, match=message):
        costmodel.predict_latency(mlp(4), torch.ones(4), **{"device": "t4", "runtime": "pytorch", **settings})


def test_our_own_kernels_rows_say_which_model_answered():
    def rows(**settings):
        return costmodel.predict_latency(nn.Linear(512, 512, bias=False), torch.ones(256, 512), **settings)

    tables = [rows(device="h100"), rows(device="l4"), rows(device="h100", model="analytic")]
    assert [list(table["source"]) for table in tables] == [["model"], ["extrapolated"], ["analytic"]]
    assert all((table["low_us"] < table["high_us"]).all() for table in tables)


def test_the_command_compares_devices_for_a_hugging_face_config(tmp_path):
    (tmp_path / "llama.json").write_text(json.dumps(LLAMA))
    (tmp_path / "small.yaml").write_text("like: t4\nmemory_gb: 1\n")
    devices = f"device=[h100,{tmp_path}/small.yaml]"
    printed = succeed("latency", f"huggingface={tmp_path}/llama.json", "context=99", devices, f"out={tmp_path}/out")
    assert "will not fit" in printed and "Predicted for h100, small" in printed
    summary = pd.read_csv(tmp_path / "out/devices.csv")
    assert list(summary["fits"]) == [True, False] and summary["predicted_us"].is_monotonic_increasing
    attention = pd.read_csv(tmp_path / "out/layers.csv").query("layer == 'attention' and device == 'h100'")
    assert list(attention["module"]) == ["model.layers.0.self_attn", "model.layers.1.self_attn"]
    assert set(attention["task"]) == {"attention-b1-h32-1x100x128"}
    assert (tmp_path / "out/devices.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("runtime", ["pytorch", "costmodel"])
def test_the_command_compares_devices_for_a_task(tmp_path, runtime):
    succeed("latency", "task=linear-2048x2048x2048", "device=[t4,h100]", f"runtime={runtime}", f"out={tmp_path}")
    slow_us, fast_us = pd.read_csv(tmp_path / "devices.csv")["predicted_us"]
    assert slow_us > 5 * fast_us


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "say what to predict"),
        (["task=softmax-8x8", "module=a.py"], "one of module="),
        (["task=softmax-8x8", "tokens=4"], "only to huggingface="),
        (["task=softmax-8x8", "device=[]"], "no device"),
        (["huggingface=empty.json", "device=t4"], "cannot read the configuration"),
    ],
)
def test_the_command_explains_bad_options(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.json").touch()
    status, printed = run_command("latency", *arguments)
    assert status == 2 and message in printed
