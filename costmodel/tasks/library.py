"""The named operators, each an expression whose sizes its name gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from costmodel.tasks.errors import TaskError
from costmodel.tasks.formula import Shape

NORM_EPSILON = 1e-5


@dataclass(frozen=True)
class Definition:
    text: str  # it sets `y`
    inputs: Mapping[str, Shape]
    output: Shape
    divided: Mapping[str, Shape] = field(default_factory=dict)  # the shapes that the text sees, if it divides an axis


@dataclass(frozen=True)
class Window:
    """A square filter. In an expression, p and q are the output's row and column, and r and s the filter's."""

    size: int
    stride: int
    padding: int
    dilation: int = 1

    @property
    def subscripts(self) -> str:
        row = f"{self.stride}*p+{self.dilation}*r-{self.padding}"
        column = f"{self.stride}*q+{self.dilation}*s-{self.padding}"
        return f"{row},{column}"

    @property
    def extents(self) -> str:
        return f"r={self.size}, s={self.size}"

    def output_pixels(self, image: Shape) -> Shape:
        """The batch, rows and columns of the output for an NHWC image."""
        batch, height, width, _ = image
        span = self.dilation * (self.size - 1) + 1
        if span > min(height, width) + 2 * self.padding:
            raise TaskError("the filter is larger than the padded image")
        return batch, *((side + 2 * self.padding - span) // self.stride + 1 for side in (height, width))


def matmul(m: int, n: int, k: int, layout: str = "nn", batch: int | None = None) -> Definition:
    """A `t` in the layout means that the operand is stored transposed."""
    x_axes, x_shape = ("k,i", (k, m)) if layout[0] == "t" else ("i,k", (m, k))
    w_axes, w_shape = ("j,k", (n, k)) if layout[1] == "t" else ("k,j", (k, n))
    if batch is None:
        return Definition(f"y[i,j] = sum(x[{x_axes}] * w[{w_axes}])", {"x": x_shape, "w": w_shape}, (m, n))
    text = f"y[b,i,j] = sum(x[b,{x_axes}] * w[b,{w_axes}])"
    return Definition(text, {"x": (batch, *x_shape), "w": (batch, *w_shape)}, (batch, m, n))


def linear(m: int, n: int, k: int) -> Definition:
    return matmul(m, n, k, layout="nt")


def conv2d(image: Shape, outputs: int, window: Window, groups: int = 1) -> Definition:
    channels = image[3]
    if channels % groups or outputs % groups:
        raise TaskError(f"{groups} groups must divide both the {channels} channels and the {outputs} outputs")
    pixels = window.output_pixels(image)
    filter_shape = (window.size, window.size, channels // groups)
    inputs = {"x": image, "w": (outputs, *filter_shape)}
    if groups == 1:
        text = f"y[b,p,q,o] = sum(x[b,{window.subscripts},c] * w[o,r,s,c], {window.extents})"
        return Definition(text, inputs, (*pixels, outputs))
    text = f"y[b,p,q,g,o] = sum(x[b,{window.subscripts},g,c] * w[g,o,r,s,c], {window.extents})"
    divided = {
        "x": (*image[:3], groups, channels // groups),
        "w": (groups, outputs // groups, *filter_shape),
        "y": (*pixels, groups, outputs // groups),
    }
    return Definition(text, inputs, (*pixels, outputs), divided)


def depthwise(image: Shape, window: Window) -> Definition:
    channels = image[3]
    text = f"y[b,p,q,c] = sum(x[b,{window.subscripts},c] * w[r,s,c], {window.extents})"
    inputs = {"x": image, "w": (window.size, window.size, channels)}
    return Definition(text, inputs, (*window.output_pixels(image), channels))


def pool(reduction: str, image: Shape, window: Window) -> Definition:
    if 2 * window.padding > window.size:
        raise TaskError("the padding may be at most half the window")
    text = f"y[b,p,q,c] = {reduction}(x[b,{window.subscripts},c], {window.extents})"
    return Definition(text, {"x": image}, (*window.output_pixels(image), image[3]))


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
    """A SwiGLU block of `m` rows, each `n` wide, with `k` hidden values."""
    text = "h[i,j] = silu(sum(x[i,k] * gate[j,k])) * sum(x[i,k] * up[j,k]); y[i,j] = sum(h[i,k] * down[j,k])"
    return Definition(text, {"x": (m, n), "gate": (k, n), "up": (k, n), "down": (n, k)}, (m, n))


def attention(batch: int, heads: int, queries: int, keys: int, depth: int, causal: bool = False) -> Definition:
    score = f"sum(q[b,h,i,d] * k[b,h,j,d]) * {depth**-0.5!r}"
    if causal:
        score = f"where(j <= i, {score}, -inf)"
    text = f"""
        s[b,h,i,j] = {score}
        e[b,h,i,j] = exp(s[b,h,i,j] - max(s[b,h,i,t]))
        p[b,h,i,j] = e[b,h,i,j] / sum(e[b,h,i,t])
        y[b,h,i,d] = sum(p[b,h,i,j] * v[b,h,j,d])
    """
    query_shape = (batch, heads, queries, depth)
    key_shape = (batch, heads, keys, depth)
    return Definition(text, {"q": query_shape, "k": key_shape, "v": key_shape}, query_shape)
