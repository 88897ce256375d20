"""Tasks from their names."""

import json
import re
from collections.abc import Callable
from functools import lru_cache, partial
from typing import Any, NamedTuple

from costmodel.tasks import library
from costmodel.tasks.dtypes import dtype_name
from costmodel.tasks.errors import TaskError
from costmodel.tasks.expressions import PREFIX, Expression, stored_expression
from costmodel.tasks.library import Definition, Window
from costmodel.tasks.operators import Conv2d, Linear, Operator, require_size
from costmodel.tasks.parser import parse

FROZEN_SUFFIX = "-frozen"
# What comes before each field of a name. Before any other comes an `x`.
FIELD_PREFIXES = {
    "batch": "-b",
    "heads": "-h",
    "outputs": "-o",
    "filter": "-f",
    "stride": "s",
    "padding": "p",
    "dilation": "d",
    "groups": "g",
    "m": "-",
    "height": "-",
    "queries": "-",
    "layout": "-",
    "causal": "-",
}

Fields = dict[str, Any]  # the sizes and words that a name gives, in its order


def _sizes(*names: str) -> str:
    return "x".join(f"(?P<{name}>[0-9]{{1,20}})" for name in names)


def _option(name: str) -> str:
    return f"(?:-?{FIELD_PREFIXES[name]}{_sizes(name)})?"


MN = _sizes("m", "n")
MNK = _sizes("m", "n", "k")
BATCH = f"b{_sizes('batch')}"
LAYOUT = "(?:-(?P<layout>[nt]{2}))?"
IMAGE = f"{BATCH}-{_sizes('height', 'width', 'channels')}"
WINDOW = f"f{_sizes('filter')}s{_sizes('stride')}{_option('padding')}"
DILATED_WINDOW = WINDOW + _option("dilation")


class NameForm(NamedTuple):
    usage: str
    pattern: str
    define: Callable[..., Definition]


FORMS = {
    "linear": NameForm("MxNxK", MNK, library.linear),
    "matmul": NameForm("MxNxK[-nt|-tn|-tt]", MNK + LAYOUT, library.matmul),
    "bmm": NameForm("bB-MxNxK[-nt|-tn|-tt]", f"{BATCH}-{MNK}{LAYOUT}", library.matmul),
    "conv2d": NameForm(
        "bB-HxWxC-oO-fFsS[pP][dD][gG]",
        f"{IMAGE}-o{_sizes('outputs')}-{DILATED_WINDOW}{_option('groups')}",
        library.conv2d,
    ),
    "depthwise": NameForm("bB-HxWxC-fFsS[pP][dD]", f"{IMAGE}-{DILATED_WINDOW}", library.depthwise),
    "maxpool": NameForm("bB-HxWxC-fFsS[pP]", f"{IMAGE}-{WINDOW}", partial(library.pool, "max")),
    "avgpool": NameForm("bB-HxWxC-fFsS[pP]", f"{IMAGE}-{WINDOW}", partial(library.pool, "mean")),
    "softmax": NameForm("MxN", MN, library.softmax),
    "layernorm": NameForm("MxN", MN, library.layer_norm),
    "rmsnorm": NameForm("MxN", MN, library.rms_norm),
    "gatedmlp": NameForm("MxDxH", MNK, library.gated_mlp),
    "attention": NameForm(
        "bB-hH-QxKxD[-causal]",
        f"{BATCH}-h{_sizes('heads')}-{_sizes('queries', 'keys', 'depth')}(?:-(?P<causal>causal))?",
        library.attention,
    ),
}


def task(name: str, dtype: Any = None) -> Operator:
    """The operator of that name.

    Args:
        name: Such as `linear-MxNxK`, `conv2d-bB-HxWxC-oO-fFsS` or `softmax-MxN`. docs/tuning.md lists the forms.
        dtype: A name, or a NumPy or torch dtype. Without one the task takes the device's when it is tuned: float16 on
            a GPU, float32 on a CPU.

    Example:
        >>> task("linear-128x768x3072", "bf16").output_shape
        (128, 768)
    """
    return _task(str(name).strip().lower(), dtype_name(dtype))


