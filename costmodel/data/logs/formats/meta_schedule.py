"""The JSON databases of TVM's MetaSchedule: a file of workloads, and a file of records that refer to them by number."""

import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any

from collectors.measurement import Status
from costmodel.data.logs.archives import files_around
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.formats.tvm import ARCH_OPTIONS, HINT_OPTIONS, TaskColumns, timed_columns
from costmodel.data.logs.json_lines import line_rows, numbered_lines, opening_lines, parse_line
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.rows import Row, canonical, failure_columns

FAILURE_COST_S = 1e10
DATABASE_NAME_DIGITS = 8
# A workload's line has TVM's structural hash of it, and then its module in base64, which we have no need to decode.
WORKLOAD_START = re.compile(rb'\[\s*"([\w-]{1,64})"\s*,\s*"')
ROLE_WORDS = re.compile(r"tuning|records?|workloads?|[\W_]", re.IGNORECASE)  # in which a pair's names may differ


class MetaScheduleFormat:
    description = "MetaSchedule database"

    def __init__(self, context: ImportContext) -> None:
        self._context = context
        self._surveys: dict[Path, _Survey] = {}

    def recognises(self, file: LogFile) -> bool:
        return _holds_records(file) or _holds_workloads(file)

    def rows(self, file: LogFile) -> Iterator[Row]:
        if not _holds_records(file):
            return
        reader = _RecordReader(TaskColumns(file, self._context.devices), self._workload_hashes(file))
        yield from line_rows(file, reader.row, self._context.report)
        if reader.lacks_workloads:
            self._context.report.note(
                f"the workloads of {file.place} are in no file beside it, so its tasks join no other database's"
            )

    def _workload_hashes(self, records: LogFile) -> dict[int, str]:
        surveyed = records.disk_path if records.archive else records.disk_path.parent
        if surveyed not in self._surveys:
            self._surveys[surveyed] = _Survey.of(files_around(records))
        return self._surveys[surveyed].hashes_for(records.location)


@dataclass
class _Survey:
    """The halves of the databases in a folder or archive. They take a pass of their own, as either may come first."""

    record_files: list[PurePosixPath] = field(default_factory=list)
    hashes_by_file: dict[PurePosixPath, dict[int, str]] = field(default_factory=dict)

    @classmethod
    def of(cls, files: Iterator[LogFile]) -> "_Survey":
        survey = cls()
        for file in files:
            if _holds_records(file):
                survey.record_files.append(file.location)
            elif _holds_workloads(file):
                starts = (WORKLOAD_START.match(line) for _, line in numbered_lines(file.stream))
                hashes = {number: start[1].decode() for number, start in enumerate(starts) if start}
                survey.hashes_by_file[file.location] = hashes
        return survey

    def hashes_for(self, records: PurePosixPath) -> dict[int, str]:
        """Returns the hash of each workload, by number. They are in the file of the matching name, or the only one."""
        beside = [path for path in self.hashes_by_file if path.parent == records.parent]
        matching = [path for path in beside if ROLE_WORDS.sub("", path.name) == ROLE_WORDS.sub("", records.name)]
        rivals = [path for path in self.record_files if path.parent == records.parent and path != records]
        if len(matching) == 1:
            return self.hashes_by_file[matching[0]]
        if len(beside) == 1 and not rivals:
            return self.hashes_by_file[beside[0]]
        return {}


class _RecordReader:
    """Reads the lines of one file of records."""

    def __init__(self, tasks: TaskColumns, workload_hashes: dict[int, str]) -> None:
        self._tasks = tasks
        self._workload_hashes = workload_hashes
        self._database_name = ""
        self.lacks_workloads = False

    def row(self, line: bytes) -> Row:
        record = parse_line(line)
        if not _is_record(record):
            raise ValueError("the line holds no record")
        if not self._database_name:
            # A database only grows, so its first record names it wherever it is copied.
            self._database_name = hashlib.sha256(line).hexdigest()[:DATABASE_NAME_DIGITS]
        workload, (trace, costs_s, target, arguments) = record
        instructions, decisions = trace
        failed = not costs_s or min(map(float, costs_s)) >= FAILURE_COST_S
        # Shapes alone do not tell operators apart, so the key starts with the workload's name.
        key = canonical([self._workload_name(workload), *(arguments or [])])
        return {
            **(failure_columns(Status.FAILED) if failed else timed_columns(costs_s)),
            "schedule": canonical([instructions, decisions]),
            **self._tasks.of("metaschedule", key, _target_text(target, instructions)),
        }

    def _workload_name(self, number: int) -> str:
        if number in self._workload_hashes:
            return f"workload-{self._workload_hashes[number]}"
        self.lacks_workloads = True
        return f"{self._database_name}-{number}"


def _holds_records(file: LogFile) -> bool:
    return any(_is_record(parse_line(line)) for line in opening_lines(file))


def _holds_workloads(file: LogFile) -> bool:
    return any(WORKLOAD_START.match(line) for line in opening_lines(file))


def _is_record(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and isinstance(value[0], int) and isinstance(value[1], list)


def _target_text(target: dict[str, Any] | None, instructions: list[Any]) -> str:
    """Spells a target as TVM's other logs do. A record may have none, and then only a GPU's binds threads."""
    if target is None:
        binds_threads = any(instruction[0] == "Bind" for instruction in instructions)
        return "unknown -keys=gpu" if binds_threads else "unknown -keys=cpu"
    words = [target["kind"], f"-keys={','.join(target.get('keys', []))}"]
    words += [f"-{name}={target[name]}" for name in (*ARCH_OPTIONS, *HINT_OPTIONS) if target.get(name)]
    return " ".join(words)
