import pickle

import numpy as np
import pytest
import torch
from torch.nn import functional

import costmodel
from costmodel.tasks import reference
from costmodel.tasks.names import recorded_expression
from tests.random_expressions import random_task

SHAPES = {"X": (4, 6), "W": (5, 6)}


def images(function):
    return lambda x, *rest: function(x.permute(0, 3, 1, 2), *rest).permute(0, 2, 3, 1)


@pytest.mark.parametrize(
    ("name", "meaning"),
    [
        ("matmul-3x4x5", torch.matmul),
        ("matmul-3x4x5-tt", lambda x, w: x.T @ w.T),
        ("bmm-b2-3x4x5-tn", lambda x, w: x.mT @ w),
        (
            "conv2d-b2-9x7x4-o6-f3s2d2g2",
            images(lambda x, w: functional.conv2d(x, w.permute(0, 3, 1, 2), None, 2, 2, 2, 2)),
        ),
        (
            "depthwise-b1-8x7x4-f3s2",
            images(lambda x, w: functional.conv2d(x, w.permute(2, 0, 1)[:, None], None, 2, 1, 1, 4)),
        ),
        ("maxpool-b1-8x7x4-f3s2", images(lambda x: functional.max_pool2d(x, 3, 2, 1))),
        ("avgpool-b1-8x7x4-f3s2", images(lambda x: functional.avg_pool2d(x, 3, 2, 1))),
        ("softmax-3x9", lambda x: x.softmax(1)),
        ("layernorm-3x9", lambda x, w, b: functional.layer_norm(x, (9,), w, b)),
        ("rmsnorm-3x9-frozen", lambda x, w: functional.rms_norm(x, (9,), w, 1e-5)),
        ("gatedmlp-3x4x5", lambda x, gate, up, down: (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T),
        ("attention-b2-h3-4x6x5-causal", lambda *qkv: functional.scaled_dot_product_attention(*qkv, is_causal=True)),
    ],
)
@pytest.mark.parametrize("block", [reference.MAX_BLOCK_VALUES, 16])
def test_a_named_operator_means_what_pytorch_does(name, meaning, block, monkeypatch):
    monkeypatch.setattr(reference, "MAX_BLOCK_VALUES", block)
    task = costmodel.task(name)
    inputs = list(map(np.random.default_rng(0).standard_normal, task.input_shapes.values()))
    assert task.name == name
    np.testing.assert_allclose(task.reference(*inputs), meaning(*map(torch.from_numpy, inputs)), atol=1e-12)


@pytest.mark.parametrize(
    ("text", "others", "expected"),
    [
        ("Y[i] = X[i-1] + X[i] + X[i+1]", {}, [3, 7, 14, 12]),
        ("Y[i] = X[i+1] - X[i]", {"Y": 3}, [1, 2, 4]),
        ("Y[i] = X[3-i]", {}, [8, 4, 2, 1]),
        ("Y[p] = max(-X[2*p+r-1], r=3)", {}, [-1, -2]),
        ("Y[p] = mean(X[2*p+r])", {"r": 2}, [1.5, 6]),
        ("H[i] = X[i] + 1; Y[i] = H[i+1] * (i < 3) + H[i] * 0", {}, [3, 5, 9, 0]),
        ("\n  total = sum(X[i])  # a scalar\n  Y[i] = X[i] if X[i] > 2 else total", {}, [15, 15, 4, 8]),
        ("Y[i] = sum(X[k] * max(X[t] * (t <= k))) + X[i]", {}, [86, 87, 89, 93]),
    ],
)
def test_extents_padding_and_scopes(text, others, expected):
    assert costmodel.expression(text, {"X": (4,), **others}).reference(np.array([1, 2, 4, 8])).tolist() == expected


def test_linear_and_conv2d_are_expressions():
    assert costmodel.expression("C[a,b] = sum(W[b,c] * X[a,c])", SHAPES, "fp32") == costmodel.task(
        "linear-4x5x6", "float32"
    )
    text = "Y[n,p,q,o] = sum(X[n,2*p+r-1,2*q+s-1,c] * W[o,r,s,c])"
    assert costmodel.expression(text, {"X": (1, 8, 7, 4), "W": (6, 3, 3, 4)}).name == "conv2d-b1-8x7x4-o6-f3s2"
    assert costmodel.expression("Y[j,i] = sum(X[i,k] * W[j,k])", SHAPES).name.startswith("expression-")


def test_a_task_is_the_same_however_it_is_spelt_stored_or_sent():
    a, b = (
        costmodel.expression(t, {x: (4, 6)}) for t, x in (("Y[i]=max(X[i,k])", "X"), ("out[r] = max( A[r,c] )", "A"))
    )
    assert a == b and a.name == b.name
    for task in (random_task(seed, "float16") for seed in range(60)):
        assert task.recorded_sizes is None or recorded_expression(task.name, "float16", task.recorded_sizes) == task
        assert pickle.loads(pickle.dumps(task)) == task


@pytest.mark.parametrize(
    ("text", "column", "cause"),
    [
        ("Y[i,j] = X[i,k] * W[j,k]", 14, "k is not on the left"),
        ("Y[i,j] = X[i,j] + W[i,j]", 21, "axis 0 of W has size 5, but i in axis 0 of X runs over 4"),
        ("Y[i,j] = x[i,j]", 10, "x is not in shapes; did you mean X"),
        ("Y[i,j] = rleu(X[i,j])", 10, "unknown function rleu; did you mean relu"),
        ("Y[i] = X[i]", 8, "takes 2 subscripts, not 1"),
        ("Y[i,j] = X[i*j,j]", 12, "cannot multiply two indices"),
        ("Y[i,j] = X[i//2,j]", 12, "a subscript is affine"),
        ("Y[i,j] = X[i,j] - max(X[i,j])", 19, "no index to reduce"),
        ("Y[i,p] = max(X[i,2*p+r])", 5, "nothing says how far p runs"),
        ("Y[i,i] = X[i,i]", 5, "different index names"),
        ("X[i,j] = X[i,j]", 10, "X is read before it is set"),
        ("Y[i,j] += X[i,j]", 1, r"written sum\(...\)"),
        ("Y[i,j] = X[i,j] + é * 2", 19, "é is not in shapes"),
        ("Y[i,j] = X[i,j] + X[i,9]", 23, "outside an axis of size 6"),
        ("Y[i,j] = (X[i,j]", 10, "never closed"),
        ("Y[i,j] = __import__('os').system('true')", 10, "only numbers, tensors"),
    ],
)
def test_an_error_points_at_its_place(text, column, cause):
    with pytest.raises(costmodel.TaskError, match=f"line 1, column {column}: .*{cause}") as error:
        costmodel.expression(text, SHAPES)
    assert str(error.value).splitlines()[-1].index("^") == 4 + column - 1


@pytest.mark.parametrize(
    ("text", "shapes", "cause"),
    [
        ("Y[i] = " + "-" * 150 + "X[i]", {"X": 4}, "limit of nesting"),
        ("Y[i] = " + "-" * 15_000 + "X[i]", {"X": 4}, "limit of nesting"),
        ("Y[i] = X[i]" + " " * 30_000, {"X": 4}, "limit is 20,000"),
        ("Y[i] = X[i];" * 65, {"X": 4}, "limit is 64 statements"),
        ("", {}, "is empty"),
        ("Y[i] = X[i]", {"X": (0,)}, "whole numbers from 1"),
        ("Y[i] = X[i]", {"X": "4"}, "whole numbers from 1"),
        ("Y[i] = X[i]", {"X": 4, "*/ abort(); /*": 4}, "does not use"),
    ],
    ids=range(8),
)
def test_bad_sizes_are_refused(text, shapes, cause):
    with pytest.raises(costmodel.TaskError, match=cause):
        costmodel.expression(text, shapes)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("unused[i] = A[i]; Y[i] = B[i]", {"A": (3,), "B": (4,)}),
        ("; ".join(f"T{n + 1}[i] = T{n}[i]" + "+1" * 90 for n in range(60)), {"T0": (3,)}),
    ],
    ids=["an input that the output does not need", "too long once it is spelt out"],
)
def test_the_stored_definition_of_any_task_reads_back(text, shapes):
    task = costmodel.expression(text, shapes, "float32")
    assert recorded_expression(task.name, "float32", task.recorded_sizes) == task


@pytest.mark.parametrize("name", ["x" * 3000, "\ud800\0"], ids=["long", "unprintable"])
def test_a_message_shows_only_the_start_of_a_name(name):
    for text, shapes, frozen in [
        (f"Y[i] = {name}[i]", {}, []),
        ("Y[i] = X[i]", {name: "8x8"}, []),
        ("Y[i] = X[i]", {"X": 3}, [name]),
    ]:
        with pytest.raises(costmodel.TaskError) as refusal:
            costmodel.expression(text, shapes, frozen=frozen)
        assert len(str(refusal.value).encode()) < 300
