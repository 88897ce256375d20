"""What eager PyTorch would launch on a GPU, found on the meta device."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from costmodel.errors import TaskError
from costmodel.kernels.library import Attention, Convolution, Gemm
from costmodel.latency.launch_graph import LaunchGraph
from costmodel.latency.tracing import trace_eager
from tests.latency.support import trace_function


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def operators(trace):
    return [launch.operator for launch in LaunchGraph.of(trace).launches]


def kernels(trace):
    return [launch.kernel for launch in LaunchGraph.of(trace).launches]


def test_a_module_is_neither_run_nor_changed():
    module = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout()).train()
    devices = []
    module[0].register_forward_hook(lambda _, inputs, output: devices.append(output.device.type))
    before = {name: value.clone() for name, value in module.state_dict().items()}
    trace = trace_eager(module, torch.ones(3, 4), dtype=torch.float16)
    assert devices == ["meta"] and module.training and not module[1]._forward_hooks
    torch.testing.assert_close(module.state_dict(), before)
    assert [(call.module, call.operation.name) for call in trace.calls] == [("0", "addmm"), ("1", "native_batch_norm")]
    assert kernels(trace)[0] == Gemm(dtype="float16", m=3, n=6, k=4, bias=True)


def test_tied_weights_count_once_and_freed_activations_not_at_all():
    layer = nn.Linear(100, 100, bias=False)
    trace = trace_eager(nn.Sequential(*[layer] * 5), meta(10, 100))
    assert (trace.weight_bytes, trace.activation_bytes) == (40_000, 3 * 4000)


def test_autocast_narrows_products_and_widens_norms_and_casts_a_weight_once():
    layer = nn.Linear(8, 8, bias=False)
    trace = trace_eager(nn.Sequential(layer, nn.LayerNorm(8), layer), meta(4, 8), autocast=torch.bfloat16)
    assert [(call.operation.name, call.operation.outputs[0].dtype) for call in trace.calls] == [
        *[("_to_copy", "bfloat16")] * 2,
        ("mm", "bfloat16"),
        ("_to_copy", "float32"),
        ("native_layer_norm", "float32"),
        ("_to_copy", "bfloat16"),
        ("mm", "bfloat16"),
    ]
    assert not torch.is_autocast_enabled("cuda")


def test_a_module_can_turn_autocast_off():
    def product(x):
        with torch.autocast(x.device.type, enabled=False):
            return x @ x

    assert [kernel.dtype for kernel in kernels(trace_function(product, meta(4, 4), autocast=torch.half))] == ["float32"]


def test_attention_is_one_kernel_only_where_a_gpu_has_one():
    query, key = meta(2, 8, 16, 64, dtype=torch.half), meta(2, 2, 16, 64, dtype=torch.half)
    attend = functional.scaled_dot_product_attention
    fused = trace_function(attend, query, key, key, is_causal=True, enable_gqa=True)
    expected = Attention(dtype="float16", batch=2, heads=8, queries=16, keys=16, depth=64, causal=True, key_heads=2)
    assert kernels(fused) == [expected]
    assert operators(trace_function(attend, *[query.double()] * 3)).count("bmm") == 2


def test_channels_last_carries_through_and_a_bias_is_a_pass_of_its_own():
    module = nn.Sequential(nn.Conv2d(8, 16, 3, 2, 1), nn.BatchNorm2d(16), nn.ReLU(), nn.Conv2d(16, 16, 1, bias=False))
    trace = trace_eager(module, meta(2, 8, 9, 9).to(memory_format=torch.channels_last), dtype=torch.half)
    assert operators(trace) == ["convolution", "bias", "native_batch_norm", "relu", "convolution"]
    last = Convolution(
        dtype="float16", batch=2, height=5, width=5, channels=16, outputs=16, filter=(1, 1), channels_last=True
    )
    assert kernels(trace)[-1] == last
    assert LaunchGraph.of(trace).producers == [(), (0,), (1,), (2,), (3,)]


def test_views_launch_nothing_and_a_reshaped_transpose_is_a_copy():
    assert operators(trace_function(lambda x: x.T.unsqueeze(0)[:, 1:], meta(4, 6))) == []
    (copy,) = kernels(trace_function(lambda x: x.T.reshape(-1), meta(4, 6)))
    assert (copy.operator, copy.columns, copy.strided) == ("copy", 24, True)


def test_a_scalar_on_the_gpu_is_broadcast_and_the_hosts_is_passed_by_value():
    scalings = [lambda x: x * torch.tensor(2.0), lambda x: x * x.new_ones(())]
    assert [kernels(trace_function(scale, meta(4, 6)))[-1].strided for scale in scalings] == [False, True]


def test_control_flow_follows_a_given_mask():
    def masked(x, mask):
        return x if mask.all() else x[mask].relu()

    assert "relu" not in operators(trace_function(masked, meta(3, 5), torch.tensor([True, True, True])))
    assert kernels(trace_function(masked, meta(3, 5), torch.tensor([True, False, True])))[-1].columns == 10


def test_control_flow_on_activations_warns_and_a_shape_from_them_is_refused():
    with pytest.warns(UserWarning, match="depends on its data"):
        assert "read_back" in operators(trace_function(lambda x: x.relu() if x.sum() > 0 else x, meta(3)))
    with pytest.raises(TaskError, match=r"depends on its data \(nonzero\)"):
        trace_function(torch.nonzero, meta(3))


def test_an_error_names_the_module():
    with pytest.raises(TaskError, match="on the meta device in 1:"):
        trace_eager(nn.Sequential(nn.ReLU(), nn.Linear(5, 5)), meta(2, 4))


@pytest.mark.parametrize(
    ("module", "shape", "products"),
    [
        (nn.LSTM(8, 16, batch_first=True), (2, 5, 8), 1 + 5),
        (nn.TransformerEncoderLayer(16, 2, 32, batch_first=True), (2, 5, 16), 4),
        (nn.Conv1d(4, 8, 3), (2, 4, 9), 1),
        (nn.Conv3d(4, 8, 3), (2, 4, 5, 5, 5), 1),
        (nn.ConvTranspose2d(4, 8, 2, 2), (2, 4, 5, 5), 1),
    ],
)
def test_pytorchs_layers_have_rules(module, shape, products):
    launches = LaunchGraph.of(trace_eager(module, meta(*shape))).launches
    assert all(launch.has_rule for launch in launches)
    assert sum(isinstance(launch.kernel, Gemm | Convolution) for launch in launches) == products


def test_small_powers_and_short_reductions_are_cheap_passes():
    square, power, short, long = kernels(trace_function(lambda x: (x**2, x**1.7, x.sum(0), x.sum(1)), meta(2, 999)))
    assert [kernel.operator for kernel in (square, power, short, long)] == ["mul", "pow", "add", "reduce"]
    assert (short.columns, short.inputs) == (999, 2)
