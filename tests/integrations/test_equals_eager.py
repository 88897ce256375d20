"""The backend gives eager's values, aliasing and side effects on every call, whatever the first call was."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

import costmodel
from costmodel.programs import catalog

pytestmark = pytest.mark.filterwarnings("error:costmodel leaves")

OPTIONS = {
    "passes": [
        "fold_constants",
        "fold_batch_norms",
        "merge_linears",
        "match_attention",
        "propagate_layouts",
        "fuse_epilogues",
        "fuse_elementwise",
        "pack_weights",
        "reuse_buffers",
    ],
    "compare": False,
    "model": "analytic",
}
CALLS = []  # the arguments of `counted`


@torch.library.custom_op("costmodel_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    CALLS.append(x)
    return x + len(CALLS)


@torch.library.custom_op("costmodel_tests::positives", mutates_args=())
def positives(x: torch.Tensor) -> torch.Tensor:
    return x[x > 0]


counted.register_fake(torch.empty_like)
positives.register_fake(lambda x: x.new_empty(torch.library.get_ctx().new_dynamic_size()))


@pytest.fixture(autouse=True)
def afresh():
    torch._dynamo.reset()
    torch.manual_seed(0)
    costmodel.compile_summary(clear=True)
    with torch.no_grad():
        yield


def compiled(function, fullgraph=False, **options):
    return torch.compile(function, backend="costmodel", fullgraph=fullgraph, options=OPTIONS | options)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, atol=3e-5, rtol=1e-4, equal_nan=True)


def check_calls(function, calls, **settings):
    """Each item of `calls` is one call's arguments. They are compared afterwards too."""
    ours = compiled(function, **settings)
    for arguments in calls:
        copies = copy.deepcopy(arguments)
        assert_same((ours(*arguments), arguments), (function(*copies), copies))


def random_calls(*shapes):
    return [[torch.randn(shape) for shape in shapes] for _ in range(3)]


def report():
    (row,) = costmodel.compile_summary().itertuples()
    return row


def written_out_attention(q, k, v, mask):
    return (q @ k.mT + mask).softmax(-1) @ v


@pytest.mark.parametrize("attention", [functional.scaled_dot_product_attention, written_out_attention])
def test_rows_that_are_all_masked_after_a_first_call_without_padding(attention):
    calls = []
    for fill in (0, torch.finfo(torch.float32).min, -1e31, -1e9, -torch.inf):
        mask = torch.zeros(1, 1, 6, 6)
        mask[..., :2, :] = fill
        mask[..., :2] = fill
        calls.append([*torch.randn(3, 1, 2, 6, 8), mask])
    check_calls(lambda *arguments: attention(*arguments), calls)
    assert report().flops_share == 1


@pytest.mark.parametrize("function", [lambda x: x.softmax(-1).log(), lambda x: x.exp().log()])
def test_a_logarithm_of_a_subnormal_result_is_finite(function):
    check_calls(function, [[torch.tensor([[0.0, -gap]])] for gap in (1, 88, 90, 200)])
    assert report().pytorch == ""


def test_attention_gives_zeros_where_all_scores_overflow_without_a_mask():
    q, k, v = torch.rand(3, 1, 2, 6, 8) + 2
    overflowing = q.index_fill(2, torch.tensor([0]), -3e38)
    check_calls(
        lambda *arguments: functional.scaled_dot_product_attention(*arguments), [[q, k, v], [overflowing, k, v]]
    )
    assert report().flops_share == 1


def test_concatenation_keeps_the_sign_of_zero():
    check_calls(lambda x: 1 / torch.cat([x, x, x]), [[torch.ones(2)], [torch.tensor([-0.0, 0.0])]])
    assert report().pytorch == ""


def grouped_convolutions(x, w, bias):
    multiplied = functional.conv2d(x, w[:, :1], groups=4, padding=1)
    return functional.conv2d(multiplied[:, :4], w, bias, stride=2, groups=2).relu(), multiplied


