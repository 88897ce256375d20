"""The CPU's fused attention, called directly, against PyTorch's in float64."""

import math
import platform
import random
import subprocess
from dataclasses import replace

import pytest
import torch

from collectors.builder import Builder
from collectors.cpu.launcher import CpuLauncher
from costmodel.backends.cpu.attention import attention_source
from costmodel.graphs.graph import Buffer
from costmodel.graphs.routines.attention import attention_call, fused_attention
from costmodel.graphs.routines.interface import Strided

GUARD_BYTES = 4096  # after the scratch
POISON = 0xFF  # as a float, a NaN
pytorchs = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu


def strided(tensor):
    if tensor is None:
        return None
    buffer = Buffer((tensor.untyped_storage().nbytes() // tensor.itemsize,), tensor.dtype, tensor.device, False)
    return Strided(buffer, tuple(tensor.shape), tensor.stride(), tensor.storage_offset())


@pytest.fixture
def attend(cpu):
    def run(q, k, v, mask=None, *, scale=None, causal=False, safe=True, isa=cpu.device.isas[0], threads=1, out=None):
        if out is None:
            out = torch.empty(*q.shape[:-1], v.shape[-1], dtype=q.dtype)
        tensors = (out, q, k, v, mask)
        device = replace(cpu.device, isas=(isa,), units=threads)
        call = attention_call(device, *map(strided, tensors), scale=scale, causal=causal, safe=safe)
        if isa not in cpu.device.isas:  # the compiler splits the same source's vectors into narrower ones
            call = replace(call, source=replace(call.source, options=("-Og",)))
        (executable,) = Builder().link([call.program])
        launcher = CpuLauncher(*executable.steps[0])
        scratch = torch.full((call.scratch_bytes + GUARD_BYTES,), POISON, dtype=torch.uint8)
        addresses = [tensor.untyped_storage().data_ptr() for tensor in tensors if tensor is not None]
        launcher.bind(addresses, lambda _: scratch.data_ptr(), 0)()
        assert (scratch[call.scratch_bytes :] == POISON).all()
        return out

    return run


def reference(q, k, v, mask, scale, causal):
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool).tril(0 if causal else k.shape[2])
    bias = torch.where(seen, 0.0, -math.inf).double()
    if mask is not None:
        bias = bias + (torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask)
    q, k, v = q.double(), k.double(), v.double()
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, bias, scale=scale, enable_gqa=True)


def laid_out(picker, values):
    """The same values with their axes in a random order in memory, with NaN or True in the gaps between rows."""
    order = picker.sample(range(values.ndim - 1), values.ndim - 1)
    order.insert(picker.choice([0, *[values.ndim - 1] * 5]), values.ndim - 1)
    *outer, inner = (values.shape[axis] for axis in order)
    margin = picker.choice([0, 3])
    memory = torch.full((*outer, inner + 2 * margin), math.nan).to(values.dtype)
    view = memory[..., margin : margin + inner].permute([order.index(axis) for axis in range(values.ndim)])
    return view.copy_(values)


def random_mask(picker, shape, dtype):
    """A band of keys, scattered ones or a bias; so whole segments are hidden, left alone, or changed."""
    shape = [picker.choice([size, size, 1]) for size in shape][picker.choice([0, 0, 1, 2]) :]
    keys = torch.arange(shape[-1])
    slope = picker.choice([0, 1]) * torch.arange(shape[-2])[:, None]
    low, high = sorted(picker.randint(-40, shape[-1] + 40) for _ in range(2))
    seen = ((keys >= low + slope) & (keys < high + slope)).expand(shape)
    seen = picker.choice([seen, ~seen, torch.rand(shape) > 0.3, torch.rand(shape) > 0.001])
    if dtype == torch.bool:
        return laid_out(picker, seen)
    return laid_out(picker, torch.where(seen, picker.choice([0, 1]) * torch.randn(shape), -math.inf).to(dtype))


