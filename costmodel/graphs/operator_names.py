"""Recognises a PyTorch call as one of the named operators, such as `conv2d-b1-56x56x64-o64-f3s1`."""

import math
from collections.abc import Sequence

from costmodel.graphs.graph import LibraryNode, View


def operator_name(node: LibraryNode) -> str | None:
    """The task name of a call, or None if it is no named operator."""
    if not all(view.size and view.buffer.dtype.is_floating_point for view in node.views):
        return None
    if "scaled_dot_product" in node.label:
        return _attention_name(node)
    match node.label, node.arguments:
        case ("mm", [View() as x, View() as w]) | ("addmm", [_, View() as x, View() as w]):
            return f"matmul-{_gemm_sizes(x, w)}"
        case "bmm", [View() as x, View() as w]:
            return f"bmm-b{x.shape[0]}-{_gemm_sizes(x, w)}"
        case "convolution", [View() as x, View() as w, _, stride, padding, dilation, False, _, groups]:
            return _convolution_name(x, w, stride, padding, dilation, groups)
        case "max_pool2d_with_indices", [View() as x, *settings] if len(settings) <= 3:
            return _pool_name("maxpool", x, *settings)
        case "avg_pool2d", [View() as x, *settings] if len(settings) <= 3:
            return _pool_name("avgpool", x, *settings)
        case "_softmax" | "_safe_softmax", [View() as x, axis, *_] if x.shape and axis in (-1, len(x.shape) - 1):
            return f"softmax-{math.prod(x.shape[:-1])}x{x.shape[-1]}"
        case "native_layer_norm", [View() as x, shape, *_]:
            return f"layernorm-{x.size // math.prod(shape)}x{math.prod(shape)}"
    return None


def _attention_name(node: LibraryNode) -> str | None:
    q, k, v = node.views[:3]
    batch, heads, queries, depth = q.shape
    if v.shape[3] != depth:
        return None
    name = f"attention-b{batch}-h{heads}-{queries}x{k.shape[2]}x{depth}"
    causal = node.label.endswith("for_cpu") and node.arguments[4:5] == (True,)
    return f"{name}-causal" if causal else name


def _gemm_sizes(x: View, w: View) -> str:
    layout = "".join("t" if _is_transposed(view) else "n" for view in (x, w))
    return f"{x.shape[-2]}x{w.shape[-1]}x{x.shape[-1]}-{layout}"


def _is_transposed(view: View) -> bool:
    rows, columns = view.indices[-2:]
    return view.offset.factor(rows) == 1 < view.offset.factor(columns)


def _convolution_name(
    x: View, w: View, stride: Sequence[int], padding: Sequence[int], dilation: Sequence[int], groups: int
) -> str | None:
    if len(x.shape) != 4 or not _are_square(w.shape[2:], stride, padding, dilation):
        return None
    window = f"f{w.shape[2]}s{stride[0]}p{padding[0]}d{dilation[0]}"
    if groups == x.shape[1] == w.shape[0] > 1:
        return f"depthwise-{_image(x)}-{window}"
    return f"conv2d-{_image(x)}-o{w.shape[0]}-{window}g{groups}"


def _pool_name(
    kind: str, x: View, size: Sequence[int], stride: Sequence[int] = (), padding: Sequence[int] = (0,)
) -> str | None:
    stride = stride or size
    if len(x.shape) != 4 or not _are_square(size, stride, padding):
        return None
    return f"{kind}-{_image(x)}-f{size[0]}s{stride[0]}p{padding[0]}"


def _image(view: View) -> str:
    batch, channels, height, width = view.shape
    return f"b{batch}-{height}x{width}x{channels}"


def _are_square(*settings: Sequence[int]) -> bool:
    """Whether each setting is the same along both sides, which is all that a name can say."""
    return all(len(set(setting)) == 1 for setting in settings)