def padded_convolution(x, w):
    return functional.conv2d(functional.pad(x, (0, 2, 1, 0)), w, stride=2, padding=(0, 1))


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (grouped_convolutions, [(2, 4, 7, 6), (8, 2, 3, 3), (8,)]),
        (lambda x, w: functional.group_norm(x.permute(0, 3, 1, 2), 2, w, w).mean(1), [(2, 3, 5, 6), (6,)]),
        (lambda x: functional.adaptive_avg_pool2d(functional.interpolate(x, scale_factor=3), 2), [(1, 3, 4, 2)]),
        (lambda x: functional.normalize(functional.glu(x), dim=1).log_softmax(0).max(1).values, [(3, 10)]),
        (lambda y, a, b: y.baddbmm(a, b, beta=0.5, alpha=-2), [(5,), (2, 3, 4), (2, 4, 5)]),
    ],
)
def test_layers_that_leave_nothing_to_pytorch(function, shapes):
    check_calls(function, random_calls(*shapes))
    assert report().pytorch == ""


def test_a_convolution_reads_through_uneven_padding():
    check_calls(padded_convolution, random_calls((1, 3, 6, 7), (4, 3, 3, 3)))
    assert (report().operations, report().pytorch) == (1, "")


def test_arithmetic_before_a_cast_to_integers_rounds_as_in_pytorch():
    def truncated(distance, x, square):
        bucket = (torch.log(distance.float() / 8) / math.log(16) * 8).long()
        return bucket, ((x * x - square) * 1e9).long()  # a fused multiply-add would not give 0

    x = torch.rand(3000)
    check_calls(truncated, [[torch.full([3000], 9), x * 0, x * 0], [torch.arange(8, 3008), x, x * x]])
    assert report().pytorch == ""


def test_an_index_out_of_range_raises_as_in_pytorch():
    table = torch.randn(5, 3)
    ours = compiled(lambda index: functional.embedding(index, table))
    ours(torch.tensor([0, 4]))
    with pytest.raises(IndexError):
        ours(torch.tensor([0, 5]))
    assert_same(ours(torch.tensor([1, 2])), table[1:3])
    assert report().pytorch == ""


def test_gelu_does_not_hide_an_overflow():
    ours = compiled(lambda x: functional.gelu(x))
    ours(torch.zeros(2))
    assert not ours(torch.tensor([-torch.inf, torch.inf])).isfinite().any()
    assert report().pytorch == ""


@pytest.mark.parametrize("function", [lambda x: x.mean(), lambda x: x.view(-1, 4).sum(0)])
def test_long_sums_do_not_drift(function):
    ours = compiled(function)
    ours(torch.zeros(1 << 25))
    x = torch.full([1 << 25], 0.7)
    torch.testing.assert_close(ours(x), function(x.double()).float(), rtol=1e-5, atol=0)
    assert report().pytorch == ""


def test_without_winograd_a_nan_pixel_reaches_only_the_outputs_that_read_it(monkeypatch):
    def space_that_favours_winograd(*arguments, space=catalog.space):
        schedules = space(*arguments)
        return [schedule for schedule in schedules if schedule.family == "winograd"] or schedules

    monkeypatch.setattr(catalog, "space", space_that_favours_winograd)
    layer = nn.Conv2d(64, 64, 3, padding=1)
    x = torch.randn(1, 64, 16, 16).to(memory_format=torch.channels_last)
    spoiled = x.clone()
    spoiled[0, 0, 5, 5] = torch.nan
    counts = {}
    for winograd in (True, False):
        ours = compiled(layer, winograd=winograd)
        ours(x)
        counts[winograd] = ours(spoiled)[0, 0].isnan().sum()
    assert counts[True] > counts[False] == 9


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x.relu_(),
        lambda x: x.add_(1)[1:],
        lambda x: x.t_(),
        lambda x: x.unsqueeze_(0).relu(),
        lambda x: (x.data.mul_(2), x.relu())[1],
        lambda x: (x.detach()[0].zero_(), x.relu())[1],
        lambda x: torch.add(x, 1, out=x),
        lambda x: (x.relu(), x)[1],
        lambda x: (x.relu(), x.contiguous(), x.t(), x[1])[1:],
        lambda x: (y := x.relu(), y, y.view(-1)),
        lambda x: (x.relu(), x.relu(), x.clone()),
        lambda x: (x.relu(), x.view(torch.int32)),
        lambda x: (y := x.relu(), y.view(torch.int32)),
    ],
)
def test_every_call_aliases_and_changes_what_eager_does(function):
    def observed(call, x):
        result = call(x)
        tensors = [x, *(result if isinstance(result, tuple) else [result])]
        sharing = [(a is b, a.untyped_storage() is b.untyped_storage()) for a in tensors for b in tensors]
        return tensors, sharing, [tensor.stride() for tensor in tensors]

    ours = compiled(function)
    for (x,) in random_calls((3, 4)):
        assert_same(observed(ours, x.clone()), observed(function, x.clone()))


