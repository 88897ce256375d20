"""What tuning gives back."""

import json
from dataclasses import dataclass, field
from pathlib import Path

from collectors.files import write_text
from collectors.program import Program
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel
from costmodel.programs.errors import TuningError
from costmodel.programs.export import FORMAT, RESULT_FILE, describe, export, source_files
from costmodel.search.database import trial_to_json
from costmodel.search.loop import Trial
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
    uncounted: tuple[str, ...]  # what a replay could not charge to a budget in seconds
    _program: Program | None = field(repr=False)
    _kernel: Kernel | None = field(repr=False)

    @property
    def has_source(self) -> bool:
        return self._program is not None

    @property
    def source(self) -> str:
        """A task that runs as several kernels has their sources one after another."""
        if self._program is None:
            raise TuningError(f"{self.task.name} is known only from records, so it has no source")
        sources = self._program.sources
        titled = (f"// ======== {name} ========\n{s.text}" for s, name in source_files(self._program).items())
        return sources[0].text if len(sources) == 1 else "\n".join(titled)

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
        summary = {
            "format": FORMAT,
            "task": self.task.name,
            "sizes": json.loads(self.task.recorded_sizes or "null"),
            "dtype": self.task.dtype,
            "device": self.device,
            "family": self.schedule.family,
            "schedule": dict(self.schedule),
            "latency_us": self.latency_us,
            "cache": self.cache,
            "replayed": self.replayed,
            "reused": self.reused,
            "uncounted": self.uncounted,
            "trials": len(self.history),
            "history": [trial_to_json(trial) for trial in self.history],
        }
        if self._program:
            summary["family_version"] = catalog.program_id(self.task, self.schedule).family_version
            summary |= describe(self._program, catalog.parameters(self.task))
            for source, name in source_files(self._program).items():
                write_text(Path(folder) / name, source.text)
        write_text(Path(folder) / RESULT_FILE, json.dumps(summary, indent=1) + "\n")

    def export(self, folder: Path | str) -> None:
        """Writes the source and `launcher.py`, which run without costmodel."""
        self.save(folder)
        export(Path(folder), Path(folder))
