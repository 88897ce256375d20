"""PyTorch's fused transformer layers as the operations in them, so that those can run on our kernels."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

aten = torch.ops.aten


def multi_head_attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, weight: Tensor, bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, mask: Tensor | None = None, need_weights: bool = True, *_: Any,
) -> tuple[Tensor, None] | None:  # fmt: skip
    if mask is not None or need_weights or query.is_nested or not query is key is value:
        return None
    batch, tokens, _width = query.shape
    q, k, v = functional.linear(query, weight, bias).view(batch, tokens, 3, heads, -1).permute(2, 0, 3, 1, 4).unbind()
    mixed = functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).reshape(batch, tokens, width)
    return functional.linear(mixed, out_weight, out_bias), None


def encoder_layer(x: Tensor, width: int, heads: int, *given: Any) -> Tensor | None:
    projections, (use_gelu, norm_first, epsilon), norms, mlp, masks = (
        given[:4],
        given[4:7],
        given[7:11],
        given[11:15],
        given[15:],
    )
    if x.is_nested or (masks and masks[0] is not None):
        return None

    def attend(x: Tensor) -> Any:
        return (multi_head_attention(x, x, x, width, heads, *projections, None, False) or [x])[0]

    def feed(x: Tensor) -> Tensor:
        return functional.linear(
            (functional.gelu if use_gelu else torch.relu)(functional.linear(x, *mlp[:2])), *mlp[2:]
        )

    for block, (scale, shift) in ((attend, norms[:2]), (feed, norms[2:])):
        if norm_first:
            x = x + block(functional.layer_norm(x, (width,), scale, shift, epsilon))
        else:
            x = functional.layer_norm(x + block(x), (width,), scale, shift, epsilon)
    return x


# Each returns None for a case that it leaves whole.
DECOMPOSITIONS: dict[Any, Any] = {
    aten._native_multi_head_attention.default: multi_head_attention,
    aten._transformer_encoder_layer_fwd.default: encoder_layer,
}
