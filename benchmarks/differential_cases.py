"""The samples of PyTorch's OpInfo and ModuleInfo databases, as functions to compile.

Importing the databases changes PyTorch's global settings, so they need a process of their own.
"""

import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch import nn
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_map_only

DEVICE = "cpu"
DTYPE = torch.float32
OPERATOR = "operator"  # a sample as it is
EMBEDDED = "embedded"  # between two of our kernels, and with its further operands as weights
IN_PLACE = "in place"  # the same, for the operator's in-place variant
MODULE = "module"


@dataclass(frozen=True)
class Case:
    """`function(state, inputs)` is compiled. The state lasts from call to call, and the inputs are new at each."""

    sample: int
    form: str
    function: Callable[[Any, Any], Any]
    state: Any
    inputs: Any


Entry = Callable[[int | None, random.Random], Iterator[Case]]  # gives the cases of so many samples, or of all


@cache
def entries() -> dict[str, Entry]:
    """Each operator and module that takes our dtype, by its name in its database."""
    operators = {
        info.full_name: partial(_operator_cases, info)
        for info in op_db
        if DTYPE in info.supported_dtypes(DEVICE) and not info.has_nondeterministic_output
    }
    modules = {info.name: partial(_module_cases, info) for info in module_db if DTYPE in info.supported_dtypes(DEVICE)}
    return operators | modules


def is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype == DTYPE and value.layout == torch.strided


def _operator_cases(info: Any, count: int | None, rng: random.Random) -> Iterator[Case]:
    samples = info.sample_inputs(DEVICE, DTYPE, set_seed=False)
    for number, sample in _drawn(list(samples), count, rng):
        operands = (sample.args, sample.kwargs)
        yield Case(number, OPERATOR, _bare(info.get_op()), (), (sample.input, operands))
        weights = tree_map_only(is_float, partial(nn.Parameter, requires_grad=False), operands)
        yield Case(number, EMBEDDED, _embedded(info.get_op()), weights, sample.input)
        if info.get_inplace() and not sample.broadcasts_input:
            yield Case(number, IN_PLACE, _embedded(info.get_inplace()), weights, sample.input)


def _module_cases(info: Any, count: int | None, rng: random.Random) -> Iterator[Case]:
    samples = [
        (training, sample)
        for training in ((False, True) if info.train_and_eval_differ else (False,))
        for sample in info.module_inputs_func(info, DEVICE, DTYPE, requires_grad=False, training=training)
        if sample.forward_input is not None
    ]
    for number, (training, sample) in _drawn(samples, count, rng):
        module = info.module_cls(*sample.constructor_input.args, **sample.constructor_input.kwargs)
        module.to(DTYPE).train(training)
        inputs = (sample.forward_input.args, sample.forward_input.kwargs)
        if info.is_lazy:  # its first call makes its weights
            _call_module(module, inputs)
        yield Case(number, MODULE, _call_module, module, inputs)


def _drawn(samples: list[Any], count: int | None, rng: random.Random) -> list[tuple[int, Any]]:
    numbers = range(len(samples))
    if count is not None and count < len(samples):
        numbers = sorted(rng.sample(numbers, count))
    return [(number, samples[number]) for number in numbers]


def _bare(operator: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    def function(_state: Any, inputs: Any) -> Any:
        first, (arguments, keywords) = inputs
        return operator(first, *arguments, **keywords)

    return function


def _embedded(operator: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """The backend must then run the operator itself, also if it has no kernel for it."""

    def function(weights: Any, first: Any) -> Any:
        arguments, keywords = weights
        first = _times(first, 1.0)
        result = operator(first, *arguments, **keywords)
        return first, result, _times(result, 2.0)

    return function


def _times(value: Any, factor: float) -> Any:
    if isinstance(value, list | tuple):
        return [_times(item, factor) for item in value]
    return value * factor if is_float(value) else value


def _call_module(module: nn.Module, inputs: Any) -> Any:
    arguments, keywords = inputs
    return module(*arguments, **keywords)
