"""A whole network as a folder that runs without costmodel, PyTorch or a compiler."""

import hashlib
import inspect
import json
import os
from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import torch
from torch.utils._pytree import tree_flatten_with_path, tree_leaves, tree_map_only

from collectors.builder import Binary, Builder
from collectors.files import replacing, typed_path, write_text
from collectors.program import Source, Value
from collectors.progress import Progress, silent
from costmodel.backends.cpu import network_loader
from costmodel.backends.cpu.network_library import kernel_name, link_network
from costmodel.graphs.built import BuiltGraph
from costmodel.graphs.call_table import WORD_BYTES
from costmodel.graphs.cpu_execution import CpuExecution
from costmodel.graphs.graph import Buffer, View
from costmodel.graphs.module_calls import CompiledModule, GraphCall
from costmodel.graphs.modules import as_tuple, evaluating
from costmodel.graphs.options import checked_options
from costmodel.graphs.routines.interface import FAULT
from costmodel.graphs.routines.registry import routine_calls
from costmodel.graphs.steps import flat
from costmodel.graphs.tracing import first_line
from costmodel.programs import catalog
from costmodel.programs.errors import TuningError
from costmodel.tasks.dtypes import dtype_name
from costmodel.tasks.errors import TaskError

FORMAT = 1
DESCRIPTION_FILE = "network.json"
LIBRARY_FILE = "network.so"
WEIGHTS_FILE = "weights.bin"
LOADER_FILE = "loader.py"
FILES = (DESCRIPTION_FILE, LIBRARY_FILE, WEIGHTS_FILE, LOADER_FILE)

Named = list[tuple[str, torch.Tensor]]


def export_network(
    module: torch.nn.Module,
    inputs: Any,
    folder: str | os.PathLike[str],
    keywords: Mapping[str, Any] | None = None,
    *,
    options: Mapping[str, Any] | None = None,
    progress: Progress = silent,
) -> Path:
    """Writes a module on the CPU, in eval mode, as a shared library, its weights and `loader.py`.

    The library takes inputs of the examples' shapes and dtypes, and uses as many threads as PyTorch now does. Its
    kernels are those that torch.compile would run with `freezing`, so they include what `tune` has found.

    Args:
        inputs: The one example input, or a tuple of them. Those that are not tensors are compiled in.
        folder: Where to write. It is returned.
        keywords: The keyword inputs.
        options: The backend's, as torch.compile takes them.
        progress: Is called with what is being done, how much of it is done, and how much there is.

    Raises:
        TaskError: If the library cannot hold an operator, which the message then names.

    Example:
        >>> costmodel.export_network(model, (x,), "runs/shipped")
    """
    path = typed_path(folder)
    _refuse_to_replace_other_files(path)
    NetworkExport(module, inputs, keywords, options).write(path, progress)
    return path


def export_options(options: Mapping[str, Any] | None) -> dict[str, Any]:
    """The weights of a library never change, and it cannot call PyTorch."""
    return {**(options or {}), "freezing": True, "compare": False}


def holds_network(folder: Path) -> bool:
    """Whether an earlier `export_network` wrote to the folder."""
    try:
        return bool(json.loads((folder / DESCRIPTION_FILE).read_bytes())["library"] == LIBRARY_FILE)
    except (OSError, ValueError, KeyError, TypeError):
        return False


def _refuse_to_replace_other_files(folder: Path) -> None:
    """Raises if exporting there would replace anything but an earlier export."""
    if holds_network(folder):
        return
    for name in FILES:
        if (folder / name).exists():
            raise TuningError(f"{folder / name} is from no exported network, and would be lost; choose another folder")


