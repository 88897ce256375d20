"""The outputs that operators have on a GPU, where the meta device would lay them out or compute them otherwise."""

from collections.abc import Callable
from typing import Any

import torch

FORMATS_BY_RANK = {4: torch.channels_last, 5: torch.channels_last_3d}
MAX_FLASH_DEPTH = 256
RECURRENT_OPERATORS = ("lstm", "gru", "rnn_tanh", "rnn_relu")

Arguments = dict[str, Any]  # by the names in the operator's schema


def is_one_call(operator: str, arguments: Arguments) -> bool:
    """Whether a GPU has a kernel or a library call for this composite operator, which the meta device takes apart."""
    if operator == "scaled_dot_product_attention":
        return _has_fused_attention(arguments)
    if operator in RECURRENT_OPERATORS:
        return "batch_first" in arguments  # a packed sequence is left to its steps
    return operator in OUTPUTS


def _has_fused_attention(arguments: Arguments) -> bool:
    query, key, value = arguments["query"], arguments["key"], arguments["value"]
    if any(tensor.dim() != 4 or tensor.stride(-1) != 1 for tensor in (query, key, value)):
        return False
    if not query.dtype == key.dtype == value.dtype or query.dtype == torch.float64:
        return False
    if query.shape[0] != key.shape[0] or query.shape[3] != key.shape[3] or key.shape[:3] != value.shape[:3]:
        return False
    shares_heads = query.shape[1] != key.shape[1]
    if shares_heads and not arguments.get("enable_gqa"):
        return False
    depths = query.shape[3], value.shape[3]
    unmasked_half = query.element_size() == 2 and arguments.get("attn_mask") is None
    flash = unmasked_half and depths[0] == depths[1] <= MAX_FLASH_DEPTH
    memory_efficient = not shares_heads and all(depth * query.element_size() % 16 == 0 for depth in depths)
    return flash or memory_efficient


def _attention(arguments: Arguments) -> torch.Tensor:
    """The fused kernels write the heads of one position together, so merging the heads afterwards is a view."""
    batch, heads, queries, _ = arguments["query"].shape
    return arguments["query"].new_empty(batch, queries, heads, arguments["value"].shape[-1]).transpose(1, 2)


def _softmax(arguments: Arguments) -> torch.Tensor:
    return arguments["self"].new_empty(arguments["self"].shape, dtype=arguments.get("dtype"))


def _rms_norm(arguments: Arguments) -> torch.Tensor:
    return arguments["input"].new_empty(arguments["input"].shape)


def _recurrent(arguments: Arguments) -> tuple[torch.Tensor, ...]:
    states = arguments["hx"] if isinstance(arguments["hx"], list | tuple) else [arguments["hx"]]
    width = states[0].shape[-1] * (2 if arguments["bidirectional"] else 1)
    sequence = arguments["input"].new_empty(*arguments["input"].shape[:2], width)
    return sequence, *(state.new_empty(state.shape) for state in states)


OUTPUTS: dict[str, Callable[[Arguments], Any]] = {
    "scaled_dot_product_attention": _attention,
    "softmax": _softmax,
    "log_softmax": _softmax,
    "rms_norm": _rms_norm,
    **dict.fromkeys(RECURRENT_OPERATORS, _recurrent),
}


def meta_outputs(operator: Any, name: str, arguments: Arguments, args: Any, kwargs: Arguments) -> Any:
    if name in OUTPUTS:
        return OUTPUTS[name](arguments)
    result = operator(*args, **kwargs)
    if name == "convolution":
        return _in_format_of(result, arguments["input"], arguments["weight"])
    if name == "native_batch_norm":
        return _in_format_of(result[0], arguments["input"]), *result[1:]
    if name == "native_layer_norm":
        return _in_format_of(result[0]), *result[1:]
    return result


def _in_format_of(result: torch.Tensor, *operands: torch.Tensor) -> torch.Tensor:
    """cuDNN puts channels last if any operand has them last."""
    formats = [torch._prims_common.suggest_memory_format(operand) for operand in operands]
    channels_last = FORMATS_BY_RANK.get(result.dim())
    memory_format = channels_last if channels_last in formats else torch.contiguous_format
    return torch.empty(result.shape, dtype=result.dtype, device="meta", memory_format=memory_format)
