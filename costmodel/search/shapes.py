"""One kernel's timings over the shapes that it has been tuned for, kept between runs, and the search that they lead."""

import json
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from collectors.files import cache_folder, digest, write_text
from costmodel.kernels.schedule import Knob, Schedule
from costmodel.search.strategies.knobs import Hints, KnobSearch, Lesson

FORMAT = 1
FIRST_ATTEMPTS = 32  # however small the budget, how many programs may fail before one works


@dataclass(frozen=True)
class Problem:
    sizes: Mapping[str, Knob]
    blocks: Mapping[Schedule, int]  # each candidate, with the size of its grid
    units: int = 0  # of the device, if known

    def hints(self) -> Hints:
        blocks = np.array(list(self.blocks.values()), float)
        hints = {f"size.{name}": np.full(len(blocks), value) for name, value in self.position().items()}
        hints["blocks"] = np.log2(blocks)
        if self.units:
            hints["fill"] = blocks / (np.ceil(blocks / self.units) * self.units)
            hints["idle"] = np.log2(np.minimum(blocks, self.units))
        return hints

    def position(self) -> dict[str, float]:
        return {
            f"{name}={size}" if isinstance(size, str) else name: 1
            if isinstance(size, str)
            else math.log2(1 + abs(size))
            for name, size in self.sizes.items()
        }

    def distance(self, other: "Problem") -> float:
        mine, theirs = self.position(), other.position()
        return sum(abs(mine.get(name, 0) - theirs.get(name, 0)) for name in mine | theirs)


class ShapeMemory:
    """A file for each search, so that processes never contend. A damaged one is passed over."""

    def __init__(self, key: Any) -> None:
        self._folder = cache_folder() / "shapes" / f"v{FORMAT}" / digest(key)

    def search(
        self, problem: Problem, count: int, measure: Callable[[Schedule], float | None], random: np.random.Generator
    ) -> list[Schedule]:
        """The schedules that it measured. They start with the earlier winner, if this shape has been seen."""
        earlier = sorted(self._recall(), key=lambda found: problem.distance(found[0]))
        lessons = [Lesson(list(other.blocks), times, other.hints()) for other, times in earlier]
        search, measured = KnobSearch(list(problem.blocks), random, problem.hints(), lessons), {}
        winners = [
            min(zip(other.blocks, times, strict=True), key=lambda pair: pair[1] or math.inf)[0]
            for other, times in earlier[:1]
        ]
        batch = [schedule for schedule in winners if schedule in problem.blocks] or search.ask(1)
        while batch:
            measured[batch[0]] = measure(batch[0])
            search.tell(batch, [measured[batch[0]]])
            batch = (
                search.ask(1)
                if len(measured) < (count if any(measured.values()) else max(count, FIRST_ATTEMPTS))
                else []
            )
        entry = {
            "format": FORMAT,
            "sizes": problem.sizes,
            "units": problem.units,
            "trials": [[s.family, dict(s), problem.blocks[s], latency_us] for s, latency_us in measured.items()],
        }
        if measured:
            write_text(self._folder / f"{digest(problem.sizes)}.json", json.dumps(entry))
        return list(measured)

    def _recall(self) -> list[tuple[Problem, list[float | None]]]:
        found = []
        for path in sorted(self._folder.glob("*.json")):
            try:
                entry = json.loads(path.read_bytes())
                blocks = {Schedule.of(family, **knobs): int(size) for family, knobs, size, _ in entry["trials"]}
                times = [time and float(time) for *_, time in entry["trials"]]
                if any(times) and len(times) == len(blocks):
                    found.append((Problem(dict(entry["sizes"]), blocks, int(entry["units"])), times))
            except (OSError, ValueError, KeyError, TypeError):
                continue
        return found
