"""What tuning gives back."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from collectors.check_data import relative_error
from collectors.device import Device
from collectors.files import typed_path, write_text
from collectors.measurement import CacheMode
from collectors.program import Program
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.programs.callable import Kernel
from costmodel.programs.errors import TuningError
from costmodel.programs.export import (
    FORMAT,
    RESULT_FILE,
    describe,
    disable_unchecked_launcher,
    export,
    require_no_users_files,
    source_files,
)
from costmodel.search.database import SearchRecord, trial_to_json
from costmodel.search.explanation import explain
from costmodel.search.loop import Trial
from costmodel.search.ranking import Predictor, Ranking
from costmodel.search.runners import LiveRunner, Runner
from costmodel.tasks.operators import Task


@dataclass(frozen=True, kw_only=True)
class TuneResult:
    """The fastest correct program that a search found, or the predicted one for a GPU that cannot be measured.

    Attributes:
        task: The task, with its dtype settled.
        device: The name of the device that was measured, replayed or predicted for.
        schedule: The winner, as a mapping of knobs with a `family`.
        latency_us: The winner's time, measured on the device: just now, or earlier if `replayed` or `reused`.
            If `predicted`, it is the model's prediction.
        history: Each trial's `schedule`, `status` and `latency_us`, in order.
        replayed: Whether the times come from records. Such a result has a `source`, but no `kernel`.
        reused: Whether a stored search answered, so that only its winner was checked again.
        predicted: Whether nothing was measured. Such a result has a `source`, but no `kernel` and no `history`.
        predicted_by: The kind of the model that predicted it, such as transformer or analytic; otherwise None.
        cache: The cache mode of the timings: cold or warm.
        uncounted: The costs that a replay's records lack, and that a budget in seconds was therefore not charged.

    Example:
        >>> result = costmodel.tune("softmax-64x1000", trials=8)
        >>> y = result.kernel(x)
        >>> result.export("my_kernel")
    """

    task: Task
    device: str
    schedule: Schedule
    latency_us: float
    history: tuple[Trial, ...] = field(repr=False)
    replayed: bool
    reused: bool
    cache: str
    uncounted: tuple[str, ...]
    _program: Program | None = field(repr=False)
    _kernel: Kernel | None = field(repr=False)
    predicted_by: str | None = None
    _device: Device | None = field(default=None, repr=False)
    _ranking: Ranking | None = field(default=None, repr=False, compare=False)

    @property
    def predicted(self) -> bool:
        return self.predicted_by is not None

    @property
    def origin(self) -> str:
        """Where its times come from, in words."""
        if self.predicted:
            return f"predicted for {self.device} by the {self.predicted_by} model"
        return f"replayed from records of {self.device}" if self.replayed else f"measured on {self.device}"

    @property
    def times_us(self) -> dict[Schedule, float]:
        """The schedules that were measured, or if `predicted` those that were ranked, from the winner on."""
        if self._ranking:
            return dict(zip(self._ranking.schedules, self._ranking.predicted_us.tolist(), strict=True))
        measured = {trial.schedule: trial.latency_us for trial in self.history if trial.latency_us}
        others = sorted(measured.keys() - {self.schedule}, key=lambda schedule: (measured[schedule], str(schedule)))
        return {self.schedule: self.latency_us} | {schedule: measured[schedule] for schedule in others}

    def explain(self, other: Mapping[str, Any] | None = None) -> str:
        """Says why the winner is preferred to another of `times_us`, by default the runner-up.

        `other` is a schedule, or just the knobs in which it should differ, such as `{"bm": 64}`.
        """
        assert self._device is not None
        times_us = self.times_us
        wanted = dict(other or {})
        rivals = [
            schedule
            for schedule in list(times_us)[1:]
            if all(name in schedule and schedule[name] == value for name, value in wanted.items())
        ]
        if not rivals:
            kind = f"with {wanted} " if wanted else ""
            raise TuningError(f"no schedule {kind}but the winner was {'ranked' if self.predicted else 'measured'}")
        pair = {schedule: times_us[schedule] for schedule in (self.schedule, rivals[0])}
        return explain(self.task, self._device, pair, self.origin)

    @property
    def has_source(self) -> bool:
        """False for a task that is known only from another tool's records."""
        return self._program is not None

    @property
    def source(self) -> str:
        """The winner's C or CUDA source. A task that runs as several kernels has them one after another."""
        if self._program is None:
            raise TuningError(f"{self.task.name} is known only from records, so it has no source")
        sources = self._program.sources
        titled = (f"// ======== {name} ========\n{s.text}" for s, name in source_files(self._program).items())
        return sources[0].text if len(sources) == 1 else "\n".join(titled)

    @property
    def kernel(self) -> Kernel:
        """The winner as a function of NumPy, torch or CuPy arrays."""
        if self._kernel is None:
            raise TuningError(
                f"this result was {self.origin}, so no kernel has been checked here; tune with device='auto' to get one"
            )
        return self._kernel

    def save(self, folder: Path | str) -> None:
        """Writes `result.json` and the kernel's source. They replace only an earlier result."""
        folder = typed_path(folder)
        files = source_files(self._program) if self._program else {}
        require_no_users_files(folder, files.values())
        summary = {
            "format": FORMAT,
            "task": self.task.name,
            "sizes": json.loads(self.task.recorded_sizes or "null"),
            "dtype": self.task.dtype,
            "device": self.device,
            "family": self.schedule.family,
            "schedule": dict(self.schedule),
            "latency_us": None if self.predicted else self.latency_us,
            "cache": self.cache,
            "replayed": self.replayed,
            "reused": self.reused,
            "uncounted": self.uncounted,
            "trials": len(self.history),
            "history": [trial_to_json(trial) for trial in self.history],
        }
        if self.predicted:
            summary |= {"predicted_us": self.latency_us, "predicted_by": self.predicted_by}
        if self._program:
            summary["family_version"] = catalog.program_id(self.task, self.schedule).family_version
            summary |= describe(self._program, catalog.parameters(self.task))
            sources = {name: source.text for source, name in files.items()}
            disable_unchecked_launcher(folder, sources)
            for name, text in sources.items():
                write_text(folder / name, text)
        write_text(folder / RESULT_FILE, json.dumps(summary, indent=1) + "\n")

    def export(self, folder: Path | str) -> None:
        """Writes the source and `launcher.py`, which run without costmodel."""
        self.save(folder)
        export(typed_path(folder), typed_path(folder))


