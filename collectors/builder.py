"""Builds sources in parallel, each at most once, through the compile cache."""

import hashlib
import json
import os
import platform
import queue
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from collectors import compilers
from collectors.cache import has_process_folder, mark_used, process_folder, trim_cache, warn_unwritable
from collectors.child import Child, ChildDied
from collectors.compiler_notes import usable_versions
from collectors.cpu.describe import cpu_flags
from collectors.errors import DeviceError
from collectors.files import cache_folder, replacing, write_text
from collectors.measurement import BuildReport, Measurement, Status
from collectors.program import Launch, Program, Scratch, Source
from collectors.progress import Progress, silent

START_LIMIT_S = 120  # for a child process to start
MAX_LOG_CHARACTERS = 2000
BINARY_SUFFIX = {"c": "so", "cuda": "cubin"}


@dataclass(frozen=True, slots=True)
class Binary:
    path: str
    entry: str
    report: BuildReport


@dataclass(frozen=True, slots=True)
class Executable:
    """A built program."""

    steps: tuple[tuple[Binary, Launch], ...]

    @property
    def scratch(self) -> list[Scratch]:
        return list(dict.fromkeys(need for _, launch in self.steps for need in launch.scratch))

    @property
    def prepared(self) -> list[Scratch]:
        """The scratch that the steps which run once pass on to the others."""
        made = dict.fromkeys(need for _, launch in self.steps if launch.once for need in launch.scratch)
        used = {need for _, launch in self.steps if not launch.once for need in launch.scratch}
        return [need for need in made if need in used]

    @property
    def report(self) -> BuildReport:
        """The report of its step with the most registers, but with the compile time of all steps."""
        reports = [binary.report for binary in dict.fromkeys(binary for binary, _ in self.steps)]
        fullest = max(reports, key=lambda report: report.registers or 0)
        return replace(fullest, compile_s=round(sum(report.compile_s for report in reports), 3))


Built = Binary | Measurement  # a failed build is the program's whole measurement


def cache_key(source: Source, compiler_version: str) -> str:
    compiler = compilers.command(source.language)
    parts = [source.text, source.options, compiler, compiler_version, platform.machine()]
    if any(option.endswith("=native") for option in (*compiler, *source.options)):
        parts.append(sorted(cpu_flags()))  # the binary may use any of them
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]


