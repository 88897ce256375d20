"""Turns the tensors that a call leaves into its outputs, and into the new values of the inputs that it changes."""

from collections.abc import Collection, Sequence
from typing import Any

import torch

from costmodel.graphs.graph import Buffer, Graph, SameTensor, View
from costmodel.graphs.steps import Values, flat, getter


class Outputs:
    def __init__(self, graph: Graph, ready: Collection[View] = ()) -> None:
        """The tensors of the `ready` views are allocated in their final form."""
        returned = graph.returned
        self._returned_inputs = [(position, buffer) for position, buffer in graph.inputs.items() if buffer in returned]
        self._shared: set[Buffer] = returned & (graph.folded | graph.constants.keys())
        self._getters = [(output, getter(graph, output), output in ready) for output in graph.results]
        self._copied_back = []
        self._written_in_place = []
        for position, view in graph.updates:
            if view.buffer is graph.inputs[position]:
                self._written_in_place.append(position)
            else:
                self._copied_back.append((position, getter(graph, view)))

    def unshare(self, values: Values) -> None:
        """Copies the outputs that are kept from call to call, since the caller may write to what it gets."""
        for buffer in self._shared:
            values[buffer] = flat(buffer, values[buffer]).clone()

    def __call__(self, values: Values, arguments: Sequence[Any]) -> list[Any]:
        """An output that is a view of an input is a view of the caller's own tensor."""
        for position, buffer in self._returned_inputs:
            values[buffer] = arguments[position]
        outputs: list[Any] = []
        for output, get, is_ready in self._getters:
            if is_ready:
                outputs.append(values[output.buffer])
            elif isinstance(output, SameTensor):
                outputs.append((arguments if output.among == "argument" else outputs)[output.position])
            elif isinstance(output, View):
                # Autograd restricts what may later be done to a view that was made without gradients.
                outputs.append(get(values).detach())
            else:
                outputs.append(get(values))
        for position, get in self._copied_back:
            arguments[position].copy_(get(values))
        if self._written_in_place:
            torch.autograd.graph.increment_version([arguments[position] for position in self._written_in_place])
        return outputs
