"""What an import read, and what it could not."""

from collections import Counter
from dataclasses import dataclass, field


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
        self.problems.append(f"{place} {problem}")
