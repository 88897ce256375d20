"""Records the operators that a forward pass on the meta device calls, as a GPU would get them.

It runs in inference mode, where composite operators such as `linear` arrive whole. Autocast is applied to those, and
they are then taken apart by PyTorch's own code, unless a GPU has one kernel for them.
"""

import warnings
import weakref
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from costmodel.latency import autocast
from costmodel.latency.known_values import KnownValues
from costmodel.latency.meta_outputs import is_one_call, meta_outputs
from costmodel.latency.operations import READ_BACK, Call, Operation, TensorSpec
from costmodel.tasks.errors import TaskError

COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
ALLOCATORS = ("empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided")
UNDECLARED_VIEWS = ("_unsafe_view", "unsafe_split", "unsafe_split_with_sizes")
MAX_CALLS = 200_000
MAX_GUESSES = 1000
MAX_CACHED_OPERATIONS = 200_000


class OperatorFacts(NamedTuple):
    name: str
    argument_names: tuple[str, ...]
    composite: bool
    view: bool
    in_place: bool
    mutable: bool
    needs_values: bool


@cache
def _facts(operator: Any) -> OperatorFacts:
    schema = operator._schema
    name = schema.name.partition("::")[2]
    tags = set(operator.tags)
    return OperatorFacts(
        name=name,
        argument_names=tuple(argument.name for argument in schema.arguments),
        composite=torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), COMPOSITE),
        view=operator.is_view or name in UNDECLARED_VIEWS or torch.Tag.inplace_view in tags,
        in_place=schema.is_mutable and name.endswith("_"),
        mutable=schema.is_mutable,
        needs_values=bool(tags & {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}),
    )


# Most meta kernels are written in Python and are slow, and networks repeat their layers.
# Each entry has the operation, and whether the operator returns a lone tensor.
_operations: dict[Any, tuple[Operation, bool]] = {}


