"""The whole loop on this machine's device, as `make demo` runs it: collect, train and tune."""

import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import geometric_mean

import pandas as pd

from collectors.device import Device, Target
from collectors.job import Job
from collectors.targets import find_targets
from costmodel.backends.registry import backend_of
from costmodel.cli.collect import describe
from costmodel.cli.display import progress_bars, show_table
from costmodel.models.experiments import train
from costmodel.models.interface import CostModel
from costmodel.models.transformer import Transformer
from costmodel.programs import catalog
from costmodel.sampling import SampledTask
from costmodel.search.tuning import tune
from costmodel.tasks.networks import network_tasks
from costmodel.vendor import compare, speed_up

NETWORK = "bert-base"
EPOCHS = 15
TRIALS = 8
ROUNDS = 3  # of timing our kernel and the libraries in turns


def main(runs: Path) -> None:
    start = time.perf_counter()
    target = find_targets()[0]
    runs.mkdir(parents=True, exist_ok=True)
    folder = Path(tempfile.mkdtemp(prefix="demo-", dir=runs))
    layers = sampled_layers(target.device)

    print(f"1. Collecting records of {NETWORK}'s layers on {target.device.name}", flush=True)
    with progress_bars() as progress:
        report = Job(layers, [target], folder / "data", progress=progress).run()
    print(describe(report))

    print("\n2. Training a transformer on them", flush=True)
    model = Transformer(epochs=EPOCHS)
    with progress_bars() as progress:
        train(model, folder / "data", test=[], progress=progress)
    model.save(folder / "model")
    print(model.provenance.note)

    print(f"\n3. Tuning each layer in {TRIALS} trials, and timing it beside the libraries", flush=True)
    table = _tune_and_compare(layers, model, target, folder / "kernels")
    show_table(table)
    print(f"Geometric mean: {geometric_mean(table['speed-up']):.2f} times the speed of the fastest library.")
    print(f"Took {time.perf_counter() - start:.0f} s. The records, the model and the kernels are in {folder}")


def sampled_layers(device: Device) -> list[SampledTask]:
    return [
        SampledTask(task=catalog.on_device(task, device), network=NETWORK, programs=programs)
        for tokens, programs in backend_of(device).task_sizing.demo_programs.items()
        for task in network_tasks(NETWORK, [tokens])
    ]


def _tune_and_compare(layers: Sequence[SampledTask], model: CostModel, target: Target, out: Path) -> pd.DataFrame:
    device_name = backend_of(target.device).target_name(target)
    rows: list[dict[str, object]] = []
    with progress_bars() as progress:
        for layer in layers:
            progress("Layers", len(rows), len(layers))
            result = tune(layer.task, TRIALS, model=model, device=device_name, reuse=False, progress=progress)
            result.save(out / result.task.name)
            times_us = compare(result, target, ROUNDS)
            columns = {f"{name} µs": time_us for name, time_us in times_us.items()}
            rows.append({"layer": result.task.name, **columns, "speed-up": speed_up(times_us)})
        progress("Layers", len(rows), len(layers))
    return pd.DataFrame(rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
