"""Under Triton's interpreter, with made-up times."""

import math
import os
import warnings

import numpy as np
import pytest
import torch

os.environ.setdefault("TRITON_INTERPRET", "1")
triton = pytest.importorskip("triton")
import triton.language as tl  # noqa: E402

from costmodel.integrations.triton import Snapshot, prune  # noqa: E402


@pytest.fixture(autouse=True)
def no_memory(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTMODEL_CACHE", str(tmp_path))


def doubler(
    keep,
    blocks=(1, 2, 4, 8, 16),
    warps=(1, 2),
    time=lambda block, warps: 1 + abs(math.log2(block / 4)) + warps,
    **options,
):
    """A function that doubles a tensor in place, and the list of configs that have been timed."""
    timed, current = [], []

    def do_bench(call, quantiles):
        call()
        timed.append(current[-1])
        return [time(*current[-1])] * 3

    def note(arguments):
        current.append((arguments["BLOCK"], arguments["num_warps"]))

    configs = [triton.Config({"BLOCK": b}, num_warps=w, pre_hook=note) for b in blocks for w in warps]

    @prune(keep)
    @triton.autotune(configs, key=["n"], do_bench=do_bench, **options)
    @triton.jit
    def kernel(x, factor, n, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(x + at, tl.load(factor) * tl.load(x + at, at < n), at < n)

    def double(x):
        kernel[lambda meta: (triton.cdiv(len(x), meta["BLOCK"]),)](x, torch.full((1,), 2.0).expand(3), n=len(x))
        return x, (kernel.best_config.kwargs["BLOCK"], kernel.best_config.num_warps)

    return double, timed


def test_an_update_in_place_happens_once_and_the_users_hooks_still_run():
    seen = []
    double, timed = doubler(4, pre_hook=lambda arguments, reset_only=False: seen.append(arguments["x"][0].item()))
    x, best = double(torch.ones(20))
    assert x.tolist() == [2] * 20 and seen == [1] * 5
    assert len(set(timed)) == len(timed) == 4 and best in timed
    assert double(x)[0].tolist() == [4] * 20 and len(timed) == 4


@pytest.mark.parametrize(("left", "keep", "count"), [(6, 0.5, 3), (2, 0.3, 1), (10, 0.3, 3), (3, 8, 3)])
def test_a_share_is_of_what_the_users_pruning_leaves(left, keep, count):
    double, timed = doubler(keep, prune_configs_by={"early_config_prune": lambda configs, *_, **__: configs[:left]})
    assert double(torch.ones(5))[0].tolist() == [2] * 5 and len(timed) == count


def test_a_later_run_starts_from_what_other_shapes_taught(tmp_path):
    assert doubler(1.0)[0](torch.ones(8))[1] == (4, 1)
    assert doubler(1)[0](torch.ones(12))[1] == (4, 1)
    for path in tmp_path.rglob("*.json"):
        path.write_text(path.read_text()[:-9])
    assert doubler(2)[0](torch.ones(9))[0].tolist() == [2] * 9


def test_configs_that_do_not_fit_are_passed_over_whatever_the_budget():
    double, _ = doubler(1, time=lambda block, warps: 1 if block == 16 else math.inf)
    assert double(torch.ones(8))[1][0] == 16


def test_a_trial_that_raises_leaves_the_arguments_as_they_were():
    x = torch.ones(8)
    with pytest.raises(ZeroDivisionError):
        doubler(3, time=lambda block, warps: 1 / 0)[0](x)
    assert x.tolist() == [1] * 8


def test_misuse_is_named():
    with pytest.raises(TypeError, match="must stand above"):
        prune()(print)
    with pytest.raises(ValueError, match=r"keep is 1\.5"):
        prune(1.5)


def autotuned(keep, key=("n",), **options):
    """A decorator. With `keep=None` it is plain Triton's."""

    def do_bench(call, quantiles):
        call()
        return [1.0] * 3

    configs = [triton.Config({"BLOCK": block}) for block in (4, 8, 16)]
    autotune = triton.autotune(configs, key=list(key), do_bench=do_bench, **options)
    return autotune if keep is None else lambda kernel: prune(keep)(autotune(kernel))


@triton.jit
def accumulate(x, total, n, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.atomic_add(total + 0 * at, tl.load(x + at, at < n), at < n)


def grid(meta):
    return (triton.cdiv(16, meta["BLOCK"]),)


@pytest.mark.parametrize("keep", [1, 2, 0.1])
@pytest.mark.parametrize("options", [{"reset_to_zero": ["total"]}, {"restore_value": ["total"]}])
def test_resets_and_restores_give_what_plain_triton_gives(keep, options):
    totals = []
    for kernel in (autotuned(keep, **options)(accumulate), autotuned(None, **options)(accumulate)):
        total = torch.full((1,), 100.0)
        for _ in range(2):
            kernel[grid](torch.ones(16), total=total, n=16)
            totals.append(total.item())
    assert totals[:2] == totals[2:] == ([16, 32] if "reset_to_zero" in options else [116, 132])


def inference_tensor():
    with torch.inference_mode():
        return torch.ones(16)


@pytest.mark.parametrize(
    "make_input",
    [
        inference_tensor,
        lambda: torch.ones(16, requires_grad=True),
        lambda: torch.nn.Parameter(torch.ones(16)),
        lambda: torch.ones(20)[4:],
        lambda: torch.ones(16).unfold(0, 4, 1),
        lambda: torch.ones(16).expand(3, 16),
        lambda: triton.reinterpret(torch.ones(16).view(torch.int32), tl.float32),
    ],
)
def test_any_tensor_that_triton_takes_may_be_an_input(make_input):
    total = torch.zeros(1)
    autotuned(2)(accumulate)[grid](make_input(), total, 16)
    assert total.item() == 16


def test_tensors_in_tuples_are_restored_and_tuple_keys_tell_shapes_apart(tmp_path):
    @autotuned(2, key=["shape"])
    @triton.jit
    def increment(tensors, unused, empty, shape, BLOCK: tl.constexpr):
        at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        tl.store(tensors[1] + at, tl.load(tensors[1] + at, at < shape[0]) + tl.load(tensors[0]), at < shape[0])

    for size in (16, 9):
        x = torch.zeros(size)
        increment[grid]((torch.ones(1), x), None, torch.empty(0), (size,))
        assert x.tolist() == [1] * size
    assert len(list(tmp_path.rglob("*.json"))) == 2


def test_a_snapshot_restores_inference_tensors_and_never_writes_unchanged_memory(tmp_path):
    np.ones(4, np.float32).tofile(tmp_path / "values")
    with warnings.catch_warnings(action="ignore"):
        read_only = torch.from_numpy(np.memmap(tmp_path / "values", np.float32, "r"))
    written = inference_tensor()
    snapshot = Snapshot([read_only, written])
    written.numpy()[3] = 5
    snapshot.restore()
    assert written.tolist() == [1] * 16
