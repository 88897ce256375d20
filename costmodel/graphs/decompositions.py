"""Some of PyTorch's operators as the operations in them, so that they can be traced or run on our kernels.

Each function has its operator's arguments, and returns None for a case that it leaves whole.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def multi_head_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    _width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    mask: Tensor | None = None,
    need_weights: bool = True,
    *_: Any,
) -> tuple[Tensor, None] | None:
    if mask is not None or need_weights or query.is_nested or not query is key is value:
        return None
    return _self_attention(query, heads, qkv_weight, qkv_bias, out_weight, out_bias), None


def encoder_layer(
    x: Tensor,
    width: int,
    heads: int,
    qkv_weight: Tensor,
    qkv_bias: Tensor,
    out_weight: Tensor,
    out_bias: Tensor,
    use_gelu: bool,
    norm_first: bool,
    epsilon: float,
    attention_norm_weight: Tensor,
    attention_norm_bias: Tensor,
    mlp_norm_weight: Tensor,
    mlp_norm_bias: Tensor,
    up_weight: Tensor,
    up_bias: Tensor,
    down_weight: Tensor,
    down_bias: Tensor,
    mask: Tensor | None = None,
    *_: Any,
) -> Tensor | None:
    if x.is_nested or mask is not None:
        return None

    def attention(x: Tensor) -> Tensor:
        return _self_attention(x, heads, qkv_weight, qkv_bias, out_weight, out_bias)

    def mlp(x: Tensor) -> Tensor:
        hidden = functional.linear(x, up_weight, up_bias)
        hidden = functional.gelu(hidden) if use_gelu else hidden.relu()
        return functional.linear(hidden, down_weight, down_bias)

    def residual(x: Tensor, block: Callable[[Tensor], Tensor], norm_weight: Tensor, norm_bias: Tensor) -> Tensor:
        if norm_first:
            return x + block(functional.layer_norm(x, (width,), norm_weight, norm_bias, epsilon))
        return functional.layer_norm(x + block(x), (width,), norm_weight, norm_bias, epsilon)

    x = residual(x, attention, attention_norm_weight, attention_norm_bias)
    return residual(x, mlp, mlp_norm_weight, mlp_norm_bias)


def _self_attention(
    x: Tensor, heads: int, qkv_weight: Tensor, qkv_bias: Tensor, out_weight: Tensor, out_bias: Tensor
) -> Tensor:
    batch, tokens, width = x.shape
    qkv = functional.linear(x, qkv_weight, qkv_bias).view(batch, tokens, 3, heads, width // heads)
    q, k, v = qkv.permute(2, 0, 3, 1, 4).unbind()
    attended = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, width)
    return functional.linear(attended, out_weight, out_bias)


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor | None:
    """PyTorch's reads the lowest and highest class into Python, only to check them. `scatter` checks them too."""
    if num_classes < 0:
        return None
    return tensor.new_zeros((*tensor.shape, num_classes)).scatter(-1, tensor.unsqueeze(-1), 1)


# These would have been taken apart before the recorder saw them, so they are replaced in the FX graph.
COMPOSITE_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {functional.one_hot: one_hot}
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    aten._native_multi_head_attention.default: multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
}
