"""Reads a program kernel by kernel, and adds up the kernels' predicted times.

The plan features describe a chain by its longest kernel alone. Here each kernel is encoded as if it were a program,
is told of the others by the encoder's context, and gets a correction of its own.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor, nn

from costmodel.kernels.plan import Kernel, Plan
from costmodel.models.encoder import Batch, EncoderModule
from costmodel.models.ensemble import Ensemble
from costmodel.models.features import Lowered, PlannedRows, magnitude
from costmodel.models.structure import Arrays

MAX_KERNELS = 6  # of a longer chain the shortest are not read, and get the others' mean correction


@dataclass(frozen=True)
class Kernels:
    """The kernels of some programs. Each program has a slot for each of its kernels, in the order that they run."""

    lowered: Lowered  # with a row for each slot of each program
    shares: np.ndarray  # `[program, slot]`: of the program's estimate, and 0 for an empty slot
    flows: np.ndarray  # `[program, reader, writer]`: the magnitude of the bytes that pass between two slots

    @classmethod
    def of(cls, programs: Lowered) -> "Kernels":
        chains = [_longest_kernels(part) for part in programs.parts]
        slots = max(map(len, chains))
        times_us = np.zeros((programs.count, slots))
        flows = np.zeros((programs.count, slots, slots), np.float32)
        parts = []
        for part, chain in zip(programs.parts, chains, strict=True):
            slot_of = {position: slot for slot, position in enumerate(chain)}
            for slot, kernel in enumerate(chain.values()):
                parts.append(PlannedRows(kernel.family, part.rows * slots + slot, _plan_with_chain_facts(kernel)))
                times_us[part.rows, slot] = kernel.plan.time_us
                for writer in kernel.received_bytes.keys() & slot_of.keys():
                    flows[part.rows, slot, slot_of[writer]] = magnitude(kernel.received_bytes[writer])
        shares = times_us / times_us.sum(1, keepdims=True)
        return cls(replace(programs, count=programs.count * slots, parts=parts), shares.astype(np.float32), flows)

    def arrays(self, encode: Callable[[Lowered], Arrays]) -> Arrays:
        """What `encode` makes of the kernels, with the axes `[program, slot]` first, and the shares and flows."""
        encoded = encode(self.lowered)
        by_slot = {name: array.reshape(*self.shares.shape, *array.shape[1:]) for name, array in encoded.items()}
        return by_slot | {"shares": self.shares, "flows": self.flows}


def has_chains(programs: Lowered) -> bool:
    return any(len(part.plan.kernels) > 1 for part in programs.parts)


def _longest_kernels(part: PlannedRows) -> dict[int, Kernel]:
    """Up to `MAX_KERNELS`, keyed by their positions in the chain. Any other program is a chain of one."""
    kernels = part.plan.kernels or (Kernel(family=part.family, plan=part.plan),)
    longest = sorted(range(len(kernels)), key=lambda position: -kernels[position].rough_cost)[:MAX_KERNELS]
    return {position: kernels[position] for position in sorted(longest)}


def _plan_with_chain_facts(kernel: Kernel) -> Plan:
    """Adds which of its tensors are intermediates. Those are still in the caches, unlike a task's own."""
    facts = {"received": 1 + kernel.received_share, "passes_on": 2 if kernel.passes_on else 1}  # facts are positive
    return replace(kernel.plan, facts=kernel.plan.facts | facts)


class KernelwiseEnsemble(Ensemble):
    """`context` maps the encoder's states of all kernels, and the batch, to states that know of the others."""

    def __init__(self, features: int, encoder: EncoderModule, context: nn.Module, width: int, depth: int) -> None:
        super().__init__(features, encoder, width, depth)
        self.context = context

    def calibrate(self, batch: Batch) -> None:
        super().calibrate(_kernel_rows(batch))

    def hidden(self, batch: Batch) -> Tensor:
        return _weighted_sums(self._kernel_states(batch), batch["shares"])

    def forward(self, batch: Batch) -> Tensor:
        factors = self.head(self._kernel_states(batch)).exp()
        return _weighted_sums(factors, batch["shares"])[..., 0].log()

    def _kernel_states(self, batch: Batch) -> Tensor:
        rows = _kernel_rows(batch)
        return self.members(self.context(self.encoder(rows), batch), rows["features"])


def _kernel_rows(batch: Batch) -> Batch:
    """A row for each slot that has a kernel."""
    present = (batch["shares"] > 0).flatten().nonzero()[:, 0]
    return {name: tensor.flatten(0, 1).index_select(0, present) for name, tensor in batch.items()}


def _weighted_sums(values: Tensor, shares: Tensor) -> Tensor:
    """From `[member, kernel, width]` to `[member, program, width]`."""
    programs, slots = torch.nonzero(shares > 0, as_tuple=True)
    sums = values.new_zeros(len(values), len(shares), values.shape[-1])
    return sums.index_add(1, programs, values * shares[programs, slots, None])
