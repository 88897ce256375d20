"""The named operators, each an expression whose sizes its name gives."""

from collections.abc import Callable
from typing import NamedTuple

from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Shape

NORM_EPSILON = 1e-5


class Definition(NamedTuple):
    text: str
    inputs: dict[str, Shape]
    output: Shape
    divided: dict[str, Shape] = {}  # noqa: RUF012  the shapes that the text sees, where it divides an axis


class Window(NamedTuple):
    size: int
    stride: int
    padding: int
    dilation: int = 1

    def subscripts(self) -> str:
        return ",".join(f"{self.stride}*{at}+{self.dilation}*{tap}-{self.padding}" for at, tap in ("pr", "qs"))

    def taps(self) -> str:
        return f"r={self.size}, s={self.size}"

    def outputs(self, *sides: int) -> Shape:
        span = self.dilation * (self.size - 1) + 1
        if span > min(sides) + 2 * self.padding:
            raise TaskError("the filter is larger than the padded image")
        return tuple((side + 2 * self.padding - span) // self.stride + 1 for side in sides)


def matmul(m: int, n: int, k: int, layout: str = "nn", batch: int | None = None) -> Definition:
    """A `t` in the layout means that the operand is stored transposed."""
    lead, b = ((), "") if batch is None else ((batch,), "b,")
    (x, x_shape), (w, w_shape) = (
        (axes[::-1], shape[::-1]) if stored == "t" else (axes, shape)
        for stored, axes, shape in zip(layout, ("i,k", "k,j"), ((m, k), (k, n)), strict=True)
    )
    return Definition(
        f"y[{b}i,j] = sum(x[{b}{x}] * w[{b}{w}])", {"x": lead + x_shape, "w": lead + w_shape}, (*lead, m, n)
    )


def conv2d(image: Shape, outputs: int, window: Window, groups: int = 1) -> Definition:
    batch, height, width, channels = image
    if channels % groups or outputs % groups:
        raise TaskError(f"{groups} groups must divide both the {channels} channels and the {outputs} outputs")
    pixels, taps = (batch, *window.outputs(height, width)), (window.size, window.size, channels // groups)
    inputs = {"x": image, "w": (outputs, *taps)}
    if groups == 1:
        text = f"y[b,p,q,o] = sum(x[b,{window.subscripts()},c] * w[o,r,s,c], {window.taps()})"
        return Definition(text, inputs, (*pixels, outputs))
    split = groups, outputs // groups
    text = f"y[b,p,q,g,o] = sum(x[b,{window.subscripts()},g,c] * w[g,o,r,s,c], {window.taps()})"
    divided = {"x": (*image[:3], groups, taps[2]), "w": (*split, *taps), "y": (*pixels, *split)}
    return Definition(text, inputs, (*pixels, outputs), divided)


def depthwise(image: Shape, window: Window) -> Definition:
    text = f"y[b,p,q,c] = sum(x[b,{window.subscripts()},c] * w[r,s,c], {window.taps()})"
    inputs = {"x": image, "w": (window.size, window.size, image[3])}
    return Definition(text, inputs, (image[0], *window.outputs(*image[1:3]), image[3]))


def pool(reduction: str) -> Callable[[Shape, Window], Definition]:
    def define(image: Shape, window: Window) -> Definition:
        if 2 * window.padding > window.size:
            raise TaskError("the padding may be at most half the window")
        text = f"y[b,p,q,c] = {reduction}(x[b,{window.subscripts()},c], {window.taps()})"
        return Definition(text, {"x": image}, (image[0], *window.outputs(*image[1:3]), image[3]))

    return define


def softmax(m: int, n: int) -> Definition:
    text = "top[i] = max(x[i,k]); e[i,j] = exp(x[i,j] - top[i]); y[i,j] = e[i,j] / sum(e[i,k])"
    return Definition(text, {"x": (m, n)}, (m, n))


def layer_norm(m: int, n: int) -> Definition:
    text = f"d[i,j] = x[i,j] - mean(x[i,k]); y[i,j] = d[i,j] * rsqrt(mean(d[i,k]**2) + {NORM_EPSILON}) * w[j] + b[j]"
    return Definition(text, {"x": (m, n), "w": (n,), "b": (n,)}, (m, n))


def rms_norm(m: int, n: int) -> Definition:
    text = f"y[i,j] = x[i,j] * rsqrt(mean(x[i,k]**2) + {NORM_EPSILON}) * w[j]"
    return Definition(text, {"x": (m, n), "w": (n,)}, (m, n))


def gated_mlp(m: int, n: int, k: int) -> Definition:
    """Of `m` rows, each `n` wide, through `k` hidden values."""
    text = "h[i,j] = silu(sum(x[i,k] * gate[j,k])) * sum(x[i,k] * up[j,k]); y[i,j] = sum(h[i,k] * down[j,k])"
    return Definition(text, {"x": (m, n), "gate": (k, n), "up": (k, n), "down": (n, k)}, (m, n))


def attention(batch: int, heads: int, queries: int, keys: int, depth: int, causal: bool = False) -> Definition:
    score = f"sum(q[b,h,i,d] * k[b,h,j,d]) * {depth**-0.5!r}"
    text = f"""
        s[b,h,i,j] = {f"where(j <= i, {score}, -inf)" if causal else score}
        e[b,h,i,j] = exp(s[b,h,i,j] - max(s[b,h,i,t]))
        p[b,h,i,j] = e[b,h,i,j] / sum(e[b,h,i,t])
        y[b,h,i,d] = sum(p[b,h,i,j] * v[b,h,j,d])
    """
    output, cached = (batch, heads, queries, depth), (batch, heads, keys, depth)
    return Definition(text, {"q": output, "k": cached, "v": cached}, output)
