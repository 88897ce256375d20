"""What the importer needs from each log format. `registry.py` lists the formats that provide it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Protocol

from costmodel.data.logs.device_names import DeviceNames
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row
from costmodel.data.logs.task_names import TaskNames


@dataclass(frozen=True)
class ImportContext:
    """What the formats of one import share."""

    devices: DeviceNames
    tasks: TaskNames
    report: ImportReport


class LogFormat(Protocol):
    """Recognises and reads one tuner's files. Each import makes its own instance."""

    description: str  # as messages call a file of this format

    def __init__(self, context: ImportContext) -> None: ...

    def recognises(self, file: LogFile) -> bool:
        """Whether the file is of this format, going by `file.head`. It must not read the stream."""

    def rows(self, file: LogFile) -> Iterable[Row]:
        """Gives a row for each whole record, and tells the report of the others.

        A row needs `task`, `sizes`, `device`, `device_spec`, `family`, `schedule` and the columns of its outcome.
        """
