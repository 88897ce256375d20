"""What tuning gives back."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from collectors.files import write_text
from collectors.program import Program
from costmodel.kernels import catalog
from costmodel.kernels.callable import Kernel
from costmodel.kernels.schedule import Schedule
from costmodel.search.kept import FORMAT, trial_to_json
from costmodel.search.loop import Trial, TuningError
from costmodel.tasks.operators import Task


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    task: Task
    device: str
    schedule: Schedule
    latency_us: float  # measured on the device: just now, or earlier if `replayed` or `reused`
    history: tuple[Trial, ...] = field(repr=False)
    replayed: bool
    reused: bool  # a kept search answered, and only its winner was checked again
    cache: str
    _program: Program = field(repr=False)
    _kernel: Kernel | None = field(repr=False)

    @property
    def source(self) -> str:
        return self._program.source.text

    @property
    def kernel(self) -> Kernel:
        if self._kernel is None:
            raise TuningError(
                f"this result was replayed from records of {self.device}, so no kernel has been checked here; "
                "tune with device='auto' to get one"
            )
        return self._kernel

    def save(self, folder: Path | str) -> None:
        """Writes `result.json` and the kernel's source."""
        source_file = "kernel.c" if self._program.source.language == "c" else "kernel.cu"
        summary = {
            "format": FORMAT,
            "task": self.task.name,
            "dtype": self.task.dtype,
            "device": self.device,
            "family": self.schedule.family,
            "family_version": catalog.program_id(self.task, self.schedule).family_version,
            "schedule": dict(self.schedule),
            "latency_us": self.latency_us,
            "cache": self.cache,
            "replayed": self.replayed,
            "reused": self.reused,
            "source": source_file,
            "options": self._program.source.options,
            "trials": len(self.history),
            "history": [trial_to_json(trial) for trial in self.history],
        }
        write_text(Path(folder) / source_file, self.source)
        write_text(Path(folder) / "result.json", json.dumps(summary, indent=1) + "\n")