class NetworkExport:
    """A module that is compiled to one graph, all of whose nodes are ours."""

    def __init__(
        self,
        module: torch.nn.Module,
        inputs: Any,
        keywords: Mapping[str, Any] | None,
        options: Mapping[str, Any] | None,
    ) -> None:
        self._name = type(module).__name__
        inputs, keywords = tree_map_only(torch.Tensor, _dense_copy, (as_tuple(inputs), dict(keywords or {})))

        with evaluating(module):
            try:
                self._inputs = _named_tensors(inspect.signature(module.forward).bind(*inputs, **keywords).arguments)
                expected = _named_tensors({"output": module(*inputs, **keywords)})
            except Exception as error:
                raise self._refusal(f"it does not run on these inputs ({first_line(error)})") from error
            held = [*(tensor for _, tensor in self._inputs), *module.parameters(), *module.buffers()]
            dense = _with_dense_outputs(module, _need_copies([tensor for _, tensor in expected], held))
            compiled = CompiledModule(dense, checked_options(export_options(options)), fullgraph=True)
            try:
                outputs = compiled(*inputs, **keywords)
            except Exception as error:
                raise self._refusal(f"it is not one graph of tensor operators ({first_line(error)})") from error
        if len(compiled.calls) != 1 or not outputs:
            raise self._refusal("it computes no tensor")
        (self._call,) = compiled.calls
        self._outputs = [(name, output) for (name, _), output in zip(expected, outputs, strict=True)]
        self._execution = self._whole_execution(self._call)

    def write(self, folder: Path, progress: Progress = silent) -> None:
        shaped = self._execution.at_hints
        table = shaped.loaded.table
        sources = _sources(self._execution.built)
        kernels = [key for key in table.places if isinstance(key, Binary)]
        places = {FAULT: "&fault", **self._boundary_places()}
        places |= {binary: kernel_name(number) for number, binary in enumerate(kernels)}
        for key, place in table.places.items():
            offset = int(shaped.layout.offsets[place])
            if table.in_arena[place]:
                places[key] = f"arena + {offset}"
            elif isinstance(key, Value):
                places[key] = f"CONSTANTS + {offset // WORD_BYTES}"

        with replacing(folder / WEIGHTS_FILE) as weights_path, replacing(folder / LIBRARY_FILE) as library_path:
            with weights_path.open("wb") as file:
                places |= self._write_weights([key for key in table.places if key not in places], file)
            library = link_network(
                [sources[binary] for binary in kernels],
                table.words.tolist(),
                [places[key] for key in table.places],
                shaped.layout.constants.view(np.uint64).tolist(),
                progress,
            )
            library_path.write_bytes(library)
            about = {
                "format": FORMAT,
                "module": self._name,
                "device": self._execution.built.target.device.name,
                "library": LIBRARY_FILE,
                "weights": WEIGHTS_FILE,
                "arena_bytes": shaped.layout.arena_bytes,
                "inputs": _described(self._inputs),
                "outputs": _described(self._outputs),
                "sha256": {LIBRARY_FILE: _sha256(library_path), WEIGHTS_FILE: _sha256(weights_path)},
            }
            write_text(folder / DESCRIPTION_FILE, json.dumps(about, indent=1))
        write_text(folder / LOADER_FILE, Path(network_loader.__file__).read_text(encoding="utf-8"))

    def _whole_execution(self, call: GraphCall) -> CpuExecution:
        assert call.entry
        if call.entry.compilation is None:
            raise self._refusal(call.entry.report.pytorch.removeprefix("all: "))
        execution = call.entry.compilation.compiled.execution
        if not isinstance(execution, CpuExecution):
            raise self._refusal("only a network on the CPU can be")
        graph = execution.built.graph
        lacking = {node.label: node.module for node in graph.call_nodes if node not in execution.ours}
        if lacking:
            listed = ", ".join(f"{label} (in {module})" if module else label for label, module in lacking.items())
            raise self._refusal(f"the library cannot hold {listed}")
        if graph.updated:
            raise self._refusal("it writes to its inputs or its buffers")
        if not graph.returned.isdisjoint(graph.folded):
            raise self._refusal("one of its outputs depends on no input")
        return execution

    def _boundary_places(self) -> dict[Hashable, str]:
        graph = self._execution.built.graph
        inputs = {id(tensor): number for number, (_, tensor) in enumerate(self._inputs)}
        places: dict[Hashable, str] = {}
        for position, buffer in graph.inputs.items():
            if (number := inputs.get(id(self._call.arguments[position]))) is not None:
                places[buffer] = f"inputs[{number}]"
        outputs = {id(tensor): number for number, (_, tensor) in enumerate(self._outputs)}
        for view, tensor in zip(graph.results, tree_leaves(self._call.result), strict=True):
            if not isinstance(view, View) or id(tensor) not in outputs:
                raise self._refusal("it keeps a tensor that it computes, apart from returning it")
            places[view.buffer] = f"outputs[{outputs[id(tensor)]}]"
        return places

    def _write_weights(self, keys: Sequence[Hashable], file: BinaryIO) -> dict[Hashable, str]:
        """Writes each tensor once, and on a cache line."""
        graph = self._execution.built.graph
        arguments = self._call.arguments
        tensors: dict[Any, torch.Tensor] = {buffer: arguments[position] for position, buffer in graph.inputs.items()}
        tensors |= graph.constants
        with torch.no_grad():
            tensors |= self._execution.binding(arguments).values
        offsets: dict[tuple[int, int], int] = {}
        places = {}
        for key in keys:
            tensor = flat(key, tensors[key].detach()) if isinstance(key, Buffer) else tensors[key]
            span = tensor.data_ptr(), tensor.nbytes
            if span not in offsets:
                offsets[span] = file.tell()
                file.write(tensor.view(torch.uint8).numpy().data)
                file.write(bytes(-file.tell() % network_loader.LINE_BYTES))
            places[key] = f"weights + {offsets[span]}"
        file.write(bytes(network_loader.LINE_BYTES))  # an empty file cannot be mapped
        return places

    def _refusal(self, cause: str) -> TaskError:
        return TaskError(f"{self._name} cannot be exported: {cause}")


