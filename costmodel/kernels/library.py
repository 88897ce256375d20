"""Calls of a vendor library's kernels, such as cuBLAS's or PyTorch's own, as values.

A call is recorded as a task, a dtype and options. The task has the name of ours where we have one, as in
`linear-128x768x3072`. The options are what a library may do in several ways for one task, such as adding a bias.
"""

import re
import zlib
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any, ClassVar

from costmodel.tasks.errors import TaskError

LIBRARY_FAMILY = "library"  # the `family` of such records
# Their `timing`. A single call between two events includes the host's time to launch it, and queued calls do not.
SINGLE_CALLS = "events"
QUEUED_CALLS = "graph"

# The bytes of an activation and of a weight. `tfloat32` is float32 on tensor cores, and `_weights` types are
# multiplied with bfloat16 activations.
DTYPE_BYTES = {
    "float64": (8, 8),
    "float32": (4, 4),
    "tfloat32": (4, 4),
    "float16": (2, 2),
    "bfloat16": (2, 2),
    "float8": (1, 1),
    "float8_block": (1, 1),
    "int8": (1, 1),
    "float4": (0.5, 0.5),
    "int8_weights": (2, 1),
    "int4_weights": (2, 0.5),
}
GEMM_LAYOUTS = ("nn", "nt", "tn", "tt")
ROW_OPERATORS = ("softmax", "layernorm", "rmsnorm", "reduce")
POOLING_OPERATORS = ("maxpool", "avgpool")
ELEMENTWISE_OPERATORS = ("copy", "add", "mul", "div", "pow", "relu", "gelu", "tanh")
MAX_SIZE = 2**48

Pair = tuple[int, int]  # along the height and the width


@dataclass(frozen=True, kw_only=True)
class LibraryKernel(ABC):
    """One call of a library, which may launch several kernels."""

    dtype: str

    option_names: ClassVar[tuple[str, ...]] = ()  # the fields that the task's name does not give

    def __post_init__(self) -> None:
        _require_one_of("dtype", self.dtype, tuple(DTYPE_BYTES))

    @property
    @abstractmethod
    def name(self) -> str:
        """The name of the task that it computes."""

    @property
    def options(self) -> dict[str, Any]:
        """The options that differ from their defaults."""
        defaults = {field.name: field.default for field in fields(self)}
        return {name: getattr(self, name) for name in self.option_names if getattr(self, name) != defaults[name]}

    def _require_sizes(self, *names: str, least: int = 1) -> None:
        for name in names:
            value = getattr(self, name)
            for size in value if isinstance(value, tuple) else (value,):
                if not least <= size <= MAX_SIZE:
                    raise TaskError(f"{self.name}: {name} is {size}, but must be from {least} to {MAX_SIZE:,}")


@dataclass(frozen=True, kw_only=True)
class Gemm(LibraryKernel):
    """`batch` products of [m,k] by [k,n]. A `t` in the layout marks a transposed operand, so `nt` is a linear layer."""

    m: int
    n: int
    k: int
    batch: int = 1
    layout: str = "nt"
    bias: bool = False

    option_names = ("bias",)

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_one_of("layout", self.layout, GEMM_LAYOUTS)
        self._require_sizes("m", "n", "k", "batch")

    @property
    def name(self) -> str:
        sizes = f"{self.m}x{self.n}x{self.k}"
        layout = "" if self.layout == "nn" else f"-{self.layout}"
        if self.batch != 1:
            return f"bmm-b{self.batch}-{sizes}{layout}"
        return f"linear-{sizes}" if self.layout == "nt" else f"matmul-{sizes}{layout}"


@dataclass(frozen=True, kw_only=True)
class WindowKernel(LibraryKernel):
    """Slides a window over a batch of images. A sequence is an image of height 1."""

    batch: int
    height: int
    width: int
    channels: int
    filter: Pair
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    channels_last: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_sizes("batch", "height", "width", "channels", "filter", "stride", "dilation")
        self._require_sizes("padding", least=0)
        if min(self.output_sides) < 1:
            raise TaskError(f"{self.name}: the filter is larger than the padded image")

    @property
    def output_sides(self) -> Pair:
        return self._output_side(0, self.height), self._output_side(1, self.width)

    def _output_side(self, axis: int, side: int) -> int:
        span = self.dilation[axis] * (self.filter[axis] - 1) + 1
        return (side + 2 * self.padding[axis] - span) // self.stride[axis] + 1

    @property
    def _image_name(self) -> str:
        return f"b{self.batch}-{self.height}x{self.width}x{self.channels}"

    @property
    def _window_name(self) -> str:
        name = f"f{_pair_name(self.filter)}s{_pair_name(self.stride)}"
        if self.padding != _usual_padding(self.filter, self.dilation):
            name += f"p{_pair_name(self.padding)}"
        if self.dilation != (1, 1):
            name += f"d{_pair_name(self.dilation)}"
        return name


