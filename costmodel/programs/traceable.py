"""Kernels as PyTorch's tracers see them. PyTorch is not imported here: `torch_operator.py` connects itself."""

import json
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakValueDictionary

from collectors.files import digest
from costmodel.programs.errors import TuningError

FORMAT = 1  # of a description, which saved modules and graphs hold

LIVE: "WeakValueDictionary[str, Traceable]" = WeakValueDictionary()  # this process's kernels, by key


class Traceable(ABC):
    """A kernel that a graph can hold as one call of the operator `costmodel::kernel`.

    Attributes:
        key: Its name and a hash of its description, by which the operator finds it quickly.
        description: JSON from which another process can make it again.
        input_dtypes: The name of each input's dtype. It is empty if they vary.
        updated: For each in-out array, its position among the inputs and among the results.
    """

    input_dtypes: tuple[str, ...] = ()
    updated: tuple[tuple[int, int], ...] = ()

    def __init__(self, name: str, fields: Mapping[str, Any]) -> None:
        self.description = json.dumps({"format": FORMAT, **fields}, separators=(",", ":"))
        self.key = f"{name}-{digest(self.description)}"
        LIVE[self.key] = self

    @abstractmethod
    def run(self, arrays: Sequence[Any]) -> list[Any]:
        """Checks the arrays, and returns those that are written. No tracer sees the call."""

    @abstractmethod
    def result_types(self, tensors: Sequence[Any]) -> list[tuple[Sequence[Any], str]]:
        """Checks tensors without reading them, and returns the shape and the dtype's name of each result."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Traceable":
        """A kernel never changes, so the copies of a module share it."""
        return self


@contextmanager
def reading(description: str) -> Iterator[dict[str, Any]]:
    """Yields a description's fields, and explains the errors that reading a damaged one raises."""
    try:
        fields = json.loads(description)
        if fields["format"] != FORMAT:
            raise ValueError(f"it has format {fields['format']}, and this release reads {FORMAT}; upgrade costmodel")
        yield fields
    except KeyError as missing:
        raise TuningError(f"cannot load the saved kernel: {missing} is missing or unknown") from None
    except (ValueError, TypeError) as error:
        raise TuningError(f"cannot load the saved kernel: {error}") from None


def require_no_gradient(tensor: Any) -> None:
    """Autograd would take an in-out tensor for unchanged."""
    if tensor.requires_grad and sys.modules["torch"].is_grad_enabled():
        raise ValueError(
            "a kernel tracks no gradients, so it cannot update a tensor that requires them; "
            "call it under torch.no_grad()"
        )


def _without_torch(arrays: Sequence[Any]) -> bool:
    return False


is_traced: Callable[[Sequence[Any]], bool] = _without_torch  # whether a call on these arrays must use the operator
call_operator: Callable[[Traceable, Sequence[Any]], Sequence[Any]]
