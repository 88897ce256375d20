"""What passes between the kernels of a chain, and when a chain's records go stale."""

from dataclasses import replace

import numpy as np
import pytest

import costmodel
from collectors.check_data import Buffer, CheckData, dtype_of, relative_error
from collectors.collector import Collector
from costmodel.backends.registry import FAMILIES
from costmodel.data.groups import load_groups
from costmodel.data.summary import summarise
from costmodel.kernels.lowering.fusion import fusions
from costmodel.programs import catalog
from tests.support import H100, emulated_target, row, store

ATTENTION = "attention-b1-h1-64x64x64"


def best_of_each_fusion(task, device=H100):
    schedules = {}
    for schedule in catalog.space(task, device):
        schedules.setdefault(schedule.get("fusion", 0), schedule)
    return list(schedules.values())


def narrow_tensors(task):
    return [[s.output.name for s in stages[:-1] if s.output.dtype != "float32"] for stages in fusions(task)]


def test_only_whole_gemm_operands_are_stored_in_16_bits():
    assert narrow_tensors(costmodel.task(ATTENTION, "float16")) == [["t2"], ["t2"], []]
    assert narrow_tensors(costmodel.task("attention-b1-h8-1x512x64", "float16")) == [[], [], []]
    assert narrow_tensors(costmodel.task("gatedmlp-1x64x128", "bfloat16")) == [["t0"], []]
    text = "H[i,j] = sum(X[i,k] * W[j,k]); Y[i,j] = sum(H[i,k] * W[j,k]) + exp(H[i,j])"
    assert narrow_tensors(costmodel.expression(text, {"X": (64, 64), "W": (64, 64)}, "float16")) == [[], []]


@pytest.mark.parametrize(("dtype", "product", "tolerance"), [("bfloat16", 320, 0.008), ("float16", 70_000, 0.002)])
def test_attention_is_accurate_with_large_logits(emulation, dtype, product, tolerance):
    task = costmodel.task(ATTENTION, dtype)
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 1, 64, 64)).astype(dtype_of(dtype))
    q[..., -1] = k[..., -1] = product**0.5
    expected = task.reference(q, k, v).astype(np.float32)
    output = Buffer(dtype=q.dtype, expected=expected, scale=float(np.abs(expected).max()))
    inputs = [Buffer(dtype=q.dtype, initial=array) for array in (q, k, v)]
    data = CheckData(buffers=(*inputs, output), tolerance=tolerance, launches=1)
    with Collector(emulated_target(H100)) as collector:
        program = catalog.program(task, best_of_each_fusion(task)[2], H100)
        assert [result.message for result in collector.measure(data, [program])] == [None]


def versions(task, device):
    return [catalog.program_id(task, schedule).family_version for schedule in best_of_each_fusion(task, device)]


def test_only_the_chains_whose_code_changed_left_version_12(cpu):
    assert versions(costmodel.task(ATTENTION, "float32"), cpu.device) == [12, 12, 12]
    assert versions(costmodel.task(ATTENTION, "float32"), H100) == [12, 12, 12]
    assert versions(costmodel.task(ATTENTION, "float16"), replace(H100, arch="sm_80")) == [12, 12, 13]


def test_a_chain_follows_the_versions_of_its_own_stages_alone(cpu, monkeypatch):
    task = costmodel.task(ATTENTION, "float32")
    for family in FAMILIES.values():
        if family.kind == "cuda" or family.name == "winograd":
            monkeypatch.setattr(family, "version", family.version + 1)
    assert versions(task, cpu.device) == [12, 12, 12]
    assert min(versions(task, H100)) > 12


def test_stale_chains_are_left_out_of_training(tmp_path):
    task = costmodel.task(ATTENTION, "float16")
    current, _, stale = best_of_each_fusion(task)
    space = catalog.space(task, H100)
    store(
        tmp_path,
        [row(space.index(current), task=ATTENTION), row(space.index(stale), task=ATTENTION, family_version=12)],
    )
    with pytest.warns(UserWarning, match="1 rows are of another version"):
        (group,) = load_groups(tmp_path)
    assert group.schedules == [current]


def test_only_a_version_older_than_any_of_todays_is_noted(tmp_path):
    task = costmodel.task(ATTENTION, "float16")
    space = catalog.space(task, H100)
    store(tmp_path, [row(space.index(schedule), task=ATTENTION) for schedule in best_of_each_fusion(task)])
    store(tmp_path, [row(task="softmax-4x64"), row(task="softmax-4x40000")])
    assert summarise(tmp_path).mixtures() == []
    store(tmp_path, [row(task=ATTENTION, family_version=11)])
    assert summarise(tmp_path).mixtures() == ["h100 chain mixes versions: 11; 12; 13"]


def attention_with_rounding(q, k, v, scores_dtype):
    """As a kernel computes it, in float32 and one term after another, but with the scores stored in some dtype."""
    dtype = q.dtype
    q, k, v = (array.astype(np.float32) for array in (q, k, v))
    scores = sum(q[..., :, None, d] * k[..., None, :, d] for d in range(q.shape[-1]))
    with np.errstate(all="ignore"):
        scores = scores.astype(scores_dtype).astype(np.float32) * np.float32(q.shape[-1] ** -0.5)
        weights = np.exp(scores - scores.max(-1, keepdims=True))
        weights = (weights / weights.sum(-1, keepdims=True)).astype(dtype).astype(np.float32)
    return (weights @ v).astype(dtype).astype(np.float32)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("name", [ATTENTION, "attention-b1-h4-1x300x128", "attention-b2-h2-50x50x80"])
def test_the_check_tells_16_bit_scores_from_float32_ones(name, dtype):
    data = catalog.check_data(costmodel.task(name, dtype), H100)
    *inputs, output = data.buffers
    q, k, v = (buffer.initial for buffer in inputs)
    assert relative_error(attention_with_rounding(q, k, v, np.float32), output) < data.tolerance / 2
    assert relative_error(attention_with_rounding(q, k, v, q.dtype), output) > data.tolerance * 2