@dataclass(frozen=True, kw_only=True)
class Convolution(WindowKernel):
    """A dense, grouped or depthwise convolution. With `bias`, it includes the pass that adds it."""

    outputs: int
    groups: int = 1
    bias: bool = False

    option_names = ("channels_last", "bias")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_sizes("outputs", "groups")
        if self.channels % self.groups or self.outputs % self.groups:
            raise TaskError(f"{self.name}: the groups must divide both the channels and the outputs")

    @property
    def name(self) -> str:
        if self.groups == self.channels == self.outputs > 1:
            return f"depthwise-{self._image_name}-{self._window_name}"
        groups = "" if self.groups == 1 else f"g{self.groups}"
        return f"conv2d-{self._image_name}-o{self.outputs}-{self._window_name}{groups}"


@dataclass(frozen=True, kw_only=True)
class Pooling(WindowKernel):
    operator: str = "maxpool"

    option_names = ("channels_last",)

    def __post_init__(self) -> None:
        _require_one_of("operator", self.operator, POOLING_OPERATORS)
        super().__post_init__()

    @property
    def name(self) -> str:
        return f"{self.operator}-{self._image_name}-{self._window_name}"


@dataclass(frozen=True, kw_only=True)
class Attention(LibraryKernel):
    """Fused attention, which never stores its scores. Decoding has one query, and `keys` counts the cache too."""

    batch: int
    heads: int
    queries: int
    keys: int
    depth: int
    causal: bool = False
    key_heads: int = 0  # fewer than `heads` if they share keys and values; 0 means as many
    window: int = 0  # the most keys that a query sees; 0 means all
    float8_cache: bool = False
    updates_cache: bool = False  # whether the call first stores the new keys and values, as an inference server's does

    option_names = ("key_heads", "window", "float8_cache", "updates_cache")

    def __post_init__(self) -> None:
        super().__post_init__()
        self._require_sizes("batch", "heads", "queries", "keys", "depth")
        self._require_sizes("key_heads", "window", least=0)
        if self.key_heads > self.heads:
            raise TaskError(f"{self.name}: {self.key_heads} key heads are more than its heads")

    @property
    def name(self) -> str:
        causal = "-causal" if self.causal else ""
        return f"attention-b{self.batch}-h{self.heads}-{self.queries}x{self.keys}x{self.depth}{causal}"


@dataclass(frozen=True, kw_only=True)
class RowWise(LibraryKernel):
    """A softmax or norm of each row, or with `reduce` one value for each, such as its sum."""

    operator: str
    rows: int
    columns: int

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_one_of("operator", self.operator, ROW_OPERATORS)
        self._require_sizes("rows", "columns")

    @property
    def name(self) -> str:
        return f"{self.operator}-{self.rows}x{self.columns}"


@dataclass(frozen=True, kw_only=True)
class Elementwise(LibraryKernel):
    """Writes `rows` by `columns` values. For any other operator, name the one that has about as much arithmetic."""

    operator: str
    rows: int = 1
    columns: int
    inputs: float = 1  # the bytes read over the bytes written: 2 for a + b, about 1 for a broadcast, 0 for a fill
    strided: bool = False  # whether an operand is transposed or broadcast, so that loads cannot be vectors

    option_names = ("inputs", "strided")

    def __post_init__(self) -> None:
        super().__post_init__()
        _require_one_of("operator", self.operator, ELEMENTWISE_OPERATORS)
        self._require_sizes("rows", "columns")
        self._require_sizes("inputs", least=0)

    @property
    def name(self) -> str:
        return f"{self.operator}-{self.rows}x{self.columns}"


def library_version(library: str) -> int:
    """The `family_version` of a library's records, so that two libraries' timings of one kernel are both kept."""
    return zlib.crc32(library.encode())


def _sizes(*names: str) -> str:
    return "x".join(f"(?P<{name}>[0-9]{{1,20}})" for name in names)


