"""The host's time for one call of a tuned kernel, beside PyTorch's own. The kernel is too small to hold the host up."""

import argparse
import runpy
import statistics
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import costmodel
from collectors.platforms import platform_of
from collectors.targets import find_targets
from costmodel.backends.registry import backend_of
from costmodel.cli.display import show_table

TASK = "linear-8x8x8"
ROUNDS = 21


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--calls", type=int, default=300, help="in a round; few enough to fit in the GPU's queue")
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    backend = backend_of(target.device)
    result = costmodel.tune(TASK, 0, device=options.device, model="analytic", reuse=False)
    array = np.ones((8, 8), result.task.dtype)
    tensor = torch.from_numpy(array).to(backend.array_device(target))
    if platform_of(target.device).is_host:
        library = "NumPy"
    else:
        import cupy

        library = "CuPy"
        array = cupy.asarray(array)
    with tempfile.TemporaryDirectory() as folder:
        result.export(folder)
        exported = runpy.run_path(str(Path(folder, "launcher.py")))["kernel"]
        exported(array, array)  # it reads its files at its first call
    calls = {
        "result.kernel, torch tensors": partial(result.kernel, tensor, tensor),
        f"result.kernel, {library} arrays": partial(result.kernel, array, array),
        f"the exported launcher, {library} arrays": partial(exported, array, array),
        "torch.nn.functional.linear": partial(torch.nn.functional.linear, tensor, tensor),
    }
    times_us: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(ROUNDS):
        for name, call in calls.items():
            backend.synchronize()
            times_us[name].append(1e6 * timeit.timeit(call, number=options.calls) / options.calls)
    table = pd.DataFrame({"call": list(calls), "µs": list(map(statistics.median, times_us.values()))})
    show_table(table, f"{result.schedule.family} on {target.device.name}")


if __name__ == "__main__":
    main()
