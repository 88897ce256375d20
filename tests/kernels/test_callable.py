import runpy
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import costmodel
from tests.support import ROOT

X, W = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in ((37, 101), (53, 101)))


@pytest.fixture(scope="module")
def kernel():
    return costmodel.tune("linear-37x53x101", trials=0, device="cpu", model="analytic").kernel


def misaligned(array):
    view = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    view[...] = array
    return view


VIEWS = {
    "plain": lambda a: a,
    "column-major": np.asfortranarray,
    "every other": lambda a: np.repeat(a, 2, 1)[:, ::2],
    "reversed": lambda a: a[::-1].copy()[::-1],
    "broadcast": lambda a: np.broadcast_to(a[:1], a.shape),
    "misaligned": misaligned,
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_any_view_gives_the_product(kernel, view):
    x, w = view(X), view(W)
    y = kernel(x, w)
    assert isinstance(y, np.ndarray) and y.dtype == np.float32
    np.testing.assert_allclose(y, x @ w.T, atol=1e-4)


def test_torch_in_gives_torch_out(kernel):
    y = kernel(torch.from_numpy(X.T.copy()).T, torch.nn.Parameter(torch.from_numpy(W)))
    torch.testing.assert_close(y, torch.from_numpy(X @ W.T), atol=1e-4, rtol=0)


def test_calls_from_several_threads_keep_their_own_results(kernel):
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda scale: kernel(X * scale, W * scale), range(200)))
    for scale, y in enumerate(results):
        np.testing.assert_allclose(y, scale**2 * (X @ W.T), atol=1e-4 * scale**2)


@pytest.mark.parametrize(
    ("arrays", "error", "cause"),
    [
        ((X, W.T), ValueError, r"w has shape \(101, 53\).*needs \(53, 101\); its axes are in another order"),
        ((X[0], W), ValueError, r"x has shape \(101,\)"),
        ((X.astype(float), W), TypeError, "x has dtype float64.*tuned for float32"),
        ((X.astype(">f4"), W), TypeError, "x has dtype >f4"),
        ((X, torch.from_numpy(W).bfloat16()), TypeError, "w has dtype torch.bfloat16"),
        ((torch.empty(37, 101, device="meta"), W), ValueError, "x is on device meta.*tuned for cpu"),
        ((X.tolist(), W), TypeError, "x is a list"),
        ((X,), TypeError, r"takes 2 arrays \(x, w\), but got 1"),
    ],
)
def test_a_wrong_argument_is_named(kernel, arrays, error, cause):
    with pytest.raises(error, match=cause):
        kernel(*arrays)


@pytest.fixture(scope="module")
def scaling():
    task = costmodel.expression("Y[i] = X[i] * a", {"X": (3,), "a": ()})
    return costmodel.tune(task, trials=0, device="cpu", model="analytic")


@pytest.mark.parametrize("two", [np.float32(2), np.array(2, np.float32), torch.tensor(2.0), 2.0, 2], ids=repr)
def test_a_scalar_input_may_be_a_number(scaling, two):
    for scale in (two, two * 2):
        assert scaling.kernel(np.ones(3, np.float32), scale).tolist() == [scale] * 3


def test_a_number_of_another_dtype_or_for_a_vector_is_named(scaling):
    with pytest.raises(TypeError, match="a has dtype float64"):
        scaling.kernel(np.ones(3, np.float32), np.float64(2))
    with pytest.raises(ValueError, match=r"X has shape \(\), but .* needs \(3,\)"):
        scaling.kernel(1.0, 2.0)


def launcher(folder):
    return runpy.run_path(str(folder / "launcher.py"))["kernel"]


def test_a_launcher_refuses_the_source_of_a_later_result(scaling, tmp_path):
    scaling.export(tmp_path)
    assert launcher(tmp_path)(np.ones(3, np.float32), np.float32(2)).tolist() == [2] * 3
    costmodel.tune("linear-37x53x101", trials=0, device="cpu", model="analytic").save(tmp_path)
    with pytest.raises(RuntimeError, match=r"kernel\.c has changed"):
        launcher(tmp_path)(np.ones(3, np.float32), np.float32(2))


def test_a_launcher_of_the_first_release_cannot_run_a_later_result(scaling, tmp_path):
    shutil.copytree(ROOT / "tests/released/exported", tmp_path, dirs_exist_ok=True)
    scaling.save(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"kernel\.json"):
        launcher(tmp_path)()