def make_result(task: Task, record: SearchRecord, runner: Runner, *, reused: bool) -> TuneResult:
    schedule = record.winner.schedule
    assert record.winner.latency_us is not None
    program = catalog.program(task, schedule, runner.device) if task.is_runnable else None
    return TuneResult(
        task=task,
        device=runner.device.name,
        schedule=schedule,
        latency_us=record.winner.latency_us,
        history=tuple(record.history),
        replayed=runner.replayed,
        reused=reused,
        cache=runner.cache.value,
        uncounted=tuple(sorted(runner.uncounted)),
        _device=runner.device,
        _program=program,
        _kernel=_checked_kernel(task, schedule, program, runner)
        if program and isinstance(runner, LiveRunner)
        else None,
    )


def predicted_result(ranking: Ranking, predictor: Predictor, cache: CacheMode) -> TuneResult:
    schedule = ranking.schedules[0]
    return TuneResult(
        task=predictor.task,
        device=predictor.device.name,
        schedule=schedule,
        latency_us=float(ranking.predicted_us[0]),
        history=(),
        replayed=False,
        reused=False,
        cache=cache.value,
        uncounted=(),
        predicted_by=predictor.load().kind,
        _device=predictor.device,
        _ranking=ranking,
        _program=catalog.program(predictor.task, schedule, predictor.device),
        _kernel=None,
    )


def _checked_kernel(task: Task, schedule: Schedule, program: Program, runner: LiveRunner) -> Kernel:
    """The worker has checked the program. This checks the very callable that the user gets."""
    parameters = catalog.parameters(task)
    data = runner.check_data(task)
    arguments = []
    written = []
    for parameter, buffer in zip(parameters, data.buffers, strict=True):
        if parameter.given:
            array = np.array(buffer.initial) if parameter.written else np.asarray(buffer.initial)
            arguments.append(array.reshape(parameter.shape))
        if parameter.written:
            written.append(buffer)
    with runner.collector.exclusive():
        kernel = Kernel(task.name, parameters, program, runner.collector.target)
        results = kernel(*arguments)
    error = max(map(relative_error, results if isinstance(results, tuple) else [results], written))
    if error > data.tolerance:
        raise TuningError(f"{schedule} passed in the worker, but is off by {error:.3g} when called from here")
    return kernel
