"""A record of what a model was trained on."""

import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from costmodel.data.groups import Group
from costmodel.models.validation import Intervals
from costmodel.programs.catalog import learned_family


@dataclass(frozen=True, kw_only=True)
class Provenance:
    """What a model has seen, so that nothing it was trained on is reported as a test. `model.json` stores it."""

    id: str = ""  # new with each training
    tasks: list[str] = field(default_factory=list)
    sizes: list[list[int]] = field(default_factory=list)  # the distinct `extents` of those tasks
    dtypes: list[str] = field(default_factory=list)
    families: list[str] = field(default_factory=list)
    devices: dict[str, str] = field(default_factory=dict)  # each device's name and its description as JSON
    programs: int = 0
    seed: int = 0
    note: str = ""  # tells the user how the model was trained and validated
    intervals: Intervals = field(default_factory=dict)

    def after(self, groups: Sequence[Group], seed: int, note: str, intervals: Intervals) -> "Provenance":
        """The provenance of a model that has been trained on these groups too."""
        sizes = {tuple(extents) for extents in self.sizes} | {group.task.extents for group in groups}
        families = {learned_family(group.task, schedule.family) for group in groups for schedule in group.schedules}
        return Provenance(
            id=uuid.uuid4().hex,
            tasks=sorted(set(self.tasks) | {group.task.name for group in groups}),
            sizes=sorted(map(list, sizes)),
            dtypes=sorted(set(self.dtypes) | {str(group.task.dtype) for group in groups}),
            families=sorted(set(self.families) | families),
            devices=self.devices | {group.device.name: group.device.json for group in groups},
            programs=self.programs + sum(len(group.schedules) for group in groups),
            seed=seed,
            note=note,
            intervals=intervals,
        )
