import csv

import numpy as np
import pytest
import torch

import costmodel
from costmodel.tasks.networks import NETWORKS, network_tasks
from costmodel.vendor import with_numpy, with_torch
from tests.support import ROOT


@pytest.mark.parametrize(
    ("given", "name", "mnk"),
    [
        ("linear-128x768x3072", "linear-128x768x3072", (128, 768, 3072)),
        (" Linear-08X2X3 ", "linear-8x2x3", (8, 2, 3)),
        ("conv2d-b16-56x56x128-o128-f3s2", "conv2d-b16-56x56x128-o128-f3s2", (12544, 128, 1152)),
        ("conv2d-b1-9x5x3-o4-f3s1p1", "conv2d-b1-9x5x3-o4-f3s1", (45, 4, 27)),
        ("conv2d-b1-9x5x3-o4-f3s1-p0", "conv2d-b1-9x5x3-o4-f3s1p0", (21, 4, 27)),
    ],
)
def test_a_task_has_one_name(given, name, mnk):
    task = costmodel.task(given)
    assert (task.name, task.mnk, task.dtype) == (name, mnk, None)
    assert costmodel.task(name) == task


@pytest.mark.parametrize("dtype", ["float16", "FP16", np.float16, np.dtype("f2"), torch.float16])
def test_a_dtype_may_come_from_any_library(dtype):
    assert costmodel.task("linear-1x1x1", dtype).dtype == "float16"


@pytest.mark.parametrize(
    ("name", "dtype", "cause"),
    [
        ("linear-8x8", None, "not a task name"),
        ("linear-0x8x8", None, "m is 0"),
        (f"linear-1x{2**31 + 8}x1", None, "n is 2147483656"),
        ("conv2d-b1-2x2x3-o4-f5s1p0", None, "filter is larger"),
        ("conv2d-b1-8x8x3-o4-f3s0", None, "stride is 0"),
        ("conv2d-b40000-256x256x8-o8-f1s16", None, "pixels"),
        ("linear-8x8x8", "int8", "'int8' is not supported"),
    ],
)
def test_an_impossible_task_is_refused_with_the_cause(name, dtype, cause):
    with pytest.raises(costmodel.TaskError, match=cause):
        costmodel.task(name, dtype)


@pytest.mark.parametrize("name", ["linear-3x4x5", "conv2d-b2-9x6x3-o4-f3s2", "conv2d-b1-7x8x2-o3-f2s3p4"])
def test_the_reference_agrees_with_both_libraries(name):
    task = costmodel.task(name)
    x, w = map(np.random.default_rng(0).standard_normal, task.input_shapes.values())
    expected = task.reference(x, w)
    np.testing.assert_allclose(with_torch(task, torch.from_numpy(x), torch.from_numpy(w)).numpy(), expected, atol=1e-12)
    np.testing.assert_allclose(with_numpy(task, x, w).reshape(task.output_shape), expected, atol=1e-12)


def test_networks_hold_their_recorded_tasks():
    assert len(NETWORKS) >= 20
    names = {network: {task.name for task in network_tasks(network)} for network in NETWORKS}
    for row in csv.DictReader((ROOT / "benchmarks/tasks.csv").read_text().splitlines()):
        assert row["network"] == "square" or row["task"] in names[row["network"]]
    assert [len(network_tasks(name, [1])) for name in ("resnet-18", "resnet-50", "bert-base")] == [11, 23, 4]


def test_a_misspelt_network_gets_a_suggestion():
    with pytest.raises(costmodel.TaskError, match="did you mean resnet-50"):
        network_tasks("resnet50")