def _sources(built: BuiltGraph) -> dict[Binary, Source]:
    device = built.target.device
    tasks = {kernel.programs for kernel in built.kernels.values()}
    programs = [catalog.program(found.task, found.versions[0].schedule, device) for found in tasks]
    programs += [call.program for call in routine_calls(built.graph, device).values()]
    builder = Builder()
    return {builder.require(source): source for source in {part for program in programs for part in program.sources}}


def _need_copies(outputs: Sequence[torch.Tensor], held: Sequence[torch.Tensor]) -> list[bool]:
    """The library writes each output to the caller's memory, so it must be dense and have its storage to itself."""
    holders = Counter(tensor.untyped_storage()._cdata for tensor in (*outputs, *held))
    return [
        not output.is_contiguous()
        or output.nbytes != output.untyped_storage().nbytes()
        or holders[output.untyped_storage()._cdata] > 1
        for output in outputs
    ]


def _with_dense_outputs(module: torch.nn.Module, copied: Sequence[bool]) -> Callable[..., list[torch.Tensor]]:
    def forward(*inputs: Any, **keywords: Any) -> list[torch.Tensor]:
        outputs = [leaf for leaf in tree_leaves(module(*inputs, **keywords)) if isinstance(leaf, torch.Tensor)]
        return [_dense_copy(output) if copies else output for output, copies in zip(outputs, copied, strict=True)]

    return forward


def _dense_copy(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _named_tensors(arguments: Mapping[str, Any]) -> Named:
    """Each tensor, under its field's name, or else under that of what holds it and its position there."""
    named = []
    for path, leaf in tree_flatten_with_path(dict(arguments))[0]:
        name = ""
        for part in path:
            name = f"{name}{part.idx}" if hasattr(part, "idx") else str(getattr(part, "key", part)).lstrip(".")
        if isinstance(leaf, torch.Tensor):
            named.append((name, leaf))
    names = [name for name, _ in named]
    return [(f"{name}_{at}" if names.count(name) > 1 else name, leaf) for at, (name, leaf) in enumerate(named)]


def _described(tensors: Named) -> list[dict[str, Any]]:
    return [{"name": name, "dtype": dtype_name(tensor.dtype), "shape": tensor.shape} for name, tensor in tensors]


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
