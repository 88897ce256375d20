"""What an import read, and what it could not."""

from collections import Counter
from dataclasses import dataclass, field

from costmodel.data.logs.log_file import printable

MAX_CHARACTERS = 300


@dataclass
class ImportReport:
    statuses: Counter[str] = field(default_factory=Counter)  # of the records that were read
    unsupported: Counter[str] = field(default_factory=Counter)  # records that were left out, by format and version
    problems: list[str] = field(default_factory=list)  # torn tails and other damage, each with its position
    notes: list[str] = field(default_factory=list)  # names that the user may not expect
    passed_over: list[str] = field(default_factory=list)  # files that are no logs
    made_up_devices: set[str] = field(default_factory=set)
    rows_in_dataset: int = 0

    def complain(self, place: str, problem: str) -> None:
        """Records a problem with a file, worded to follow its name."""
        self.problems.append(f"{_brief(place)} {_brief(problem)}")

    def note(self, message: str) -> None:
        self.notes.append(_brief(message))

    def count_unsupported(self, version: str) -> None:
        self.unsupported[_brief(version)] += 1


def _brief(text: str) -> str:
    """Makes text fit to show. Messages quote names from logs, which may be of any length and hold anything."""
    text = printable(text)
    if len(text) <= MAX_CHARACTERS:
        return text
    return f"{text[: MAX_CHARACTERS // 2]}...{text[-MAX_CHARACTERS // 2 :]}"