@pytest.mark.parametrize(
    ("isa", "dtype", "mask_dtype"),
    [
        ("avx2", torch.float32, None),
        ("avx2", torch.float32, torch.float32),
        ("avx2", torch.bfloat16, torch.bool),
        ("avx512", torch.float32, torch.bool),
        ("portable", torch.bfloat16, torch.bfloat16),
    ],
)
def test_any_shape_and_layout_matches_pytorch(attend, isa, dtype, mask_dtype):
    picker = random.Random(f"{isa} {dtype} {mask_dtype}")
    torch.manual_seed(0)
    for _ in range(50):
        batches = picker.choice([1, 1, 2])
        key_heads = picker.choice([1, 2, 3])
        heads = key_heads * picker.choice([1, 1, 2, 3, 4, 7])
        queries = picker.choice([1, 1, 1, 2, 9, 17, 50, 210 if heads < 5 else 5])
        keys = picker.choice([1, 7, 16, 33, 128, 131, 300, 700 if queries < 10 else 20])
        depth, value_depth = picker.choice([(16, 16), (32, 80), (64, 64), (1, 3), (21, 8), (8, 38)])
        q = laid_out(picker, 2 * torch.randn(batches, heads, queries, depth, dtype=dtype))
        k = laid_out(picker, torch.randn(batches, key_heads, keys, depth, dtype=dtype))
        v = laid_out(picker, torch.randn(batches, key_heads, keys, value_depth, dtype=dtype))
        out = laid_out(picker, torch.zeros(batches, heads, queries, value_depth, dtype=dtype))
        mask = mask_dtype and random_mask(picker, (batches, heads, queries, keys), mask_dtype)
        settings = {"scale": picker.choice([None, 0.3, -0.1, 0.0]), "causal": picker.random() < 0.3}
        attend(q, k, v, mask, **settings, isa=isa, threads=picker.choice([1, 2, 3]), out=out)

        expected = reference(q, k, v, mask, **settings)
        rounding = 2**-8 if dtype == torch.bfloat16 else 0
        for got in (out, fused_attention(q, k, v, mask, **settings, safe=True)):
            torch.testing.assert_close(got.double(), expected, atol=2e-5, rtol=rounding)
        memory = torch.empty(0, dtype=dtype).set_(out.untyped_storage())
        assert memory.isnan().sum() == memory.numel() - out.numel()


@pytest.mark.parametrize("queries", [1, 30])
@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min, math.inf, math.nan])
def test_a_row_with_an_extreme_mask_gives_what_pytorch_gives(attend, queries, fill):
    torch.manual_seed(0)
    q = torch.randn(1, 1, queries, 64)
    k, v = torch.randn(2, 1, 1, 600, 64)
    mask = torch.zeros(queries, 600)
    mask[0] = fill
    torch.testing.assert_close(attend(q, k, v, mask, threads=2), pytorchs(q, k, v, attn_mask=mask)[0], equal_nan=True)
    written_out = (q @ k.mT / 8 + mask).softmax(-1) @ v
    torch.testing.assert_close(attend(q, k, v, mask, safe=False, threads=2), written_out, equal_nan=True)


@pytest.mark.parametrize("queries", [2, 40])
@pytest.mark.parametrize(("operand", "causal"), [(0, False), (1, False), (1, True), (2, False)])
def test_a_nan_spreads_as_in_pytorch(attend, queries, operand, causal):
    torch.manual_seed(0)
    operands = [torch.randn(1, 2, rows, 16) for rows in (queries, 200, 200)]
    operands[operand][0, 0, 1, 3] = math.nan
    expected = pytorchs(*operands, is_causal=causal)[0]
    assert expected.isnan().any()
    torch.testing.assert_close(attend(*operands, causal=causal), expected, equal_nan=True)


@pytest.mark.parametrize("queries", [1, 30])
def test_hidden_keys_are_never_read(attend, queries):
    torch.manual_seed(0)
    q = torch.randn(1, 2, queries, 16)
    k, v = torch.randn(2, 1, 2, 400, 16)
    mask = torch.full((1, 400), -math.inf)
    mask[:, 144:176] = 0
    for hidden, settings in ((mask[0] < 0, {"mask": mask}), (torch.arange(400) >= 32, {"causal": True})):
        poisoned = v.masked_fill(hidden[:, None], math.nan)
        assert torch.equal(attend(q, k, poisoned, **settings), attend(q, k, v, **settings))


@pytest.mark.parametrize(("batches", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 1, 0), (2, 9, 0)])
def test_a_size_may_be_zero(attend, batches, queries, keys):
    q = torch.ones(batches, 2, queries, 16)
    k = torch.ones(batches, 2, keys, 16)
    assert torch.equal(attend(q, k, k, safe=False, threads=2), (q @ k.mT).softmax(-1) @ k)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
def test_the_avx512_form_compiles_to_its_own_fmas():
    path = Builder().require(attention_source("avx512", bfloat16=True, mask_bytes=1)).path
    listing = subprocess.run(["objdump", "-d", path], capture_output=True, text=True, check=True).stdout
    assert sum("vfmadd" in line and "%zmm" in line for line in listing.splitlines()) >= 2 * 24
