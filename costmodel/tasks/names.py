"""Tasks from their names."""

import json
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

from costmodel.tasks import library
from costmodel.tasks.errors import TaskError
from costmodel.tasks.expressions import PREFIX, Expression, dtype_name, expression
from costmodel.tasks.library import Definition, Window
from costmodel.tasks.operators import Conv2d, Linear, Operator
from costmodel.tasks.parser import MAX_SIZE, parse

FROZEN = "-frozen"


def _sizes(*names: str) -> str:
    return "x".join(f"(?P<{name}>[0-9]{{1,20}})" for name in names)


def _option(letter: str, name: str) -> str:
    return f"(?:-?{letter}{_sizes(name)})?"


MNK, BATCH, LAYOUT = _sizes("m", "n", "k"), f"b{_sizes('batch')}", "(?:-(?P<layout>[nt]{2}))?"
IMAGE = f"{BATCH}-{_sizes('height', 'width', 'channels')}"
WINDOW = f"f{_sizes('filter')}s{_sizes('stride')}{_option('p', 'padding')}"
DILATED = WINDOW + _option("d", "dilation")


class Form(NamedTuple):
    usage: str
    pattern: str
    define: Callable[..., Definition]


FORMS = {
    "linear": Form("MxNxK", MNK, lambda **sizes: library.matmul(**sizes, layout="nt")),
    "matmul": Form("MxNxK[-nt|-tn|-tt]", MNK + LAYOUT, library.matmul),
    "bmm": Form("bB-MxNxK[-nt|-tn|-tt]", f"{BATCH}-{MNK}{LAYOUT}", library.matmul),
    "conv2d": Form(
        "bB-HxWxC-oO-fFsS[pP][dD][gG]",
        f"{IMAGE}-o{_sizes('outputs')}-{DILATED}{_option('g', 'groups')}",
        library.conv2d,
    ),
    "depthwise": Form("bB-HxWxC-fFsS[pP][dD]", f"{IMAGE}-{DILATED}", library.depthwise),
    "maxpool": Form("bB-HxWxC-fFsS[pP]", f"{IMAGE}-{WINDOW}", library.pool("max")),
    "avgpool": Form("bB-HxWxC-fFsS[pP]", f"{IMAGE}-{WINDOW}", library.pool("mean")),
    "softmax": Form("MxN", _sizes("m", "n"), library.softmax),
    "layernorm": Form("MxN", _sizes("m", "n"), library.layer_norm),
    "rmsnorm": Form("MxN", _sizes("m", "n"), library.rms_norm),
    "gatedmlp": Form("MxDxH", MNK, library.gated_mlp),
    "attention": Form(
        "bB-hH-QxKxD[-causal]",
        f"{BATCH}-h{_sizes('heads')}-{_sizes('queries', 'keys', 'depth')}(?:-(?P<causal>causal))?",
        library.attention,
    ),
}


def task(name: str, dtype: Any = None) -> Operator:
    """The operator of that name, such as `linear-MxNxK`, `conv2d-bB-HxWxC-oO-fFsS` or `softmax-MxN`.

    Without a dtype it takes the device's when it is tuned: float16 on a GPU, float32 on a CPU.
    """
    return _task(str(name).strip().lower(), dtype_name(dtype))


def is_operator_name(name: str) -> bool:
    return _match(name) is not None


def recorded_expression(name: str, dtype: str | None, sizes: object) -> Operator | None:
    """The task of a record whose `sizes` hold an expression."""
    definition = json.loads(sizes) if name.startswith(PREFIX) and isinstance(sizes, str) else {}
    return expression(dtype=dtype, **definition) if definition.keys() == {"text", "shapes", "frozen"} else None


def _match(name: str) -> re.Match[str] | None:
    kind, _, rest = name.removesuffix(FROZEN).partition("-")
    return re.fullmatch(FORMS[kind].pattern, rest) if kind in FORMS else None


@lru_cache(maxsize=4096)
def _task(name: str, dtype: str | None) -> Operator:
    kind, frozen = name.partition("-")[0], name.endswith(FROZEN)
    if (match := _match(name)) is None:
        raise TaskError(f"{name[:80]!r} is not a task name; {_advice(kind)}")
    sizes: dict[str, Any] = {k: int(v) if v.isdecimal() else v for k, v in match.groupdict().items() if v}
    for size, value in sizes.items():
        if isinstance(value, int) and not (least := int(size != "padding")) <= value <= MAX_SIZE:
            raise TaskError(f"{name}: {size} is {value}, but must be from {least} to {MAX_SIZE:,}")
    if (kind, sizes.get("layout")) == ("matmul", "nt"):
        return _task(f"linear-{sizes['m']}x{sizes['n']}x{sizes['k']}{FROZEN * frozen}", dtype)
    usual = {"layout": "nn", "dilation": 1, "groups": 1}
    if "filter" in sizes:
        usual["padding"] = sizes.get("dilation", 1) * (sizes["filter"] // 2)
    sizes = {size: value for size, value in sizes.items() if usual.get(size) != value}
    if kind == "linear" and not frozen:
        return Linear(dtype=dtype, **sizes)
    if kind == "conv2d" and not frozen and sizes.keys().isdisjoint(("dilation", "groups")):
        return Conv2d(dtype=dtype, **{"padding": usual["padding"], **sizes})
    label = _spelt(kind, sizes) + FROZEN * frozen
    if "filter" in sizes:
        image = tuple(sizes.pop(size) for size in ("batch", "height", "width", "channels"))
        window = Window(
            sizes.pop("filter"), sizes.pop("stride"), sizes.pop("padding", usual["padding"]), sizes.pop("dilation", 1)
        )
        sizes |= {"image": image, "window": window}
    try:
        text, inputs, output, divided = FORMS[kind].define(**sizes)
        formula = parse(text, {**inputs, "y": output, **divided})
    except TaskError as error:
        raise TaskError(f"{label}: {error}") from None
    if frozen and len(inputs) == 1:
        raise TaskError(f"{label}: {kind} has no weights to freeze")
    return Expression.of(
        formula, dtype, range(1, len(inputs) * frozen), label=label, arrays=(*inputs.items(), ("y", output))
    )


def _spelt(kind: str, sizes: dict[str, Any]) -> str:
    """Without leading zeros, or options that have their usual value."""
    before = {
        "batch": "-b",
        "heads": "-h",
        "outputs": "-o",
        "filter": "-f",
        "stride": "s",
        "padding": "p",
        "dilation": "d",
        "groups": "g",
    }
    before |= dict.fromkeys(("m", "height", "queries", "layout", "causal"), "-")
    return kind + "".join(f"{before.get(size, 'x')}{value}" for size, value in sizes.items())


def _advice(kind: str) -> str:
    if kind in FORMS:
        return f"write {kind}-{FORMS[kind].usage}"
    if f"{kind}-" == PREFIX:
        return "an expression is known by its text, so give that and its shapes"
    return (
        "write linear-MxNxK, as in linear-128x768x3072, or conv2d-bB-HxWxC-oO-fFsS, as in conv2d-b1-56x56x64-o64-f3s1; "
        f"the other operators are {', '.join(sorted(FORMS.keys() - {'linear', 'conv2d'}))}"
    )
