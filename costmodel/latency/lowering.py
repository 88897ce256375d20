"""From an ATen operator to the library kernels that PyTorch launches for it on a GPU."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache

from costmodel.kernels.library import Attention, Convolution, Elementwise, Gemm, LibraryKernel, Pair, Pooling, RowWise
from costmodel.latency.operations import READ_BACK, Operation, TensorSpec

FLOAT_DTYPES = ("float16", "bfloat16", "float32", "float64")
WORD_BYTES = 4  # integers and truth values are counted as so many float32 values
MAX_CACHED_OPERATIONS = 100_000
MIN_SHARED_ROW = 16  # one thread reduces a shorter row by itself, as in an elementwise kernel


@dataclass(frozen=True)
class Launch:
    """A call of a library's kernel."""

    operator: str  # ATen's name, or what PyTorch adds to the operator, such as "contiguous" or "bias"
    kernel: LibraryKernel
    read_bytes: int
    written_bytes: int
    has_rule: bool = True  # otherwise the kernel is a copy of as many bytes, for want of anything better


@lru_cache(MAX_CACHED_OPERATIONS)
def launches_of(operation: Operation) -> tuple[Launch, ...]:
    if operation.name == READ_BACK:
        return (_pass(READ_BACK, [], operation.inputs[0]._replace(shape=(), strides=())),)
    if not operation.outputs or not operation.outputs[0].count:
        return ()
    if any(not spec.count for spec in operation.inputs) and operation.name != "cat":
        return (_pass(operation.name, [], operation.outputs[0]),)
    if operation.name in RULES:
        return tuple(RULES[operation.name](operation))
    if operation.pointwise or operation.name in ARITHMETIC or not operation.inputs:
        return tuple(_pointwise(operation))
    return (replace(_pass(operation.name, operation.inputs, operation.outputs[0], strided=True), has_rule=False),)


def _launch(operation: Operation, kernel: LibraryKernel) -> Launch:
    read_bytes = sum(spec.stored_bytes for spec in operation.inputs)
    return Launch(operation.name, kernel, read_bytes, operation.outputs[0].stored_bytes)


def _dtype(spec: TensorSpec) -> str:
    return spec.dtype if spec.dtype in FLOAT_DTYPES else "float32"


# Elementwise work and copies

# For an operator, the measured one that has about as much arithmetic. Any other pointwise operator counts as `add`.
ARITHMETIC = {
    **dict.fromkeys(("_to_copy", "clone", "copy", "fill", "zero", "tril", "triu"), "copy"),
    **dict.fromkeys(("mul", "addcmul", "lerp", "_prelu_kernel", "native_batch_norm"), "mul"),
    **dict.fromkeys(("div", "reciprocal", "rsqrt", "sqrt", "floor_divide", "remainder"), "div"),
    **dict.fromkeys(("relu", "clamp", "clamp_min", "hardtanh", "leaky_relu", "hardswish", "hardsigmoid"), "relu"),
    **dict.fromkeys(("gelu", "mish", "erf", "softplus", "log_sigmoid_forward"), "gelu"),
    **dict.fromkeys(("tanh", "sigmoid", "silu", "elu", "celu", "glu", "exp", "log", "sin", "cos"), "tanh"),
    **dict.fromkeys(("add", "sub", "rsub", "masked_fill"), "add"),
    "pow": "pow",
}
CHEAP_POWERS = {2: "mul", 3: "mul", 0.5: "div", -0.5: "div", -1: "div", -2: "div"}  # PyTorch has a kernel for each


def _pass(operator: str, inputs: list[TensorSpec], output: TensorSpec, strided: bool = False) -> Launch:
    """One pass over memory, which reads the inputs and writes the output."""
    written_bytes = output.count * output.item_bytes
    read_bytes = sum(spec.stored_bytes for spec in inputs)
    kernel = Elementwise(
        operator=ARITHMETIC.get(operator, "add" if len(inputs) > 1 else "copy"),
        dtype=_dtype(output),
        columns=output.count if output.dtype in FLOAT_DTYPES else math.ceil(written_bytes / WORD_BYTES),
        inputs=round(read_bytes / written_bytes, 2),
        strided=strided,
    )
    return Launch(operator, kernel, read_bytes, written_bytes)