def _pair(letter: str, name: str) -> str:
    return f"(?:{letter}(?P<{name}>[0-9]{{1,20}}(?:x[0-9]{{1,20}})?))"


_MNK = _sizes("m", "n", "k")
_LAYOUT = "(?:-(?P<layout>[nt]{2}))?"
_IMAGE = f"b{_sizes('batch')}-{_sizes('height', 'width', 'channels')}"
_WINDOW = f"{_pair('f', 'filter')}{_pair('s', 'stride')}{_pair('-?p', 'padding')}?{_pair('-?d', 'dilation')}?"
_ROWS = _sizes("rows", "columns")
_PATTERNS = {
    "linear": _MNK,
    "matmul": _MNK + _LAYOUT,
    "bmm": f"b{_sizes('batch')}-{_MNK}{_LAYOUT}",
    "conv2d": f"{_IMAGE}-o{_sizes('outputs')}-{_WINDOW}(?:-?g{_sizes('groups')})?",
    "depthwise": f"{_IMAGE}-{_WINDOW}",
    "attention": f"b{_sizes('batch')}-h{_sizes('heads')}-{_sizes('queries', 'keys', 'depth')}(?P<causal>-causal)?",
    **dict.fromkeys(POOLING_OPERATORS, f"{_IMAGE}-{_WINDOW}"),
    **dict.fromkeys(ROW_OPERATORS + ELEMENTWISE_OPERATORS, _ROWS),
}


def library_kernel(task: str, dtype: str, **options: Any) -> LibraryKernel:
    """Returns the library's kernel for a task.

    Args:
        task: A task's name, such as `linear-128x768x3072` or `add-1024x768`.
        dtype: One of `DTYPE_BYTES`.
        options: The kernel's `option_names`, such as `bias=True` or `key_heads=8`.
    """
    operator, _, rest = task.strip().lower().removesuffix("-frozen").partition("-")
    match = re.fullmatch(_PATTERNS[operator], rest) if operator in _PATTERNS else None
    if match is None:
        raise TaskError(
            f"{task[:80]!r} names no library kernel; write a task such as linear-128x768x3072, "
            f"whose operator is one of {', '.join(_PATTERNS)}"
        )
    kernel_class, arguments = _class_and_arguments(operator, match.groupdict())
    if unknown := sorted(options.keys() - kernel_class.option_names):
        known = ", ".join(kernel_class.option_names) or "none"
        raise TaskError(f"{operator} has no option {unknown[0]!r}; it has {known}")
    return kernel_class(dtype=dtype, **arguments, **options)


def _class_and_arguments(operator: str, parts: Mapping[str, str | None]) -> tuple[type[LibraryKernel], dict[str, Any]]:
    arguments: dict[str, Any] = {name: _value(name, text) for name, text in parts.items() if text}
    if operator == "linear":
        return Gemm, arguments
    if operator in ("matmul", "bmm"):
        return Gemm, {"layout": "nn", **arguments}
    if operator == "attention":
        return Attention, arguments
    if operator in ROW_OPERATORS:
        return RowWise, {"operator": operator, **arguments}
    if operator in ELEMENTWISE_OPERATORS:
        return Elementwise, {"operator": operator, **arguments}

    arguments.setdefault("padding", _usual_padding(arguments["filter"], arguments.get("dilation", (1, 1))))
    if operator in POOLING_OPERATORS:
        return Pooling, {"operator": operator, **arguments}
    if operator == "depthwise":
        return Convolution, {"outputs": arguments["channels"], "groups": arguments["channels"], **arguments}
    return Convolution, arguments


def _value(name: str, text: str) -> Any:
    if name == "layout":
        return text
    if name == "causal":
        return True
    if name in ("filter", "stride", "padding", "dilation"):
        sides = text.split("x")
        return int(sides[0]), int(sides[-1])
    return int(text)


def _usual_padding(filter: Pair, dilation: Pair) -> Pair:
    return dilation[0] * (filter[0] // 2), dilation[1] * (filter[1] // 2)


def _pair_name(pair: Pair) -> str:
    return str(pair[0]) if pair[0] == pair[1] else f"{pair[0]}x{pair[1]}"


def _require_one_of(name: str, value: str, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise TaskError(f"a library kernel's {name} cannot be {value!r}; use one of {', '.join(choices)}")
