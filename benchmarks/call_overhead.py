"""The host's time around a compiled network's kernels on a CPU, beside the constants that `predict_latency` assumes.

The networks here compute almost nothing, so their time is the host's. A cost is the difference between two of them.
"""

import argparse
import statistics
import time

import pandas as pd
import torch
from torch import nn

import costmodel
from costmodel.backends.cpu.backend import CALL_US
from costmodel.cli.display import show_table

WIDTH = 8
LAYERS = 50  # about as many as a large network has, each of which adds to torch.compile's guards
EVICTING_BYTES = 128 << 20
# Without passes nothing is fused, so each operator is a kernel of its own.
OPTIONS = {"passes": "none", "compare": False, "freezing": True}


def one_kernel(x):
    return x.softmax(-1)


def many_kernels(x):
    for _ in range(LAYERS):
        x = x.softmax(-1)
    return x


def kernel_and_library_call(x):
    return torch.special.i0(x.softmax(-1))


def compiled(network, x, kernels):
    """The network, after a check that it has as many of our kernels as the differences assume."""
    function = torch.compile(network, backend="costmodel", options=OPTIONS)
    function(x)
    built = costmodel.compile_summary(clear=True)["kernels"].sum()
    if built != kernels:
        raise SystemExit(f"{network} has {built} of our kernels, and this benchmark needs {kernels}")
    return function


def median_times_us(functions, x, rounds, before_call):
    times_us = {name: [] for name in functions}
    for _ in range(rounds):
        for name, function in functions.items():
            function(x)
            before_call()
            start = time.perf_counter()
            function(x)
            times_us[name].append(1e6 * (time.perf_counter() - start))
    return {name: statistics.median(times) for name, times in times_us.items()}


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=101)
    rounds = parser.parse_args().rounds
    x = torch.randn(WIDTH, WIDTH)
    layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(LAYERS)))
    functions = {
        "one": compiled(one_kernel, x, 1),
        "many": compiled(many_kernels, x, LAYERS),
        "library": compiled(kernel_and_library_call, x, 1),
        "layers": compiled(layers, x, LAYERS),
    }
    ballast = torch.zeros(EVICTING_BYTES, dtype=torch.uint8)
    small = median_times_us(functions, x, rounds, lambda: None)
    large = median_times_us(functions, x, rounds, lambda: ballast.add_(1))

    # A small network is one kernel with warm caches. A large one has many layers, and evicts the interpreter.
    kernel_us = [(times["many"] - times["one"]) / (LAYERS - 1) for times in (small, large)]
    measured = {
        "overhead": [small["one"] - kernel_us[0], large["layers"] - LAYERS * kernel_us[1]],
        "model": kernel_us,
        "roofline": [times["library"] - times["one"] for times in (small, large)],
    }
    meanings = {"overhead": "the call itself", "model": "each kernel of ours", "roofline": "each call into PyTorch"}
    rows = [(source, meanings[source], *measured[source], *CALL_US[source]) for source in measured]
    columns = ["source", "cost of", "small network", "large network", "assumed small", "assumed large"]
    show_table(pd.DataFrame(rows, columns=columns), "Microseconds on the host")


if __name__ == "__main__":
    main()