def is_operator_name(name: str) -> bool:
    return _match(name) is not None


def recorded_expression(name: str, dtype: str | None, sizes: object) -> Operator | None:
    """The task of a record whose `sizes` hold an expression. None for any other record."""
    if not name.startswith(PREFIX) or not isinstance(sizes, str):
        return None
    definition = json.loads(sizes)
    return stored_expression(dtype=dtype, **definition) if definition.keys() == {"text", "shapes", "frozen"} else None


def _match(name: str) -> re.Match[str] | None:
    kind, _, rest = name.removesuffix(FROZEN_SUFFIX).partition("-")
    return re.fullmatch(FORMS[kind].pattern, rest) if kind in FORMS else None


@lru_cache(maxsize=4096)
def _task(name: str, dtype: str | None) -> Operator:
    kind = name.partition("-")[0]
    match = _match(name)
    if match is None:
        raise TaskError(f"{name[:80]!r} is not a task name; {_advice(kind)}")
    fields = _fields(name, match)
    if kind == "matmul" and fields.get("layout") == "nt":
        kind = "linear"
        del fields["layout"]
    frozen = name.endswith(FROZEN_SUFFIX)
    if kind == "linear" and not frozen:
        return Linear(dtype=dtype, **fields)
    if kind == "conv2d" and not frozen and "dilation" not in fields and "groups" not in fields:
        return Conv2d(dtype=dtype, **{"padding": _default_padding(fields), **fields})
    return _library_task(kind, fields, dtype, frozen)


def _fields(name: str, match: re.Match[str]) -> Fields:
    """Leaves out the options that have their default value, so that a task has one name."""
    fields: Fields = {}
    for field, text in match.groupdict().items():
        if text and text.isdecimal():
            fields[field] = int(text)
            require_size(name, field, fields[field])
        elif text:
            fields[field] = text
    defaults = {"layout": "nn", "dilation": 1, "groups": 1}
    if "filter" in fields:
        defaults["padding"] = _default_padding(fields)
    return {field: value for field, value in fields.items() if defaults.get(field) != value}


def _default_padding(fields: Fields) -> int:
    """The padding that keeps the image's size at a stride of 1."""
    return fields.get("dilation", 1) * (fields["filter"] // 2)


def _library_task(kind: str, fields: Fields, dtype: str | None, frozen: bool) -> Expression:
    label = kind + "".join(f"{FIELD_PREFIXES.get(field, 'x')}{value}" for field, value in fields.items())
    if frozen:
        label += FROZEN_SUFFIX
    try:
        definition = FORMS[kind].define(**_arguments(fields))
        formula = parse(definition.text, {**definition.inputs, "y": definition.output, **definition.divided})
    except TaskError as error:
        raise TaskError(f"{label}: {error}") from None
    weights = range(1, len(definition.inputs))
    if frozen and not weights:
        raise TaskError(f"{label}: {kind} has no weights to freeze")
    arrays = (*definition.inputs.items(), ("y", definition.output))
    return Expression.of(formula, dtype, weights if frozen else (), label=label, arrays=arrays)


def _arguments(fields: Fields) -> Fields:
    """The library takes an image and a window in place of their fields."""
    if "filter" not in fields:
        return fields
    others = dict(fields)
    image = tuple(others.pop(field) for field in ("batch", "height", "width", "channels"))
    window = Window(
        size=others.pop("filter"),
        stride=others.pop("stride"),
        padding=others.pop("padding", _default_padding(fields)),
        dilation=others.pop("dilation", 1),
    )
    return {"image": image, "window": window, **others}


def _advice(kind: str) -> str:
    if kind in FORMS:
        return f"write {kind}-{FORMS[kind].usage}"
    if f"{kind}-" == PREFIX:
        return "an expression is known by its text, so give that and its shapes"
    return (
        "write linear-MxNxK, as in linear-128x768x3072, or conv2d-bB-HxWxC-oO-fFsS, as in conv2d-b1-56x56x64-o64-f3s1; "
        f"the other operators are {', '.join(sorted(FORMS.keys() - {'linear', 'conv2d'}))}"
    )
