"""Ten fused expressions beside eager PyTorch and torch.compile."""

import argparse
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import NamedTuple

import pandas as pd
import torch
from torch.nn import functional

import costmodel
from collectors.device import Target
from collectors.targets import find_targets
from costmodel.backends.registry import backend_of
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.plots import plot_speed_ups
from costmodel.tasks.operators import Operator
from costmodel.vendor import OURS, in_turns

ROWS = {"cpu": 256, "cuda": 4096}  # of the GEMMs, by the kind of device
ROWS_PER_IMAGE = 256
TALL_FACTOR = 8  # a memory-bound task has so many times the rows
COPY_CALLS = 10  # in one timing
COPY_REPEATS = 5  # timings in one turn


class Composite(NamedTuple):
    task: Operator
    eager: Callable[..., torch.Tensor]
    memory_bound: bool = False


def conv(x: torch.Tensor, w: torch.Tensor, groups: int = 1) -> torch.Tensor:
    """From NHWC to NCHW."""
    return functional.conv2d(x.permute(0, 3, 1, 2), w, padding=1, groups=groups)


def batch_norm(y: torch.Tensor, *statistics: torch.Tensor) -> torch.Tensor:
    """From NCHW to NHWC."""
    return functional.batch_norm(y, *statistics).permute(0, 2, 3, 1)


def statistics(channels: int) -> dict[str, tuple[int]]:
    """The shapes of a batch norm's mean, variance, scale and shift."""
    return dict.fromkeys(("m", "v", "g", "h"), (channels,))