class Recorder(TorchDispatchMode):
    """Meta tensors stand for those on the GPU. Work on CPU tensors alone is the host's, and is simply done."""

    def __init__(self, values: KnownValues) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.peak_bytes = 0
        self._values = values
        self._live_bytes = 0
        self._module_paths = [""]
        self._host_steps = 0
        self._guesses = 0
        self._writers: weakref.WeakKeyDictionary[torch.UntypedStorage, int] = weakref.WeakKeyDictionary()
        self._cast_weights: dict[tuple[torch.Tensor, torch.dtype], torch.Tensor] = {}
        self._inside_autocast_operator = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or PyTorch would import its compiler, which takes seconds

    @property
    def module_path(self) -> str:
        return self._module_paths[-1]

    def enter_module(self, path: str) -> None:
        self._module_paths.append(path)
        self._host_steps += 1

    def leave_module(self) -> None:
        self._module_paths.pop()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        facts = _facts(operator)
        tensors = _tensors_in((*args, *kwargs.values()))
        if not (any(tensor.is_meta for tensor in tensors) or _is_meta(kwargs.get("device")) or facts.composite):
            return operator(*args, **kwargs)
        if self._inside_autocast_operator or not self.autocast_dtype():
            return self._dispatch(operator, facts, args, kwargs, tensors)
        dtype = autocast.operand_dtype(facts.name, tensors, self.autocast_dtype())
        if dtype and not facts.mutable:
            args, kwargs = _mapped(lambda tensor: self._cast(tensor, dtype), args, kwargs)
            tensors = _tensors_in((*args, *kwargs.values()))
        elif facts.name in autocast.FLOAT32_RESULT and tensors[0].dtype in autocast.CASTABLE:
            if "dtype" in facts.argument_names[len(args) :] and not kwargs.get("dtype"):
                kwargs = {**kwargs, "dtype": torch.float32}
        else:
            return self._dispatch(operator, facts, args, kwargs, tensors)
        self._inside_autocast_operator = True
        try:
            return self._dispatch(operator, facts, args, kwargs, tensors)
        finally:
            self._inside_autocast_operator = False

    def autocast_dtype(self) -> Any:
        with torch.overrides.enable_reentrant_dispatch():  # restores the flags as the module has them
            return torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else None

    def _cast(self, tensor: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        if tensor.dtype == dtype or tensor.dtype not in autocast.CASTABLE or not tensor.is_meta:
            return tensor
        if (tensor, dtype) in self._cast_weights:
            return self._cast_weights[tensor, dtype]
        operator = torch.ops.aten._to_copy.default
        cast = self._run(operator, _facts(operator), (tensor,), {"dtype": dtype}, [tensor])
        if isinstance(tensor, torch.nn.Parameter):  # autocast converts a weight once in each forward pass
            self._cast_weights[tensor, dtype] = cast
        return cast

    def _dispatch(self, operator: Any, facts: OperatorFacts, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        on_gpu = any(tensor.is_meta for tensor in tensors)
        if facts.composite and not (on_gpu and is_one_call(facts.name, _named(facts, args, kwargs))):
            with self:
                return operator._op_dk(COMPOSITE, *args, **kwargs)
        if facts.view:
            self._host_steps += 1
            return operator(*args, **kwargs)
        if on_gpu and _reads_back(facts, args, kwargs):
            return self._read_back(operator, facts, args, kwargs, tensors)
        if on_gpu and any(not tensor.is_meta and tensor.dim() for tensor in tensors):
            args, kwargs = _mapped(self._moved, args, kwargs)
            tensors = _tensors_in((*args, *kwargs.values()))
        return self._run(operator, facts, args, kwargs, tensors)

    def _moved(self, tensor: torch.Tensor) -> torch.Tensor:
        if tensor.is_meta:
            return tensor
        meta = torch.empty_like(tensor, device="meta")
        self._values.remember(meta, tensor)
        return meta

    def _run(self, operator: Any, facts: OperatorFacts, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        key = (operator, _frozen(args), _frozen(tuple(kwargs.items())))
        if key in _operations and facts.in_place:
            operation, result = _operations[key][0], args[0]
        elif key in _operations and not facts.mutable:
            operation, lone = _operations[key]
            made = [_meta_tensor(spec) for spec in operation.outputs]
            result = made[0] if lone else tuple(made)
        else:
            arguments = _named(facts, args, kwargs)
            result = meta_outputs(operator, facts.name, arguments, args, kwargs)
            operation = _operation(operator, facts, arguments, result)
            _cache(key, operation, result)
        outputs = _tensors_in((result,))
        if facts.name in ALLOCATORS:
            self._host_steps += 1
        else:
            self._add_call(operation, tensors)
            if self._values.knows(tensors):
                self._values.follow(operator, args, kwargs, outputs)
            elif facts.mutable:
                for output in outputs:
                    self._values.forget(output)
        for output in outputs:
            self._note_written(output.untyped_storage(), new=not facts.mutable)
        return result

    def _read_back(self, operator: Any, facts: OperatorFacts, args: Any, kwargs: Any, tensors: list[Any]) -> Any:
        self._add_call(Operation(READ_BACK, (("self", _spec(tensors[0])),), ()), tensors)
        deciding = _tensors_in(args[1]) if facts.name == "index" else tensors
        if not self._values.knows(deciding):
            return self._guess(facts)
        if facts.name == "index":  # masks become the positions that they select
            indices = [part for index in args[1] for part in self._positions(index)]
            return self._run(operator, facts, (args[0], indices), kwargs, _tensors_in((args[0], indices)))
        result = self._values.compute(operator, args, kwargs)
        return tree_map_only(torch.Tensor, self._moved, result) if facts.needs_values else result

    def _positions(self, index: torch.Tensor | None) -> list[torch.Tensor | None]:
        if index is None or index.dtype != torch.bool:
            return [index]
        positions = self._values.compute(torch.nonzero, (index,), {"as_tuple": True})
        return [self._moved(axis) for axis in positions]

    def _guess(self, facts: OperatorFacts) -> Any:
        self._guesses += 1
        if facts.name not in ("_local_scalar_dense", "equal") or self._guesses > MAX_GUESSES:
            raise TaskError(f"what it runs depends on its data ({facts.name}), which a prediction does not have")
        if self._guesses == 1:
            place = self.module_path or "the module"
            warnings.warn(f"{place} reads a value that depends on its data; it is taken as 0 or False", stacklevel=2)
        return False

    def _add_call(self, operation: Operation, inputs: list[torch.Tensor]) -> None:
        if len(self.calls) >= MAX_CALLS:
            raise TaskError(f"it calls more than {MAX_CALLS:,} operators")
        writers = {self._writers.get(tensor.untyped_storage(), -1) for tensor in inputs}
        self.calls.append(Call(operation, self.module_path, tuple(sorted(writers - {-1})), self._host_steps))
        self._host_steps = 0

    def _note_written(self, storage: torch.UntypedStorage, new: bool) -> None:
        self._writers[storage] = len(self.calls) - 1
        if new:
            self._add_live_bytes(storage.nbytes())
            weakref.finalize(storage, self._add_live_bytes, -storage.nbytes())

    def _add_live_bytes(self, count: int) -> None:
        self._live_bytes += count
        self.peak_bytes = max(self.peak_bytes, self._live_bytes)


def _reads_back(facts: OperatorFacts, args: Any, kwargs: Any) -> bool:
    """Whether the host needs a tensor's values: as a number, as a CPU tensor, or for the shape of a result."""
    if facts.name == "index":
        return any(index.dtype == torch.bool for index in _tensors_in(args[1]))
    if facts.name == "_to_copy":
        return kwargs.get("device") is not None and not _is_meta(kwargs["device"])
    return facts.needs_values and kwargs.get("output_size") is None


def _operation(operator: Any, facts: OperatorFacts, arguments: dict[str, Any], result: Any) -> Operation:
    return Operation(
        name=facts.name.removesuffix("_") if facts.in_place else facts.name,
        arguments=tuple((name, _plain(value)) for name, value in arguments.items()),
        outputs=tuple(_spec(output) for output in _tensors_in((result,))),
        pointwise=torch.Tag.pointwise in operator.tags,
    )


def _cache(key: Any, operation: Operation, result: Any) -> None:
    if len(_operations) >= MAX_CACHED_OPERATIONS:
        _operations.clear()
    lone = isinstance(result, torch.Tensor)
    if lone or (isinstance(result, tuple) and len(result) == len(operation.outputs)):
        _operations[key] = operation, lone


def _named(facts: OperatorFacts, args: Any, kwargs: Any) -> dict[str, Any]:
    return dict(zip(facts.argument_names, args, strict=False)) | kwargs


def _is_meta(device: torch.device | None) -> bool:
    return device is not None and device.type == "meta"


def _tensors_in(values: Any) -> list[torch.Tensor]:
    tensors = []
    for value in values:
        if isinstance(value, torch.Tensor):
            tensors.append(value)
        elif isinstance(value, list | tuple):
            tensors += _tensors_in(value)
    return tensors


def _mapped(function: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """Does what `tree_map_only` does to an operator's tensors, in a tenth of the time."""

    def convert(value: Any) -> Any:
        if isinstance(value, torch.Tensor):
            return function(value)
        return [convert(item) for item in value] if isinstance(value, list | tuple) else value

    return convert(args), {name: convert(value) for name, value in kwargs.items()}


def _spec(tensor: torch.Tensor) -> TensorSpec:
    dtype = str(tensor.dtype).removeprefix("torch.")
    return TensorSpec(tuple(tensor.shape), tensor.stride(), dtype, tensor.element_size())


def _meta_tensor(spec: TensorSpec) -> torch.Tensor:
    return torch.empty_strided(spec.shape, spec.strides, dtype=getattr(torch, spec.dtype), device="meta")


def _frozen(value: Any) -> Any:
    """A key for an argument. 1 and 1.0 are equal in Python, but give results of different dtypes."""
    if isinstance(value, torch.Tensor):
        return _spec(value), value.is_meta
    return tuple(map(_frozen, value)) if isinstance(value, list | tuple) else (value, type(value))


def _plain(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return _spec(value) if value.is_meta or value.dim() else "scalar"  # the host's is passed by value
    if isinstance(value, list | tuple):
        return tuple(map(_plain, value))
    return value if value is None or isinstance(value, bool | int | float) else str(value)