def _pointwise(operation: Operation) -> Iterator[Launch]:
    output = operation.outputs[0]
    inputs = operation.inputs
    if operation.name in ("copy", "fill", "zero"):
        inputs = inputs[1:]  # the first is only written
    arithmetic = CHEAP_POWERS.get(operation.argument("exponent"), operation.name)
    launch = _pass(arithmetic, inputs, output, strided=not all(_lies_like(spec, output) for spec in inputs))
    yield replace(launch, operator=operation.name)


def _lies_like(spec: TensorSpec, output: TensorSpec) -> bool:
    """Whether a kernel can walk both as flat arrays, with vector loads."""
    if spec.count != output.count or not spec.is_dense:
        return False
    return _long_strides(spec) == _long_strides(output)


def _long_strides(spec: TensorSpec) -> list[int]:
    return [stride for size, stride in zip(spec.shape, spec.strides, strict=True) if size > 1]


def _contiguous(spec: TensorSpec, already: bool) -> Iterator[Launch]:
    if not already:
        yield _pass("contiguous", [spec], spec, strided=True)


def _fill(operation: Operation) -> Iterator[Launch]:
    yield _pass(operation.name, [], operation.outputs[0])


def _rearrangement(operation: Operation) -> Iterator[Launch]:
    yield _pass(operation.name, operation.inputs, operation.outputs[0], strided=True)


def _gather(operation: Operation) -> Iterator[Launch]:
    """It reads only what it writes, however large the table is."""
    output = operation.outputs[0]
    yield _pass(operation.name, [output], output, strided=True)


def _scatter(operation: Operation) -> Iterator[Launch]:
    """It writes only what it reads, however large the target is."""
    source = max(operation.inputs[1:], key=lambda spec: spec.stored_bytes)
    yield _pass(operation.name, operation.inputs[1:], source, strided=True)


def _pad(operation: Operation) -> Iterator[Launch]:
    source = operation.inputs[0]
    if any(width > 0 for width in operation.argument("pad")):
        yield _pass("fill", [], operation.outputs[0])
    yield _pass(operation.name, [source], source, strided=True)


def _roll(operation: Operation) -> Iterator[Launch]:
    source = operation.inputs[0]
    yield from _contiguous(source, source.is_contiguous)
    for _ in operation.argument("shifts"):
        yield _pass(operation.name, [source], source, strided=True)


def _batch_norm(operation: Operation) -> Iterator[Launch]:
    source = operation.inputs[0]
    yield from _contiguous(source, source.is_contiguous or source.is_channels_last)
    if operation.argument("training"):  # as an instance norm is
        yield _reduction_of(operation.name, source, results=source.shape[1])
    yield _pass(operation.name, [source], operation.outputs[0], strided=True)


# Rows


