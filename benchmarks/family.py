"""One kernel family beside all the others: the best of the model's favourites on each side, timed in turns."""

import argparse
import sys
from collections.abc import Sequence
from dataclasses import replace
from statistics import geometric_mean

import pandas as pd

import costmodel
from collectors.check_data import CheckData
from collectors.collector import Collector
from collectors.measurement import Status, pooled
from collectors.program import Program
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars, show_table
from costmodel.programs import catalog
from costmodel.search.ranking import rank

TASKS = (
    "linear-8x2048x1536",
    "linear-128x768x3072",
    "linear-1024x2304x768",
    "linear-1576x3072x1024",
    "conv2d-b1-28x28x128-o128-f3s1",
    "conv2d-b16-14x14x256-o1024-f1s1",
)
ROUNDS = 5


def fastest(collector: Collector, data: CheckData, programs: Sequence[Program]) -> tuple[Program, list[str]]:
    """With the message of each program that failed."""
    results = list(collector.measure(data, programs))
    sound = [(result.latency_us, program) for result, program in zip(results, programs, strict=True) if result.runs_us]
    failures = [f"{result.status}: {result.message}" for result in results if result.status is not Status.OK]
    if not sound:
        sys.exit(f"no program works; for instance, {failures[0]}")
    return min(sound, key=lambda pair: pair[0])[1], failures


def with_plain_launches(program: Program) -> Program:
    return Program(tuple(replace(step, launch=replace(step.launch, dependent=False)) for step in program.steps))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", required=True)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--tasks", nargs="+", default=TASKS)
    parser.add_argument("--programs", type=int, default=24, help="of each side")
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    rows = []
    failures = []
    with Collector(target) as collector, progress_bars() as progress:
        for name in options.tasks:
            task = catalog.on_device(costmodel.task(name), target.device)
            ranked = rank(task, target.device).schedules
            sides = {
                options.family: [schedule for schedule in ranked if schedule.family == options.family],
                "others": [schedule for schedule in ranked if schedule.family != options.family],
            }
            if not all(sides.values()):
                print(f"{name} is left out: on {target.device.name} it lacks {options.family} or any other family")
                continue
            data = catalog.check_data(task, target.device)
            best = {}
            for side, schedules in sides.items():
                programs = [catalog.program(task, s, target.device) for s in schedules[: options.programs]]
                best[side], failed = fastest(collector, data, programs)
                failures += failed
            best["without dependent launch"] = with_plain_launches(best[options.family])
            results = list(collector.measure(data, list(best.values()) * ROUNDS))
            times_us = {side: pooled(results[index :: len(best)]).latency_us for index, side in enumerate(best)}
            rows.append({"task": name, **times_us})
            progress("Tasks", len(rows), len(options.tasks))
    if rows:
        table = pd.DataFrame(rows)
        show_table(table, f"Microseconds on {target.device.name}")
        for side in (options.family, "without dependent launch"):
            print(f"{side}: {geometric_mean(table['others'] / table[side]):.3f} times the speed of the others")
    if failures:
        sys.exit(f"{len(failures)} programs failed; for instance, {failures[0]}")


if __name__ == "__main__":
    main()
