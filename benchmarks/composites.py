"""Ten fused expressions beside eager PyTorch and torch.compile."""

import argparse
import timeit
from functools import partial
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any, NamedTuple

import pandas as pd
import torch
from torch.nn import functional

import costmodel
from collectors.targets import find_targets
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.plots import plot_speed_ups
from costmodel.vendor import OURS, in_turns


class Composite(NamedTuple):
    task: Any
    eager: Any
    memory_bound: bool = False


def composites(rows: int) -> dict[str, Composite]:
    """`rows` scales them to the device."""
    tall, images = 8 * rows, rows // 256
    fused, named = costmodel.expression, costmodel.task

    def conv(x, w, groups=1):
        return functional.conv2d(x.permute(0, 3, 1, 2), w, padding=1, groups=groups)

    def normed(y, mean, variance, scale, shift):
        return functional.batch_norm(y, mean, variance, scale, shift).permute(0, 2, 3, 1)

    def statistics(channels):
        return dict.fromkeys(("m", "v", "g", "h"), (channels,))

    norm = "(C[b,p,q,o] - m[o]) * (g[o] * rsqrt(v[o] + 1e-5)) + h[o]"
    return {
        "linear + bias + GELU + residual": Composite(
            fused(
                "H[i,j] = gelu(sum(X[i,k] * W[j,k]) + b[j]); Y[i,j] = H[i,j] + R[i,j]",
                {"X": (rows, 768), "W": (768, 768), "b": (768,), "R": (rows, 768)},
            ),
            lambda x, w, b, r: functional.gelu(functional.linear(x, w, b)) + r,
        ),
        "gated MLP": Composite(
            named(f"gatedmlp-{rows // 2}x512x1376"),
            lambda x, gate, up, down: (functional.silu(x @ gate.T) * (x @ up.T)) @ down.T,
        ),
        "conv + batch norm + ReLU": Composite(
            fused(
                f"C[b,p,q,o] = sum(X[b,p+r-1,q+s-1,c] * W[o,r,s,c]); Y[b,p,q,o] = relu({norm})",
                {"X": (images, 28, 28, 128), "W": (128, 3, 3, 128), **statistics(128)},
            ),
            lambda x, w, *rest: normed(conv(x, w.permute(0, 3, 1, 2)), *rest).relu(),
        ),
        "depthwise + batch norm + ReLU6": Composite(
            fused(
                f"C[b,p,q,o] = sum(X[b,p+r-1,q+s-1,o] * W[r,s,o]); Y[b,p,q,o] = min(6, relu({norm}))",
                {"X": (images, 56, 56, 144), "W": (3, 3, 144), **statistics(144)},
            ),
            lambda x, w, *rest: functional.relu6(normed(conv(x, w.permute(2, 0, 1)[:, None], 144), *rest)),
        ),
        "attention": Composite(named(f"attention-b{images}-h12-256x256x64"), functional.scaled_dot_product_attention),
        "linear + residual + layer norm": Composite(
            fused(
                "H[i,j] = sum(X[i,k] * W[j,k]) + R[i,j]; D[i,j] = H[i,j] - mean(H[i,k]);"
                "Y[i,j] = D[i,j] * rsqrt(mean(D[i,k]**2) + 1e-5) * g[j]",
                {"X": (rows, 768), "W": (768, 768), "R": (rows, 768), "g": (768,)},
            ),
            lambda x, w, r, g: functional.layer_norm(x @ w.T + r, (768,), g),
        ),
        "residual + layer norm": Composite(
            fused(
                "H[i,j] = X[i,j] + R[i,j]; D[i,j] = H[i,j] - mean(H[i,k]);"
                "Y[i,j] = D[i,j] * rsqrt(mean(D[i,k]**2) + 1e-5) * g[j] + b[j]",
                {"X": (tall, 768), "R": (tall, 768), "g": (768,), "b": (768,)},
            ),
            lambda x, r, g, b: functional.layer_norm(x + r, (768,), g, b),
            memory_bound=True,
        ),
        "RMS norm": Composite(
            named(f"rmsnorm-{tall}x2048"), lambda x, w: functional.rms_norm(x, (2048,), w, 1e-5), memory_bound=True
        ),
        "softmax": Composite(named(f"softmax-{2 * tall}x1024"), lambda x: x.softmax(1), memory_bound=True),
        "SiLU gate": Composite(
            fused("Y[i,j] = silu(G[i,j]) * U[i,j]", {"G": (tall, 1376), "U": (tall, 1376)}),
            lambda g, u: functional.silu(g) * u,
            memory_bound=True,
        ),
    }


def share_of_copy(result, place: str, rounds: int) -> float:
    """In turns with a copy that reads and writes as much in all, into memory that it already has."""
    task, wait = result.task, torch.cuda.synchronize if place != "cpu" else int
    inputs = [torch.rand(shape, device=place).to(getattr(torch, task.dtype)) for shape in task.input_shapes.values()]
    source = torch.ones(sum(task.tensor_bytes) // 8, device=place)
    copy, kernel = partial(torch.zeros_like(source).copy_, source), partial(result.kernel, *inputs)

    def ten_calls(call) -> None:
        for _ in range(10):
            call()
        wait()

    def turn(call) -> float:
        return median(timeit.repeat(partial(ten_calls, call), number=1, repeat=5))

    return median(turn(copy) / turn(kernel) for _ in range(rounds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--trials", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--out", type=Path, default=Path("runs/composites"))
    options = parser.parse_args()
    target, rows = find_targets(options.device)[0], []
    place = "cpu" if target.device.kind == "cpu" else f"cuda:{target.ordinal}"
    with progress_bars() as progress:
        for name, (task, eager, memory_bound) in composites(256 if place == "cpu" else 4096).items():
            result = costmodel.tune(task, options.trials, device=options.device, reuse=False, progress=progress)
            rivals = {"eager": eager, "compiled": torch.compile(eager, dynamic=False)}
            turns = in_turns(result, target, options.rounds, rivals)
            times = {contender: median(each) for contender, each in turns.items()}
            share = share_of_copy(result, place, options.rounds) if memory_bound else None
            ratios = {f"over {rival}": times[rival] / times[OURS] for rival in rivals}
            ratios |= {f"best turns, {rival}": min(turns[rival]) / min(turns[OURS]) for rival in rivals}
            rows.append({"composite": name, "µs": times[OURS], **ratios, "of copy": share})
    table = pd.DataFrame(rows).set_index("composite")
    show_table(table.reset_index(), f"On {target.device.name} after {options.trials} trials")
    print({column: round(geometric_mean(table[column].dropna()), 3) for column in table.columns[1:]})
    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / "composites.csv")
    plot_speed_ups(table[["over eager", "over compiled"]], target.device.name, options.out / "composites.png")


if __name__ == "__main__":
    main()