def _reduction_of(operator: str, source: TensorSpec, results: int) -> Launch:
    kernel = RowWise(operator="reduce", dtype=_dtype(source), rows=results, columns=max(1, source.count // results))
    return Launch(operator, kernel, source.stored_bytes, results * source.item_bytes)


def _reduction(operation: Operation) -> Iterator[Launch]:
    source, output = operation.inputs[0], operation.outputs[0]
    if operation.argument("other") is not None:  # as in max(a, b)
        yield from _pointwise(operation)
    elif source.count < MIN_SHARED_ROW * output.count:
        yield replace(_pass("add", [source], output, strided=True), operator=operation.name)
    else:
        yield _reduction_of(operation.name, source, output.count)


def _along_rows(operation: Operation, operator: str, columns: int) -> Iterator[Launch]:
    source = operation.inputs[0]
    yield from _contiguous(source, source.is_contiguous)
    dtype = _dtype(operation.outputs[0])
    yield _launch(operation, RowWise(operator=operator, dtype=dtype, rows=source.count // columns, columns=columns))


def _softmax(operation: Operation) -> Iterator[Launch]:
    shape = operation.inputs[0].shape or (1,)
    return _along_rows(operation, "softmax", shape[operation.argument("dim")])


def _norm(operation: Operation) -> Iterator[Launch]:
    operator = "rmsnorm" if operation.name == "rms_norm" else "layernorm"
    return _along_rows(operation, operator, math.prod(operation.argument("normalized_shape")))


def _group_norm(operation: Operation) -> Iterator[Launch]:
    source = operation.inputs[0]
    yield _reduction_of(operation.name, source, results=source.shape[0] * operation.argument("group"))
    yield _pass(operation.name, [source], operation.outputs[0], strided=True)


# Products


def _gemm(operation: Operation) -> Iterator[Launch]:
    left, right = (_as_matrices(spec) for spec in operation.inputs[-2:])
    if len(operation.inputs[-1].shape) == 1:  # a vector on the right is a column
        right = right._replace(shape=(1, right.shape[2], 1), strides=(0, 1, right.shape[2]))
    for operand in (left, right):
        yield from _contiguous(operand, _has_leading_dimension(operand))
    batch, m, k = left.shape
    layout = "".join("t" if spec.strides[1] == 1 and spec.strides[2] != 1 else "n" for spec in (left, right))
    has_bias = len(operation.inputs) == 3 and operation.argument("beta", 1) != 0
    kernel = Gemm(dtype=_dtype(left), batch=batch, m=m, n=right.shape[2], k=k, layout=layout, bias=has_bias)
    yield _launch(operation, kernel)


def _as_matrices(spec: TensorSpec) -> TensorSpec:
    missing = 3 - len(spec.shape)
    return spec._replace(shape=(1,) * missing + spec.shape, strides=(0,) * missing + spec.strides)


def _has_leading_dimension(matrices: TensorSpec) -> bool:
    """cuBLAS takes a matrix whose rows, or whose columns, are contiguous."""
    return any(matrices.strides[axis] == 1 or matrices.shape[axis] == 1 for axis in (1, 2))


def _grouped_gemm(operation: Operation) -> Iterator[Launch]:
    """A mixture of experts, whose rows are taken to spread evenly over them."""
    rows, weights = operation.inputs[:2]
    row_count = math.prod(rows.shape[:-1])
    experts = min(_as_matrices(weights).shape[0], row_count)
    k, n = weights.shape[-2:]
    yield _launch(operation, Gemm(dtype=_dtype(rows), batch=experts, m=math.ceil(row_count / experts), n=n, k=k))


def _attention(operation: Operation) -> Iterator[Launch]:
    query, key = operation.inputs[:2]
    mask = operation.argument("attn_mask")
    if mask and mask.dtype == "bool":  # it is first made additive
        yield _pass("where", [mask], mask._replace(dtype=query.dtype, item_bytes=query.item_bytes), strided=True)
    batch, heads, queries, depth = query.shape
    kernel = Attention(
        dtype=_dtype(query),
        batch=batch,
        heads=heads,
        queries=queries,
        keys=key.shape[2],
        depth=depth,
        causal=bool(operation.argument("is_causal")),
        key_heads=key.shape[1] if key.shape[1] != heads else 0,
    )
    yield replace(_launch(operation, kernel), operator="masked_attention" if mask else "attention")


RECURRENT_GATES = {"lstm": 4, "gru": 3, "rnn_tanh": 1, "rnn_relu": 1}


def _recurrent(operation: Operation) -> Iterator[Launch]:
    """As cuDNN's standard algorithm: one product for all inputs of a layer, then a product and a pass for each step."""
    sequence, state = operation.inputs[:2]
    layers_and_directions, batch, hidden = state.shape
    steps = sequence.count // (batch * sequence.shape[2])
    directions = layers_and_directions // operation.argument("num_layers")
    gates = TensorSpec((batch, RECURRENT_GATES[operation.name] * hidden), (1, 1), state.dtype, state.item_bytes)

    def product(m: int, k: int) -> Launch:
        kernel = Gemm(dtype=_dtype(state), m=m, n=gates.shape[1], k=k)
        return Launch(operation.name, kernel, (m + kernel.n) * k * state.item_bytes, m * kernel.n * state.item_bytes)

    for index in range(layers_and_directions):
        yield product(batch * steps, sequence.shape[2] if index < directions else directions * hidden)
        yield from (product(batch, hidden), _pass("tanh", [gates], gates)) * steps


# Windows


def _pair(values: tuple[int, ...], filler: int, rank: int) -> Pair:
    """The last two of an argument's values for each spatial axis. A sequence is an image of height 1."""
    each = values * rank if len(values) == 1 else values
    return ((filler, *each)[-2], each[-1])


def _convolution(operation: Operation) -> Iterator[Launch]:
    source, weight = operation.inputs[:2]
    output = operation.outputs[0]
    channels_last = output.is_channels_last and not output.is_contiguous
    yield from _contiguous(source, source.is_channels_last if channels_last else source.is_contiguous)
    # A transposed convolution is the gradient of the plain one from its output to its input, and costs about the same.
    large, small = (output, source) if operation.argument("transposed") else (source, output)
    rank = len(large.shape) - 2
    # A third spatial axis is folded in: its output positions into the batch, and its taps into the channels.
    slices, taps = (small.shape[2], weight.shape[2]) if rank == 3 else (1, 1)
    height, width = _pair(large.shape[2:], 1, rank)
    kernel = Convolution(
        dtype="tfloat32" if output.dtype == "float32" else _dtype(output),  # cuDNN's default
        batch=large.shape[0] * slices,
        height=height,
        width=width,
        channels=large.shape[1] * taps,
        outputs=small.shape[1],
        filter=_pair(weight.shape[2:], 1, rank),
        stride=_pair(operation.argument("stride"), 1, rank),
        padding=_pair(operation.argument("padding"), 0, rank),
        dilation=_pair(operation.argument("dilation"), 1, rank),
        groups=operation.argument("groups"),
        channels_last=channels_last,
    )
    yield _launch(operation, kernel)
    if operation.argument("bias"):
        yield _pass("bias", [output, operation.argument("bias")], output, strided=True)


def _pooling(operation: Operation) -> Iterator[Launch]:
    source = operation.inputs[0]
    *_, channels, height, width = source.shape
    if "adaptive" in operation.name:
        rows, columns = operation.outputs[0].shape[-2:]
        window = math.ceil(height / rows), math.ceil(width / columns)
        stride = max(1, height // rows), max(1, width // columns)
    else:
        window = _pair(operation.argument("kernel_size"), 1, 2)
        stride = _pair(operation.argument("stride") or window, 1, 2)
    padding = _pair(operation.argument("padding", (0,)), 0, 2)
    kernel = Pooling(
        operator="maxpool" if "max" in operation.name else "avgpool",
        dtype=_dtype(source),
        batch=source.count // (channels * height * width),
        height=max(height, window[0]),  # with ceil_mode, a window may overhang the image
        width=max(width, window[1]),
        channels=channels,
        filter=window,
        stride=stride,
        padding=padding,
        channels_last=source.is_channels_last and not source.is_contiguous,
    )
    yield from _contiguous(source, source.is_contiguous or source.is_channels_last)
    # Max pooling also writes each maximum's position, even when nobody reads it.
    yield replace(_launch(operation, kernel), written_bytes=sum(spec.stored_bytes for spec in operation.outputs))


Rule = Callable[[Operation], Iterator[Launch]]
_OPERATORS_BY_RULE: dict[Rule, str] = {
    _gemm: "mm addmm bmm baddbmm mv addmv dot",
    _grouped_gemm: "_grouped_mm",
    _attention: "scaled_dot_product_attention",
    _recurrent: " ".join(RECURRENT_GATES),
    _convolution: "convolution",
    _pooling: "max_pool2d_with_indices avg_pool2d _adaptive_avg_pool2d adaptive_max_pool2d",
    _softmax: "softmax log_softmax _softmax _log_softmax _safe_softmax",
    _norm: "native_layer_norm rms_norm",
    _batch_norm: "native_batch_norm",
    _group_norm: "native_group_norm",
    _reduction: "sum mean prod amax amin max min argmax argmin all any var std var_mean std_mean linalg_vector_norm",
    _fill: "zeros_like ones_like full_like new_zeros new_ones new_full rand_like randn_like",
    _gather: "embedding index index_select gather",
    _scatter: "index_put index_copy index_add scatter scatter_add",
    _pad: "constant_pad_nd",
    _roll: "roll",
    _rearrangement: """cat stack repeat flip im2col col2im pixel_shuffle pixel_unshuffle cumsum reflection_pad1d
        reflection_pad2d replication_pad1d replication_pad2d upsample_nearest1d upsample_nearest2d upsample_linear1d
        upsample_bilinear2d upsample_bicubic2d""",
}
RULES = {operator: rule for rule, operators in _OPERATORS_BY_RULE.items() for operator in operators.split()}
