"""Finds, for each call of one of Dynamo's graphs, the compiled graph that serves it."""

import itertools
import threading
import time
import warnings
from collections import Counter, OrderedDict
from collections.abc import Hashable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from costmodel.graphs.call_keys import CallKeys, transform_obstacle
from costmodel.graphs.first_call import Compilation, FirstCall, Run, run_in_pytorch
from costmodel.graphs.host_memory import release_freed_memory
from costmodel.graphs.options import BackendOptions
from costmodel.graphs.recorder import Untraceable
from costmodel.graphs.reports import CompileReport, complain, publish
from costmodel.graphs.streams import is_capturing
from costmodel.graphs.symbolic_shapes import SymbolicShapes
from costmodel.graphs.tracing import first_line
from costmodel.tasks.symbols import Point

MAX_KEYS = 256  # whose functions are kept. A graph with symbols makes one again in about a millisecond
MAX_COMPILATIONS = 16  # that are kept, and that are made at a key's first call
CALLS_TO_COMPILE = 16  # after those, a key must come so often, since a compilation takes seconds
MAX_COUNTED_KEYS = 4096

_graph_numbers = itertools.count()


class Entry(NamedTuple):
    report: CompileReport
    run: Run
    compilation: Compilation | None = None


class GraphCache:
    """Of the graph's example arguments, only the types are used."""

    def __init__(self, module: torch.fx.GraphModule, examples: Sequence[Any], options: BackendOptions) -> None:
        self._module = module
        self._weights = _weight_positions(module, examples)
        self._options = options
        self._keys = CallKeys(module, self._weights)
        self._shapes = SymbolicShapes(module)
        self._number = next(_graph_numbers)
        self._lock = threading.RLock()
        self._entries: OrderedDict[Hashable, Entry] = OrderedDict()  # a key that is a text is a reason not to compile
        self._compilations: list[tuple[Hashable, Compilation]] = []  # each with the Python numbers that it holds
        self._attempts = 0
        self._waiting: Counter[Hashable] = Counter()  # the calls of keys that have not been compiled

    def call(self, *arguments: Any) -> Any:
        key = self._key(arguments)
        entry = self._entries.get(key)
        if entry is None:
            if _is_being_captured(arguments):
                # Compiling times kernels and reads their results, and a capture allows neither.
                return run_in_pytorch(self._module, arguments)
            with self._lock:
                entry = self._entries.get(key) or self._entry_without_compiling(key, arguments)
                if entry is None:
                    return self._first_call(key, arguments)
        if self._options.strict:
            complain(entry.report, strict=True)
        entry.report.calls += 1
        return entry.run(arguments)

    def entry(self, arguments: Sequence[Any]) -> Entry | None:
        """What has served a call with these arguments."""
        return self._entries.get(self._key(arguments))

    def _key(self, arguments: Sequence[Any]) -> Hashable:
        return self._keys.obstacle or transform_obstacle(arguments) or self._keys.key(arguments)

    def _entry_without_compiling(self, key: Hashable, arguments: Sequence[Any]) -> Entry | None:
        if isinstance(key, str):
            report = CompileReport(self._number, self._shown_shapes(arguments), pytorch=f"all: {key}")
            entry = self._entries[key] = Entry(report, partial(run_in_pytorch, self._module))
            publish(report)
            complain(report, self._options.strict)
            return entry
        point = Point(self._shapes.values(arguments))
        numbers = self._keys.numbers(arguments)
        for held, compilation in self._compilations:
            if held == numbers and compilation.symbolic and compilation.symbolic.covers(arguments, point):
                return self._remember(key, Entry(compilation.report, compilation.run_at(point), compilation))
        if self._attempts < MAX_COMPILATIONS:
            return None
        if len(self._waiting) >= MAX_COUNTED_KEYS:
            self._waiting.clear()
        self._waiting[key] += 1
        if self._waiting[key] >= CALLS_TO_COMPILE:
            del self._waiting[key]
            return None
        reason = f"it has been compiled {MAX_COMPILATIONS} times, so new shapes wait for {CALLS_TO_COMPILE} calls"
        return self._entries.get(reason) or self._entry_without_compiling(reason, arguments)

    def _first_call(self, key: Hashable, arguments: Sequence[Any]) -> Any:
        start = time.perf_counter()
        report = CompileReport(self._number, self._shown_shapes(arguments), calls=1)
        entry = Entry(report, partial(run_in_pytorch, self._module))
        shapes = self._shapes if self._may_be_symbolic(arguments) else None
        numbers = self._keys.numbers(arguments)
        first = FirstCall(self._module, arguments)
        failed = False
        try:
            compilation = first.compile(self._weights, self._keys.scalars, shapes, self._options, report)
            entry = Entry(report, compilation.run_at(compilation.compiled.graph.hints), compilation)
            self._keep(numbers, compilation)
            if compilation.symbolic:
                report.shapes = self._shown_shapes(arguments, symbolic=True)
        except Untraceable as refusal:
            report.pytorch = f"all: {refusal}"
        except Exception as error:
            failed = True
            report.pytorch = f"all: {first_line(error)}"
        release_freed_memory()
        report.compile_s = time.perf_counter() - start
        self._attempts += 1
        self._remember(key, entry)
        publish(report)
        if failed and not self._options.strict:
            warnings.warn(f"costmodel leaves a graph to PyTorch: {report.pytorch.removeprefix('all: ')}", stacklevel=2)
        else:
            complain(report, self._options.strict)
        return first.result

    def _may_be_symbolic(self, arguments: Sequence[Any]) -> bool:
        """A CUDA graph holds one set of shapes, and a trace on fake tensors cannot see where a real one starts."""
        on_cpu = all(argument.is_cpu for argument in arguments if isinstance(argument, torch.Tensor))
        return bool(self._shapes.lowest) and on_cpu and not self._keys.reads_offsets

    def _keep(self, numbers: Hashable, compilation: Compilation) -> None:
        self._compilations.append((numbers, compilation))
        if len(self._compilations) > MAX_COMPILATIONS:
            _, oldest = self._compilations.pop(0)
            for key in [key for key, entry in self._entries.items() if entry.compilation is oldest]:
                del self._entries[key]

    def _remember(self, key: Hashable, entry: Entry) -> Entry:
        self._entries[key] = entry
        if len(self._entries) > MAX_KEYS:
            self._entries.popitem(last=False)
        return entry

    def _shown_shapes(self, arguments: Sequence[Any], symbolic: bool = False) -> str:
        shown = []
        for position, tensor in enumerate(arguments):
            if position not in self._weights and isinstance(tensor, torch.Tensor) and not tensor.is_nested:
                sizes = self._shapes.numbers.get(position, tensor.shape) if symbolic else tensor.shape
                shown.append(str(list(sizes)[: tensor.ndim]))
        return " ".join(shown)


def _weight_positions(module: torch.fx.GraphModule, examples: Sequence[Any]) -> frozenset[int]:
    """Of the parameters and buffers. Mistaking an input for a weight, or the reverse, costs only time."""
    weights = set()
    for position, (node, example) in enumerate(zip(module.graph.find_nodes(op="placeholder"), examples, strict=True)):
        is_buffer = isinstance(example, torch.Tensor) and "_buffers_" in node.name
        if is_buffer or isinstance(example, torch.nn.Parameter):
            weights.add(position)
    return frozenset(weights)


def _is_being_captured(arguments: Sequence[Any]) -> bool:
    devices = {argument.device for argument in arguments if isinstance(argument, torch.Tensor)}
    if torch.cuda.is_initialized():
        devices.add(torch.device("cuda", torch.cuda.current_device()))
    return any(map(is_capturing, devices))