@pytest.mark.parametrize("norm", [nn.BatchNorm1d(4), nn.InstanceNorm1d(4, track_running_stats=True)])
def test_running_statistics_are_updated_once_a_call(norm):
    twin = copy.deepcopy(norm)
    ours = compiled(lambda x: norm(x).relu())
    for (x,) in random_calls((2, 4, 5)):
        assert_same((ours(x), norm.state_dict()), (twin(x).relu(), twin.state_dict()))


@pytest.mark.parametrize("function", [counted, lambda x: checkpoint(counted, x, use_reentrant=False)])
def test_a_custom_operator_runs_once_a_call(function):
    CALLS.clear()
    ours = compiled(lambda x: function(x.relu()).relu())
    inputs = torch.randn(3, 5)
    for number, x in enumerate(inputs, 1):
        assert_same(ours(x), x.relu() + number)
        assert_same(torch.stack(CALLS), inputs[:number].relu())


def fused_adam_step(network):
    for parameter in network.parameters():
        parameter.grad = torch.ones_like(parameter)
        parameter.grad[0] = 0  # a dead unit
    torch.optim.Adam(network.parameters(), lr=0.1, fused=True).step()


def write_through_data(network):
    for tensor in network.state_dict().values():
        tensor.data.view(-1)[-1:] += 1


