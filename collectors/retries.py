"""Measures again, a little later, the programs whose timings a passing disturbance has put in doubt."""

from collections.abc import Callable, Generator, Sequence
from contextlib import closing

from collectors.check_data import CheckData
from collectors.collector import Collector
from collectors.measurement import Flag, Measurement
from collectors.program import Program

PAUSES_S = (0, 0.25, 1, 2, 4)  # before each retry. A neighbour's bursts mostly last seconds
TRANSIENT_FLAGS = frozenset({Flag.BUSY, Flag.STALLED})

Results = Generator[tuple[int, Measurement], None, None]  # each with its program's position


def settled(
    collector: Collector, data: CheckData, programs: Sequence[Program], pause: Callable[[float], None]
) -> Results:
    """Yields each program's first measurement that was not disturbed, or else its last.

    `pause` waits so many seconds, and may raise to end the job.
    """
    doubted: dict[int, Measurement] = {}
    per_turn = collector.platform.programs_per_turn

    def measure(positions: list[int]) -> Results:
        for first in range(0, len(positions), per_turn):
            turn = positions[first : first + per_turn]
            with closing(collector.measure(data, [programs[position] for position in turn])) as results:
                for result, position in zip(results, turn, strict=True):
                    doubted.pop(position, None)  # one that is flagged again goes last, so the next scout is another
                    if TRANSIENT_FLAGS.isdisjoint(result.flags):
                        yield position, result
                    else:
                        doubted[position] = result
                        pause(0)  # nothing is yielded, so the job gets its chance to stop here

    yield from measure(list(range(len(programs))))
    for pause_s in PAUSES_S:
        # A device that stays busy gets no more time for pauses than for measuring.
        if not doubted or collector.seconds["pausing"] + pause_s > collector.seconds["measuring"]:
            break
        with collector.phase("pausing"):
            pause(pause_s)
        # One program tests the device first, so that a retry costs little while it is still busy.
        scout, *others = doubted
        yield from measure([scout])
        if scout not in doubted:
            yield from measure(others)
    yield from doubted.items()