def composites(rows: int) -> dict[str, Composite]:
    tall = TALL_FACTOR * rows
    images = rows // ROWS_PER_IMAGE
    norm = "(C[b,p,q,o] - m[o]) * (g[o] * rsqrt(v[o] + 1e-5)) + h[o]"
    return {
        "linear + bias + GELU + residual": Composite(
            costmodel.expression(
                "H[i,j] = gelu(sum(X[i,k] * W[j,k]) + b[j]); Y[i,j] = H[i,j] + R[i,j]",
                {"X": (rows, 768), "W": (768, 768), "b": (768,), "R": (rows, 768)},
            ),
            lambda x, w, b, r: functional.gelu(functional.linear(x, w, b)) + r,
        ),
        "gated MLP": Composite(
            costmodel.task(f"gatedmlp-{rows // 2}x512x1376"),
            lambda x, gate, up, down: (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T,
        ),
        "conv + batch norm + ReLU": Composite(
            costmodel.expression(
                f"C[b,p,q,o] = sum(X[b,p+r-1,q+s-1,c] * W[o,r,s,c]); Y[b,p,q,o] = relu({norm})",
                {"X": (images, 28, 28, 128), "W": (128, 3, 3, 128), **statistics(128)},
            ),
            lambda x, w, *rest: batch_norm(conv(x, w.permute(0, 3, 1, 2)), *rest).relu(),
        ),
        "depthwise + batch norm + ReLU6": Composite(
            costmodel.expression(
                f"C[b,p,q,o] = sum(X[b,p+r-1,q+s-1,o] * W[r,s,o]); Y[b,p,q,o] = min(6, relu({norm}))",
                {"X": (images, 56, 56, 144), "W": (3, 3, 144), **statistics(144)},
            ),
            lambda x, w, *rest: functional.relu6(batch_norm(conv(x, w.permute(2, 0, 1)[:, None], 144), *rest)),
        ),
        "attention": Composite(
            costmodel.task(f"attention-b{images}-h12-256x256x64"), functional.scaled_dot_product_attention
        ),
        "linear + residual + layer norm": Composite(
            costmodel.expression(
                "H[i,j] = sum(X[i,k] * W[j,k]) + R[i,j]; D[i,j] = H[i,j] - mean(H[i,k]);"
                "Y[i,j] = D[i,j] * rsqrt(mean(D[i,k]**2) + 1e-5) * g[j]",
                {"X": (rows, 768), "W": (768, 768), "R": (rows, 768), "g": (768,)},
            ),
            lambda x, w, r, g: functional.layer_norm(x @ w.T + r, (768,), g),
        ),
        "residual + layer norm": Composite(
            costmodel.expression(
                "H[i,j] = X[i,j] + R[i,j]; D[i,j] = H[i,j] - mean(H[i,k]);"
                "Y[i,j] = D[i,j] * rsqrt(mean(D[i,k]**2) + 1e-5) * g[j] + b[j]",
                {"X": (tall, 768), "R": (tall, 768), "g": (768,), "b": (768,)},
            ),
            lambda x, r, g, b: functional.layer_norm(x + r, (768,), g, b),
            memory_bound=True,
        ),
        "RMS norm": Composite(
            costmodel.task(f"rmsnorm-{tall}x2048"),
            lambda x, w: functional.rms_norm(x, (2048,), w, 1e-5),
            memory_bound=True,
        ),
        "softmax": Composite(costmodel.task(f"softmax-{2 * tall}x1024"), lambda x: x.softmax(1), memory_bound=True),
        "SiLU gate": Composite(
            costmodel.expression("Y[i,j] = silu(G[i,j]) * U[i,j]", {"G": (tall, 1376), "U": (tall, 1376)}),
            lambda g, u: functional.silu(g) * u,
            memory_bound=True,
        ),
    }


def share_of_copy(result: costmodel.TuneResult, target: Target, rounds: int) -> float:
    """The kernel's speed over that of a copy which reads and writes as much in all, into memory that it already has."""
    task = result.task
    device = torch.device(backend_of(target.device).array_device(target))
    inputs = [torch.rand(shape, device=device).to(getattr(torch, task.dtype)) for shape in task.input_shapes.values()]
    source = torch.ones(sum(task.tensor_bytes) // (2 * torch.float32.itemsize), device=device)
    copy = partial(torch.zeros_like(source).copy_, source)
    kernel = partial(result.kernel, *inputs)

    def repeated(call: Callable[[], object]) -> None:
        for _ in range(COPY_CALLS):
            call()
        torch.get_device_module(device).synchronize()

    def turn_s(call: Callable[[], object]) -> float:
        return median(timeit.repeat(partial(repeated, call), number=1, repeat=COPY_REPEATS))

    return median(turn_s(copy) / turn_s(kernel) for _ in range(rounds))


def figures(composite: Composite, result: costmodel.TuneResult, target: Target, rounds: int) -> dict[str, float | None]:
    rivals = {"eager": composite.eager, "compiled": torch.compile(composite.eager, dynamic=False)}
    turns_us = in_turns(result, target, rounds, rivals)
    our_us = median(turns_us[OURS])
    return {
        "µs": our_us,
        **{f"over {rival}": median(turns_us[rival]) / our_us for rival in rivals},
        **{f"best turns, {rival}": min(turns_us[rival]) / min(turns_us[OURS]) for rival in rivals},
        "of copy": share_of_copy(result, target, rounds) if composite.memory_bound else None,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--every", type=int, default=1, help="take only every n-th expression")
    parser.add_argument("--out", type=Path, default=Path("runs/composites"))
    options = parser.parse_args()
    target = find_targets(options.device)[0]
    chosen = list(composites(ROWS[target.device.kind]).items())[:: options.every]
    rows = []
    with progress_bars() as progress:
        tune = partial(costmodel.tune, trials=options.trials, device=options.device, reuse=False, progress=progress)
        for name, composite in chosen:
            rows.append({"composite": name, **figures(composite, tune(composite.task), target, options.rounds)})
    table = pd.DataFrame(rows).set_index("composite")
    show_table(table.reset_index(), f"On {target.device.name} after {options.trials} trials")
    ratios = table.drop(columns="µs").dropna(axis=1, how="all")
    print({name: round(geometric_mean(column.dropna()), 3) for name, column in ratios.items()})
    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / "composites.csv")
    plot_speed_ups(table[["over eager", "over compiled"]], target.device.name, options.out / "composites.png")


if __name__ == "__main__":
    main()
