import multiprocessing
import os

import numpy as np
import pytest
import torch

import costmodel
from costmodel.search import runners

pytestmark = pytest.mark.filterwarnings("ignore:.*multi-threaded, use of fork:DeprecationWarning")


class MostThreads(costmodel.CostModel):
    def predict(self, task, device, schedules):
        torch.ones(1 << 20).exp()  # on PyTorch's threads, as the neural models' work is
        return np.array([1 / schedule["threads"] for schedule in schedules])


def tune_and_call(_):
    result = costmodel.tune("linear-64x96x32", 0, device="cpu", model=MostThreads(), reuse=False)
    return result.kernel(np.ones((64, 32), np.float32), np.ones((96, 32), np.float32))[0, 0]


def test_a_forked_child_can_tune_after_its_parent_has():
    assert tune_and_call(None) == 32
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.map_async(tune_and_call, [None]).get(timeout=120) == [32]
    assert tune_and_call(None) == 32


def test_a_child_forked_from_a_user_of_the_gpu_is_told_to_use_spawn(monkeypatch):
    monkeypatch.setattr(runners, "_gpu_users", {os.getppid()})
    for call in (lambda: costmodel.tune("linear-8x8x8"), lambda: costmodel.DynamicKernel("linear", device="cuda")):
        with pytest.raises(costmodel.DeviceError, match="spawn"):
            call()
    assert runners.local_target("cpu").device.kind == "cpu"