class Builder:
    """`limit_s` is the longest that one source may take to compile."""

    def __init__(self, limit_s: float = 60) -> None:
        self.limit_s = limit_s
        self._folder = cache_folder() / "binaries"
        self._known: dict[Source, Built] = {}

    def build(self, sources: Iterable[Source], progress: Progress = silent) -> dict[Source, Built]:
        """Each source's binary, or how its build failed."""
        distinct = list(dict.fromkeys(sources))
        for source in distinct:
            self._look_up(source)
        missing = [source for source in distinct if source not in self._known]
        if missing:
            trim_cache(self._folder.parent)
            self._compile_all(missing, progress)
        return {source: self._known[source] for source in distinct}

    def link(self, programs: Sequence[Program], progress: Progress = silent) -> list[Executable | Measurement]:
        """Builds programs. One with a step that does not build gives that failure."""
        built = self.build((source for program in programs for source in program.sources), progress)
        return [_linked(program, built) for program in programs]

    def require(self, source: Source) -> Binary:
        """Builds a source that has no reason to fail, so that a failure is the machine's."""
        built = self.build([source])[source]
        if isinstance(built, Measurement):
            raise DeviceError(f"the compiler fails on a known good source ({built.status}):\n{built.message}")
        return built

    def _look_up(self, source: Source) -> None:
        """Brings what is known of a source into line with the cache, and marks its entry as used."""
        known = self._known.get(source)
        if isinstance(known, Binary) and not Path(known.path).exists():  # evicted since it was last used
            del self._known[source]
        built = self._known.get(source) or self._cached(source)
        if isinstance(built, Binary):
            self._known[source] = built
            mark_used(Path(built.path))
            mark_used(Path(built.path).with_suffix(".json"))

    def _compile_all(self, sources: list[Source], progress: Progress) -> None:
        for language in {source.language for source in sources}:
            compilers.version(compilers.command(language))  # raises if there is no compiler
        idle: queue.SimpleQueue[Child] = queue.SimpleQueue()
        children: list[Child] = []

        def compile_one(source: Source) -> Built:
            try:
                child = idle.get_nowait()
            except queue.Empty:
                child = Child("collectors.compilers")
                children.append(child)
            built = self._compile(child, source)
            if isinstance(built, Binary):
                idle.put(child)
            else:
                child.close()
            return built

        pool = ThreadPoolExecutor(len(os.sched_getaffinity(0)))
        try:
            outcomes = zip(sources, pool.map(compile_one, sources), strict=True)
            for done, (source, built) in enumerate(outcomes, 1):
                self._known[source] = built
                progress("Compiling", done, len(sources))
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            for child in children:
                child.close()

    def _compile(self, child: Child, source: Source) -> Built:
        child.send(source)
        try:
            child.receive(START_LIMIT_S)
        except (ChildDied, TimeoutError) as error:
            raise DeviceError(f"the compiler's process does not start: {error}") from None
        try:
            compiled: compilers.Compiled = child.receive(self.limit_s)
        except TimeoutError:
            return Measurement(status=Status.BUILD_TIMEOUT, message=f"not built within {self.limit_s:g} s")
        except ChildDied as death:
            if compilers.DISK_FULL in str(death):
                raise DeviceError("no space is left in the temporary folder, which the compiler needs") from None
            return Measurement(status=Status.COMPILE_ERROR, message=f"the compiler {death}")
        report = BuildReport(
            compiler=compilers.version(compilers.command(source.language)),
            compile_s=round(compiled.seconds, 3),
            registers=compiled.reported(r"Used (\d+) registers"),
            spill_bytes=compiled.reported(r"(\d+) bytes spill stores"),
        )
        if compiled.binary is None:
            return Measurement(status=Status.COMPILE_ERROR, message=compiled.log[:MAX_LOG_CHARACTERS], build=report)
        try:
            return _store(self._folder, source, compiled.binary, report)
        except OSError as error:
            warn_unwritable(self._folder, error, "compiled kernels are not kept for later runs")
            return _store(process_folder(), source, compiled.binary, report)

    def _cached(self, source: Source) -> Binary | None:
        folders = [self._folder, process_folder()] if has_process_folder() else [self._folder]
        versions = usable_versions(self._folder, source.language)
        entries = (_load(folder, source, version) for folder in folders for version in versions)
        return next(filter(None, entries), None)


def _linked(program: Program, built: Mapping[Source, Built]) -> Executable | Measurement:
    steps = []
    for step in program.steps:
        binary = built[step.source]
        if isinstance(binary, Measurement):
            return binary
        steps.append((binary, step.launch))
    return Executable(tuple(steps))


def _store(folder: Path, source: Source, binary: bytes, report: BuildReport) -> Binary:
    path = _path(folder, source, report.compiler)
    with replacing(path) as temporary:
        temporary.write_bytes(binary)
    entry = {"sha256": hashlib.sha256(binary).hexdigest(), "report": asdict(report)}
    write_text(path.with_suffix(".json"), json.dumps(entry))
    return Binary(str(path), source.entry, report)


def _load(folder: Path, source: Source, compiler_version: str) -> Binary | None:
    """A damaged entry is a miss."""
    path = _path(folder, source, compiler_version)
    try:
        entry = json.loads(path.with_suffix(".json").read_bytes())
        if entry["sha256"] != hashlib.sha256(path.read_bytes()).hexdigest():
            return None
        return Binary(str(path), source.entry, BuildReport(**entry["report"]))
    except (OSError, ValueError, KeyError, TypeError):
        return None


def _path(folder: Path, source: Source, compiler_version: str) -> Path:
    return folder / f"{cache_key(source, compiler_version)}.{BINARY_SUFFIX[source.language]}"
