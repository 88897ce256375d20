"""The layouts in which this process's graphs have packed their weights.

A later graph of the same network prefers those layouts, so that the two can share the packed bytes.
"""

from collections.abc import Hashable, Mapping
from weakref import WeakValueDictionary

from costmodel.graphs.built import BuiltKernel, TaskVersions
from costmodel.graphs.graph import Buffer, Graph, KernelNode
from costmodel.tasks.symbols import hint

Kernels = Mapping[KernelNode, BuiltKernel]

_packers: WeakValueDictionary[Hashable, TaskVersions] = WeakValueDictionary()


def note_layouts(graph: Graph, kernels: Kernels) -> None:
    for key, programs in _by_weight(graph, kernels).items():
        if programs.layout:
            _packers.setdefault(key, programs)


def layouts_in_use(graph: Graph, kernels: Kernels) -> dict[TaskVersions, Hashable]:
    packers = {programs: _packers.get(key) for key, programs in _by_weight(graph, kernels).items()}
    return {programs: packer.layout for programs, packer in packers.items() if packer}


def _by_weight(graph: Graph, kernels: Kernels) -> dict[Hashable, TaskVersions]:
    """Each task that has frozen inputs, by the shape of the largest and the address of the weight that it comes from.

    An address may be reused. That only makes a graph prefer a layout in vain.
    """
    addresses = {graph.inputs[position]: address for position, address in graph.weights.addresses}
    writers = graph.writers()
    found: dict[Hashable, TaskVersions] = {}
    for kernel in kernels.values():
        frozen = [kernel.inputs[position] for position in kernel.programs.task.frozen]
        if not frozen:
            continue
        source = largest = _largest(frozen)
        while source in writers and writers[source].reads:
            source = _largest(writers[source].reads)
        if source in addresses:
            found[largest.shape, addresses[source]] = kernel.programs
    return found


def _largest(buffers: list[Buffer]) -> Buffer:
    return max(buffers, key=lambda buffer: hint(buffer.size))
