"""The values of small meta tensors, such as masks and positions, on which a module's control flow may depend."""

from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

MAX_BYTES = 1 << 20


class KnownValues:
    """Keeps a CPU copy of each small storage that depends on neither weights nor activations. Views share it."""

    def __init__(self) -> None:
        self._copies: WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage] = WeakKeyDictionary()

    def remember(self, meta: torch.Tensor, values: torch.Tensor) -> None:
        storage = meta.untyped_storage()
        if storage.nbytes() <= MAX_BYTES:
            self._copies.setdefault(storage, torch.UntypedStorage(storage.nbytes()))
            self._on_cpu(meta).copy_(values)

    def knows(self, tensors: Sequence[torch.Tensor]) -> bool:
        return all(not tensor.is_meta or tensor.untyped_storage() in self._copies for tensor in tensors)

    def forget(self, meta: torch.Tensor) -> None:
        self._copies.pop(meta.untyped_storage(), None)

    def compute(self, operator: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs the operator on the CPU. All its tensors must be known."""
        args, kwargs = tree_map_only(torch.Tensor, self._on_cpu, (args, kwargs))
        if "device" in kwargs:
            kwargs["device"] = torch.device("cpu")
        return operator(*args, **kwargs)

    def follow(self, operator: Any, args: Any, kwargs: dict[str, Any], outputs: Sequence[torch.Tensor]) -> None:
        """Works out the values of an operator's meta outputs from its known inputs, if they are small."""
        random = torch.Tag.nondeterministic_seeded in operator.tags
        if random or any(output.untyped_storage().nbytes() > MAX_BYTES for output in outputs):
            for output in outputs:
                self.forget(output)
            return
        results = tree_leaves(self.compute(operator, args, kwargs))
        if not operator._schema.is_mutable:
            for output, values in zip(outputs, results, strict=False):
                self.remember(output, values)

    def _on_cpu(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor
        storage = self._copies[tensor.untyped_storage()]
        empty = torch.empty(0, dtype=tensor.dtype, device="cpu")
        return empty.set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
