"""Which attention in a graph goes to the CPU's fused routine, and what it then reads and writes."""

import math

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from costmodel.graphs import passes
from costmodel.graphs.compiling import CompileSettings, compile_trace, translated
from costmodel.graphs.modules import module_trace
from costmodel.graphs.routines.attention import attention_call
from costmodel.graphs.routines.registry import WRITERS

CPU = torch.device("cpu")
SIZES = {"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 1, "vocab_size": 50}
CONFIGS = {
    "bert": lambda: transformers.BertConfig(**SIZES, intermediate_size=32),
    "gpt2": lambda: transformers.GPT2Config(**SIZES, bos_token_id=0, eos_token_id=0),
    "llama": lambda: transformers.LlamaConfig(**SIZES, intermediate_size=32, num_key_value_heads=2),
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def compiled_nodes(function, *inputs, names=("match_attention",)):
    """The nodes that are left, after checking the outputs."""
    traced, arguments = module_trace(Function(function), inputs)
    compiled = compile_trace(traced, CPU, CompileSettings(passes=names, model="analytic", compare=False))
    torch.testing.assert_close(compiled.execution(arguments), [function(*inputs)], atol=1e-5, rtol=1e-4)
    assert all(node in compiled.built.routines for node in compiled.graph.nodes if node.label == "fused_attention")
    return compiled.graph.nodes


def repeated(x, times):
    batches, heads, keys, depth = x.shape
    return x[:, :, None].expand(batches, heads, times, keys, depth).reshape(batches, heads * times, keys, depth)


def pytorchs(q, k, v, mask):
    return functional.scaled_dot_product_attention(q, k, v, mask > 0)


def written_out(q, k, v, mask):
    return (mask + q @ k.mT * 3 / 8).softmax(-1) @ v


@pytest.mark.parametrize("attention", [pytorchs, written_out])
@pytest.mark.parametrize(("batches", "key_heads", "queries"), [(2, 2, 5), (1, 3, 1), (2, 1, 5), (1, 6, 5)])
def test_no_copy_is_left_around_the_routine(attention, batches, key_heads, queries):
    def block(q, k, v, mask):
        k, v = (repeated(x.transpose(1, 2), 6 // key_heads) for x in (k, v))
        return attention(q, k, v, mask).transpose(1, 2).contiguous()

    k, v = (torch.randn(batches, 7, key_heads, 16) for _ in range(2))
    *others, call = compiled_nodes(block, torch.randn(batches, 6, queries, 16), k, v, torch.randn(batches, 1, 1, 7))
    assert len(others) == (attention is pytorchs)  # the comparison
    assert [view.shape[1] for view in call.arguments[:3]] == [6, key_heads, key_heads]
    assert (call.arguments[3].buffer.dtype == torch.bool) == (attention is pytorchs)


@pytest.mark.parametrize(
    "function",
    [
        lambda q, k, v: functional.scaled_dot_product_attention(q, k.repeat(1, 2, 1, 1), repeated(v, 2)),
        lambda q, k, v: functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True),
        lambda q, k, v: functional.scaled_dot_product_attention(q[:, :2], k, v[..., :5]),
        lambda q, k, v: functional.scaled_dot_product_attention(q[0, :2], k[0], v[0], is_causal=True),
        lambda q, k, v: functional.scaled_dot_product_attention(q[:, :2], k, v)[:, :1].expand(2, 2, 8, 8).clone(),
        lambda q, k, v: functional.scaled_dot_product_attention(q[:, :2], k, v).mT.contiguous(),
        lambda q, k, v: functional.scaled_dot_product_attention(q[:, :2], k, v, torch.where(k > 0, -math.inf, 0.0)),
    ],
)
def test_other_forms_of_attention_keep_their_values(function):
    nodes = compiled_nodes(function, torch.randn(2, 4, 8, 8), torch.randn(2, 2, 8, 8), torch.randn(2, 2, 8, 8))
    assert "fused_attention" in [node.label for node in nodes]


def test_equal_calls_that_write_other_layouts_are_not_shared():
    def function(x):
        first, second = (functional.scaled_dot_product_attention(x, x, x) for _ in range(2))
        return first - second.transpose(0, 1).contiguous()

    compiled_nodes(function, torch.randn(4, 4, 4, 4), names=["share_subexpressions"])


@pytest.mark.parametrize(
    "probabilities",
    [
        lambda scores, mask: ((scores + mask) * 2).softmax(-1),
        lambda scores, mask: scores.add(mask, alpha=2).softmax(-1),
        lambda scores, mask: (scores * mask).softmax(-1),
        lambda scores, mask: (scores + scores).softmax(-1),
        lambda scores, mask: scores.tanh().softmax(-1),
        lambda scores, mask: scores.softmax(-1) * 2,
        lambda scores, mask: scores.softmax(-2),
        lambda scores, mask: scores.mT.softmax(-1),
    ],
)
def test_what_the_routine_cannot_do_stays_a_formula(probabilities):
    module = Function(lambda q, k, v, mask: probabilities(q @ k.mT, mask) @ v)
    traced, _ = module_trace(module, tuple(torch.randn(2, 8, 8) for _ in range(4)))
    graph = passes.apply(translated(traced, CPU, "cpu"), ["match_attention"])
    assert [node.label for node in graph.nodes] == ["attention"]


@pytest.mark.filterwarnings("error:costmodel leaves")
@pytest.mark.parametrize(("name", "implementation"), [("bert", "sdpa"), ("gpt2", "eager"), ("llama", "sdpa")])
def test_a_transformer_matches_eager_with_any_padding(monkeypatch, name, implementation):
    calls = []
    monkeypatch.setitem(WRITERS, "fused_attention", lambda *a, **k: calls.append(a) or attention_call(*a, **k))
    torch._dynamo.reset()
    model = transformers.AutoModel.from_config(CONFIGS[name](), attn_implementation=implementation).eval()
    options = {"passes": ["merge_linears", "match_attention", "reuse_buffers"], "model": "analytic", "compare": False}
    compiled = torch.compile(model, backend="costmodel", options=options)
    for padding in (1, 0, 18):
        inputs = {"input_ids": torch.randint(50, (2, 20)), "attention_mask": torch.ones(2, 20, dtype=torch.long)}
        inputs["attention_mask"][0, :padding] = 0
        torch.testing.assert_close(compiled(**inputs)[0], model(**inputs)[0], atol=1e-5, rtol=1e-4)
    assert calls
