"""The whole loop on this machine's device, as `make demo` runs it."""

import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from collectors.collector import Collector
from collectors.job import Job
from collectors.targets import find_targets
from costmodel.cli.collect import describe
from costmodel.cli.display import progress_bars, show_table
from costmodel.models.experiments import train
from costmodel.models.transformer import Transformer
from costmodel.programs import catalog
from costmodel.sampling import SampledTask
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.runners import LiveRunner
from costmodel.search.tuner import Tuner
from costmodel.tasks.networks import network_tasks
from costmodel.vendor import compare, speed_up

NETWORK = "bert-base"
# For each number of tokens, the programs to collect. Sized for three minutes on two cores.
PROGRAMS = {"cpu": {128: 80, 1024: 12}, "cuda": {128: 48, 1024: 48}}
TRIALS = 8
ROUNDS = 3


def main(runs: Path) -> None:
    start, target = time.perf_counter(), find_targets()[0]
    runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir=runs))
    assignments = [
        SampledTask(task=catalog.on_device(task, target.device), network=NETWORK, programs=programs)
        for tokens, programs in PROGRAMS[target.device.kind].items()
        for task in network_tasks(NETWORK, [tokens])
    ]
    print(f"1. Collecting records of {NETWORK}'s layers on {target.device.name}", flush=True)
    with progress_bars() as progress:
        report = Job(assignments, [target], folder / "data", progress=progress).run()

    print(f"{describe(report)}\n\n2. Training a transformer on them", flush=True)
    model = Transformer(epochs=15)
    with progress_bars() as progress:
        train(model, folder / "data", test=[], progress=progress)
    model.save(folder / "model")

    print(
        f"{model.provenance.note}\n\n3. Tuning each layer in {TRIALS} trials, and timing it beside the libraries",
        flush=True,
    )
    rows: list[dict[str, object]] = []
    with Collector(target) as collector, progress_bars() as progress:
        for assignment in assignments:
            progress("Layers", len(rows), len(assignments))
            result = Tuner(Budget(TRIALS), SearchConfig(model=model), reuse=False).tune(
                assignment.task, LiveRunner(collector), progress
            )
            result.save(folder / "kernels" / result.task.name)
            times = compare(result, target, ROUNDS)
            rows.append(
                {
                    "layer": result.task.name,
                    **{f"{name} µs": us for name, us in times.items()},
                    "speed-up": speed_up(times),
                }
            )
        progress("Layers", len(rows), len(assignments))
    show_table(pd.DataFrame(rows))
    print(
        f"Geometric mean: {geometric_mean(pd.DataFrame(rows)['speed-up']):.2f} times the speed of the fastest library."
    )
    print(f"Took {time.perf_counter() - start:.0f} s. The records, the model and the kernels are in {folder}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
