"""The named operator that a PyTorch call is, if it is one."""

import math
from collections.abc import Sequence

from costmodel.graphs.graph import LibraryNode, View


def operator_name(node: LibraryNode) -> str | None:
    if not all(0 not in view.shape and view.buffer.dtype.is_floating_point for view in node.views):
        return None
    if "scaled_dot_product" in node.label:
        q, k, v = (view.shape for view in node.views[:3])
        causal = "-causal" * bool(node.label.endswith("for_cpu") and node.arguments[4:5] == (True,))
        return f"attention-b{q[0]}-h{q[1]}-{q[2]}x{k[2]}x{q[3]}{causal}" if q[3] == v[3] else None
    match node.label, node.arguments:
        case ("mm" | "bmm", [View() as x, View() as w]) | ("addmm", [_, View() as x, View() as w]):
            layout = "".join("t" if _is_transposed(view) else "n" for view in (x, w))
            sizes = f"{x.shape[-2]}x{w.shape[-1]}x{x.shape[-1]}-{layout}"
            return f"bmm-b{x.shape[0]}-{sizes}" if node.label == "bmm" else f"matmul-{sizes}"
        case "convolution", [
            View(shape=[_, _, _, _]) as x,
            View() as w,
            _,
            stride,
            padding,
            dilation,
            False,
            _,
            groups,
        ]:
            if (window := _window(w.shape[2:], stride, padding)) and len(set(dilation)) == 1:
                if groups == x.shape[1] == w.shape[0] > 1:
                    return f"depthwise-{_image(x)}-{window}d{dilation[0]}"
                return f"conv2d-{_image(x)}-o{w.shape[0]}-{window}d{dilation[0]}g{groups}"
        case "max_pool2d_with_indices" | "avg_pool2d", [View(shape=[_, _, _, _]) as x, size, *rest] if len(rest) <= 2:
            if window := _window(size, (rest and rest[0]) or size, rest[1] if len(rest) > 1 else [0]):
                return f"{node.label[:3]}pool-{_image(x)}-{window}"
        case "_softmax" | "_safe_softmax", [View() as x, axis, *_] if x.shape and axis in (-1, len(x.shape) - 1):
            return f"softmax-{math.prod(x.shape[:-1])}x{x.shape[-1]}"
        case "native_layer_norm", [View() as x, shape, *_]:
            return f"layernorm-{math.prod(x.shape) // math.prod(shape)}x{math.prod(shape)}"
    return None


def _is_transposed(view: View) -> bool:
    rows, columns = view.indices[-2:]
    return view.offset.factor(rows) == 1 < view.offset.factor(columns)


def _image(view: View) -> str:
    batch, channels, height, width = view.shape
    return f"b{batch}-{height}x{width}x{channels}"


def _window(*settings: Sequence[int]) -> str | None:
    """Names have square windows only."""
    return "f{}s{}p{}".format(*(s[0] for s in settings)) if all(len(set(s)) == 1 for s in settings) else None
