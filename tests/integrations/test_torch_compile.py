import pytest
import torch
from torch import nn
from torch.nn import functional

import costmodel
from costmodel.search.in_process import InProcessRunner
from tests.graphs.networks import Attentive, Convolutional

pytestmark = pytest.mark.filterwarnings("error:costmodel leaves")
QUICK = {
    "passes": [
        "fold_constants",
        "fold_batch_norms",
        "propagate_layouts",
        "fuse_epilogues",
        "pack_weights",
        "reuse_buffers",
    ],
    "compare": False,
    "model": "analytic",
}


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)
    costmodel.compile_summary(clear=True)


def agrees(compiled, function, *arguments):
    """The first call of a shape is PyTorch's, so the second counts."""
    with torch.no_grad():
        compiled(*(torch.randn_like(a) if a.is_floating_point() else a for a in arguments))
        torch.testing.assert_close(compiled(*arguments), function(*arguments), atol=3e-5, rtol=1e-4)


def test_new_batch_sizes_and_changed_weights_match_eager():
    network = Convolutional().eval()
    compiled = torch.compile(network, backend="costmodel", options=QUICK)
    for batch in (2, 3, 5):
        agrees(compiled, network, network.example(batch))
    with torch.no_grad():
        kept = compiled(x := network.example(5))
        copies = [output.clone() for output in kept]
        for change in (
            lambda: network.load_state_dict(Convolutional().state_dict()),
            lambda: network.head.weight.data.mul_(2),
        ):
            change()
            torch.testing.assert_close(compiled(x), network(x), atol=3e-5, rtol=1e-4)
    torch.testing.assert_close(list(kept), copies)
    summary = costmodel.compile_summary()
    assert summary["calls"].tolist() == [2, 7] and set(summary["pytorch"]) == {""}
    assert (summary["ours"] == summary["operations"]).all() and (summary["flops_share"] == 1).all()


def test_the_defaults_work_in_inference_mode_and_layers_share_a_graph_across_breaks():
    class Broken(nn.Linear):
        def forward(self, x):
            y = functional.linear(x, self.weight, self.bias).relu()
            return y * 2 if y.sum() > 0 else y

    network = nn.Sequential(
        Broken(24, 24), Broken(24, 24), nn.TransformerEncoderLayer(24, 2, 32, batch_first=True)
    ).eval()
    with torch.inference_mode():
        agrees(torch.compile(network, backend="costmodel"), network, torch.randn(2, 9, 24))
    assert costmodel.compile_summary()["kernels"].sum() > 0


def test_gradients_fall_back_and_are_right():
    network = Attentive()
    x = network.example().requires_grad_()
    got, wanted = (
        torch.autograd.grad(f(x).square().sum(), [x, network.scale])
        for f in (torch.compile(network, backend="costmodel"), network)
    )
    torch.testing.assert_close(got, wanted)
    assert "gradients are needed" in costmodel.compile_summary()["pytorch"][0]


def awkward(x, mask):
    y = x.clone()
    y[:, :, ::2] *= 3
    rotated = torch.cat([-y[..., 4:], y[..., :4]], -1)
    attended = functional.scaled_dot_product_attention(rotated, y, x, attn_mask=mask)
    return (
        attended.softmax(1).sum(),
        x.mT,
        torch.div(y, 2, rounding_mode="floor"),
        (1 - y).amax((0, -1)),
        x.double() + 1,
    )


def test_views_slices_masks_and_what_we_do_not_cover():
    mask = torch.rand(5, 5) > 0.3
    mask[2] = False
    agrees(
        torch.compile(awkward, backend="costmodel", options=QUICK),
        awkward,
        torch.randn(2, 5, 3, 16)[..., ::2].transpose(1, 2),
        mask,
    )
    assert costmodel.compile_summary()["ours"][0] >= 6


@pytest.mark.parametrize(
    ("function", "cause"),
    [(lambda x: x.add_(1)[1:], "changes its inputs"), (lambda x: functional.dropout(x).relu(), "random numbers")],
)
def test_side_effects_happen_once_a_call(function, cause):
    results = []
    for call in (torch.compile(function, backend="costmodel"), function):
        torch.manual_seed(1)
        results.append([call(x := torch.ones(64)), call(x), x])
    torch.testing.assert_close(*results)
    assert cause in costmodel.compile_summary()["pytorch"][0]


def test_a_number_that_varies_is_not_compiled_in():
    compiled, x = torch.compile(lambda x, by: (x * by).relu(), backend="costmodel", options=QUICK), torch.randn(8)
    for by in (2.0, 3.0, 4.0, 3.0, 4.0):
        torch.testing.assert_close(compiled(x, by), (x * by).relu())


def test_a_product_stays_with_pytorch_where_that_measures_faster(monkeypatch):
    monkeypatch.setattr(InProcessRunner, "call_sampler", lambda *_: lambda: 1.0)
    monkeypatch.setattr(InProcessRunner, "program_sampler", lambda *_: lambda: 100.0)
    network = nn.Sequential(nn.Linear(512, 512), nn.ReLU())
    agrees(torch.compile(network, backend="costmodel", options={"passes": "all"}), network, torch.randn(64, 512))
    (row,) = costmodel.compile_summary().itertuples()
    assert (row.ours, row.flops_share) == (1, 0) and "measured faster" in row.pytorch


def test_a_wrong_kernel_is_caught_and_pytorch_answers(monkeypatch):
    from costmodel.graphs.operators import OPERATORS

    monkeypatch.setitem(OPERATORS, "relu", OPERATORS["abs"])
    with pytest.warns(UserWarning, match="differs from PyTorch's"):
        agrees(torch.compile(lambda x: x.relu(), backend="costmodel", options=QUICK), torch.relu, torch.randn(64))


def test_an_unknown_option_or_pass_is_named():
    for options, cause in (({"pases": []}, "no option 'pases'"), ({"passes": ["fold"]}, "unknown pass 'fold'")):
        with pytest.raises(Exception, match=cause):
            torch.compile(lambda x: x + 1, backend="costmodel", options=options)(torch.ones(2))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("kind", [Convolutional, Attentive])
def test_networks_match_eager_on_the_gpu(kind, dtype):
    network = kind().eval().to("cuda", dtype)
    compiled, x = (
        torch.compile(network, backend="costmodel", options={"compare": False}),
        network.example().to("cuda", dtype),
    )
    with torch.no_grad(), torch.cuda.stream(torch.cuda.Stream()):
        compiled(x)
        torch.testing.assert_close(compiled(x), network(x), atol=0.15, rtol=0.05)
    assert costmodel.compile_summary()["kernels"][0] > 0
