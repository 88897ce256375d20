"""Checks that a compiled graph's outputs are the same kind of tensors as PyTorch's, apart from their values."""

from collections.abc import Sequence
from typing import Any

import torch


def require_same_form(
    outputs: Sequence[Any], arguments: Sequence[Any], expected: Sequence[Any], their_arguments: Sequence[Any]
) -> None:
    """Raises ValueError unless the outputs have PyTorch's dtypes and strides, and share memory as PyTorch's do."""
    pairs = zip(_forms(outputs, arguments), _forms(expected, their_arguments), strict=True)
    for position, (ours, theirs) in enumerate(pairs):
        for aspect in theirs:
            if ours.get(aspect) != theirs[aspect]:
                raise ValueError(
                    f"output {position} has the {aspect} {ours.get(aspect)}, and PyTorch's {theirs[aspect]}"
                )


def _forms(outputs: Sequence[Any], arguments: Sequence[Any]) -> list[dict[str, Any]]:
    first_holder: dict[int, str] = {}  # of each storage
    for position, argument in enumerate(arguments):
        if isinstance(argument, torch.Tensor):
            first_holder.setdefault(argument.untyped_storage()._cdata, f"of argument {position}")
    forms: list[dict[str, Any]] = []
    for position, output in enumerate(outputs):
        if not isinstance(output, torch.Tensor):
            forms.append({"value": repr(output)})
            continue
        form = {"dtype": output.dtype, "device": output.device, "shape": tuple(output.shape)}
        if output.numel():
            form["strides"] = [stride for size, stride in zip(output.shape, output.stride(), strict=True) if size > 1]
            form["memory"] = first_holder.setdefault(output.untyped_storage()._cdata, f"of output {position}")
        forms.append(form)
    return forms
