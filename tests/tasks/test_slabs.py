"""The reference gives the same values in slabs and blocks as it does whole."""

import numpy as np
import pytest

import costmodel
from costmodel.programs import catalog, check_inputs
from costmodel.tasks import reference, slabs
from tests.random_expressions import random_task
from tests.support import H100

NAMED = ["attention-b2-h3-9x13x8", "attention-b1-h2-9x9x8-causal", "depthwise-b3-9x7x5-f3s2", "maxpool-b2-9x9x5-f3s2"]
NAMED += ["conv2d-b3-6x5x4-o3-f3s1", "linear-40x3x5", "layernorm-9x11", "gatedmlp-30x4x6"]


def test_check_data_made_in_slabs_equals_the_whole_reference(monkeypatch):
    tasks = [costmodel.task(name, "float32") for name in NAMED]
    with monkeypatch.context() as patch:
        patch.setattr(slabs, "SLAB_VALUES", 16)
        patch.setattr(reference, "MAX_BLOCK_VALUES", 64)
        assert all(len(slabs.slabs(task.formula)) > 1 for task in tasks)
        tasks += [random_task(seed, "float32", largest=12) for seed in range(40)]
        datas = [catalog.check_data(task, H100) for task in tasks]
    for task, data in zip(tasks, datas, strict=True):
        *inputs, output = data.buffers
        whole = task.reference(*(buffer.initial for buffer in inputs))
        np.testing.assert_allclose(output.expected.reshape(whole.shape), whole, atol=1e-6 * output.scale)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_large_input_has_no_period_and_gets_an_accurate_reference(dtype):
    task = costmodel.task("linear-600x8x1024", dtype)
    x, w, y = catalog.check_data(task, H100).buffers
    assert x.size > 2 * check_inputs.POOL_VALUES
    starts = x.initial[:, :8].astype(np.float32)
    assert max((starts == np.roll(starts, shift, axis=0)).all(axis=1).mean() for shift in range(1, 600)) < 0.25
    np.testing.assert_allclose(y.expected, task.reference(x.initial, w.initial), atol=1e-5)