def write_through_numpy(network):
    for tensor in network.state_dict().values():
        tensor.numpy().reshape(-1)[tensor.numel() // 2] += 1


def replace_data(network):
    for parameter in network.parameters():
        parameter.data = parameter.data * 0.5


def load_other_weights(network):
    network.load_state_dict(small_and_large_weights().state_dict())


def small_and_large_weights():
    layers = nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.Flatten(), nn.Linear(128, 160), nn.Linear(160, 8)
    return nn.Sequential(*layers).eval()


@pytest.mark.parametrize(
    ("freezing", "changes"),
    [
        ("auto", [fused_adam_step, write_through_data, write_through_numpy, replace_data, load_other_weights]),
        (False, [fused_adam_step, write_through_data, write_through_numpy, replace_data, load_other_weights]),
        (True, [replace_data, load_other_weights]),
    ],
)
def test_changed_weights_are_used_at_once(freezing, changes):
    network = small_and_large_weights()
    ours = compiled(network, freezing=freezing)
    x = torch.randn(2, 3, 6, 6)
    for change in changes:
        before = ours(x)
        change(network)
        assert_same(ours(x), network(x))
        assert not torch.allclose(network(x), before)
    assert report().flops_share == 1
    assert report().frozen_share == pytest.approx({"auto": 0.08, False: 0, True: 1}[freezing], abs=0.01)


@pytest.mark.parametrize("rows", [16, 2048])
def test_rows_written_into_a_buffer_made_in_inference_mode(rows):
    class Bank(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("keys", torch.zeros(rows, 16))

        def forward(self, x):
            return x @ self.keys.T

    with torch.inference_mode():
        bank = Bank()
        ours = compiled(bank)
        for row, (x,) in enumerate(random_calls((4, 16)), 9):
            bank.keys[row] = 1
            assert_same(ours(x), bank(x))
    assert report().flops_share == 1


ROW = torch.arange(-8.0, 8.0)
FLAGS = torch.tensor([True, False, True, False])


@pytest.mark.parametrize(
    ("function", "varied"),
    [
        (lambda x, by: (x * by).reciprocal(), [2.0, 3.0, 0.0, -0.0, torch.nan, 2, True]),
        (lambda x, by: (x * by).relu(), [torch.tensor(value, dtype=torch.float64) for value in (2, 3, 4)]),
        (lambda x, by: (x * by.item()).relu(), [torch.tensor(value) for value in (2, 3, 4, 3)]),
        (lambda x, by: (x * by.sum().item()).relu(), [ROW, ROW + 1, ROW + 2]),
        (lambda x, start: x[start : start + 2].relu(), [0, 1, 2, 1]),
        (lambda x, y: x.relu() + y.as_strided([4], [1], 6), [ROW[:12], ROW[2:14], ROW[4:]]),
        (lambda x, y: (x + y).relu(), [ROW[:4], ROW[::4], ROW[:12:3], ROW[:1].expand(4), torch._neg_view(ROW[:4])]),
        (lambda x, flags: x[flags].relu(), [FLAGS, ~FLAGS, FLAGS | True]),
        (lambda x, y: positives(y).relu(), [ROW, ROW + 3, ROW - 3]),
        (lambda x, y: torch.cond(y.sum() > 0, torch.relu, torch.neg, [x]), [ROW, ROW + 3, ROW]),
    ],
)
def test_whatever_else_varies_between_calls_is_followed(function, varied):
    ours = compiled(function, fullgraph=True)
    with torch._dynamo.config.patch(recompile_limit=16):
        for value in varied * 2:
            x = torch.randn(4)
            assert_same(ours(x, value), function(x, value))


def test_the_callers_modes_are_followed():
    layer = nn.Linear(16, 8)
    ours = compiled(layer)
    modes = [torch.no_grad(), torch.autocast("cpu"), torch.autocast("cpu", torch.float16), torch.inference_mode()]
    for mode in [*modes, torch.enable_grad(), *modes]:
        x = torch.randn(4, 16)
        with mode:
            got, expected = ours(x), layer(x)
        assert_same(got, expected)
        assert (got.requires_grad, got.is_inference()) == (expected.requires_grad, expected.is_inference())


def squares(x):
    return (x * x).relu().sum()


@pytest.mark.parametrize(
    "function",
    [
        lambda x: torch.vmap(squares)(x),
        lambda x: torch.func.grad(squares)(x),
        lambda x: torch.vmap(torch.func.grad(squares))(x),
        lambda x: torch.func.jacrev(torch.tanh)(x),
        lambda x: torch.func.jvp(squares, (x,), (x,)),
        lambda x: torch.vmap(lambda row: row.add_(1))(x),
    ],
)
def test_function_transforms_inside_the_compiled_function(function):
    check_calls(function, random_calls((3, 4)))
    assert not torch._C._are_functorch_transforms_active()


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (nn.RMSNorm(8), [(4, 8)]),
        (nn.GRUCell(8, 8), [(4, 8)]),
        (nn.LSTMCell(8, 8), [(4, 8)]),
        (nn.CosineSimilarity(), [(4, 8), (4, 8)]),
        (nn.InstanceNorm1d(4, affine=True), [(2, 4, 8)]),
        (nn.Sequential(nn.Conv1d(4, 4, 3), nn.GroupNorm(2, 4)), [(2, 4, 8)]),
        (nn.RReLU(), [(4, 8)]),
        (lambda x: x * functional.one_hot(x.argmax(-1), 8), [(4, 8)]),
        (lambda x: torch.fft.rfft(x).abs(), [(4, 8)]),
        (lambda x: x.view(torch.int32).bitwise_and(-256).view(torch.float32), [(4, 8)]),
    ],
)
def test_an_operator_that_we_lack_costs_only_itself(layer, shapes):
    if isinstance(layer, nn.Module):
        layer.eval()
    check_calls(lambda x, *others: layer(x.relu(), *others), random_calls(*shapes))
    assert report().ours >= 1 and not report().pytorch.startswith("all")


def test_a_call_that_addresses_its_arguments_storage_finds_it_as_in_eager():
    def function(x):
        y = x.tanh()
        z = y.relu()
        return torch.as_strided_scatter(y, x[:2], [2], [2], 1) + torch.as_strided_scatter(z, x[:2], [2], [2], 1)

    check_calls(function, [[torch.zeros(8)], *random_calls(8)])
    assert report().pytorch == "as_strided_scatter"


@pytest.mark.parametrize("options", [{"freezing": "yes"}, {"winograd": "false"}])
def test_a_switch_that_is_neither_on_nor_off_is_named(options):
    with pytest.raises(Exception, match=f"the option {next(iter(options))} must be"):
        compiled(lambda x: x + 1, **options)(torch.ones(2))
