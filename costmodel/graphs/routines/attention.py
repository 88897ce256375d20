"""Fused attention, which never stores its scores."""

import math
import struct

import torch

from collectors.device import Device
from costmodel.backends.cpu.attention import attention_source, partial_values, thread_values
from costmodel.backends.cpu.isas import COMPUTE_BYTES
from costmodel.graphs.routines.interface import RoutineCall, Strided

DTYPES = (torch.float32, torch.bfloat16)
MASK_DTYPES = (*DTYPES, torch.bool)
RANK = 4  # batches, heads, rows and columns


def fused_attention(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    mask: torch.Tensor | None,
    *,
    scale: float | None,
    causal: bool,
    safe: bool,
) -> torch.Tensor:
    """What the routine computes. It runs itself only where a call is folded.

    Args:
        k: it may have fewer heads than `q`, and as many as `v`.
        mask: it is added to the scores; or if it is of bool, it says which keys are seen.
        safe: whether a row that sees no key gives zeros, and not NaN.
    """
    k, v = (tensor.float().repeat_interleave(q.shape[1] // k.shape[1], 1) for tensor in (k, v))
    scores = q.float() @ k.mT * (q.shape[-1] ** -0.5 if scale is None else scale)
    if mask is not None:
        scores += torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
    if causal:
        scores.masked_fill_(torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1), -math.inf)
    probabilities = torch.ops.aten._safe_softmax(scores, -1) if safe else scores.softmax(-1)
    return (probabilities @ v).to(q.dtype)


def attention_call(
    device: Device,
    out: Strided,
    q: Strided,
    k: Strided,
    v: Strided,
    mask: Strided | None,
    *,
    scale: float | None,
    causal: bool,
    safe: bool,
) -> RoutineCall:
    """The writer of `fused_attention`. Its sizes are `struct Problem` in attention.h."""
    isa = device.isas[0]
    batches, heads, queries, depth = q.shape
    _, key_heads, keys, value_depth = v.shape
    own_values = thread_values(isa, depth, value_depth)
    (scale_bits,) = struct.unpack("q", struct.pack("d", scale or 0.0))
    sizes = [batches, heads, key_heads, queries, keys, depth, value_depth]
    for tensor in (q, k, v, out):
        sizes += [tensor.offset, *tensor.strides]
    sizes += _mask_fields(mask)
    sizes += [int(causal), int(safe), int(scale is not None), scale_bits, device.units, own_values]
    return RoutineCall(
        source=attention_source(isa, q.dtype == torch.bfloat16, mask.dtype.itemsize if mask else 0),
        buffers=[tensor.buffer for tensor in (out, q, k, v, mask) if tensor],
        sizes=sizes,
        scratch_bytes=device.units * (own_values + partial_values(isa, value_depth)) * COMPUTE_BYTES,
    )


def _mask_fields(mask: Strided | None) -> list[int]:
    """Its offset, its strides once it is broadcast, and the size of its buffer."""
    if mask is None:
        return [0] * (RANK + 2)
    strides = [0 if size == 1 else stride for size, stride in zip(mask.shape, mask.strides, strict=True)]
    return [mask.offset, *[0] * (RANK - len(strides)), *strides, mask.buffer.size]
