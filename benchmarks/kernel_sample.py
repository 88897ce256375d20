"""A sample of a task's programs that needs few compilations, since the same kernels are drawn for every task."""

import zlib
from collections import Counter
from dataclasses import dataclass, replace

from collectors.device import Device
from collectors.records import ProgramId, TaskLabels
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog, chain
from costmodel.sampling import SampledTask

CRC_VALUES = 1 << 32
MIN_THINNED_PROGRAMS = 100  # a smaller family is taken whole
MAX_CHAINS = 32  # each needs several kernels, which few other tasks share


@dataclass(frozen=True, kw_only=True)
class KernelSample(SampledTask):
    """Up to `programs` of each family, at random among a fixed share of its kernels."""

    kernel_share: float = 1.0
    whole_families: tuple[str, ...] = ()  # all of whose kernels may be drawn

    @property
    def labels(self) -> TaskLabels:
        return replace(super().labels, sampling="by-family")

    def sample(self, device: Device) -> list[ProgramId]:
        shuffled = SampledTask(task=self.task, seed=self.seed).sample(device)
        sizes = Counter(program.family for program in shuffled)
        taken: Counter[str] = Counter()
        sample = []
        for program in shuffled:
            family = program.family
            limit = self.programs or sizes[family]
            if taken[family] >= (min(limit, MAX_CHAINS) if family == chain.NAME else limit):
                continue
            if sizes[family] < MIN_THINNED_PROGRAMS or self._has_kernel_of(program):
                taken[family] += 1
                sample.append(program)
        return sample

    def _has_kernel_of(self, program: ProgramId) -> bool:
        if self.kernel_share == 1 or program.family in self.whole_families:
            return True
        kernel = catalog.kernel_of(Schedule.from_json(program.family, program.schedule))
        return zlib.crc32(kernel.json.encode()) < self.kernel_share * CRC_VALUES
