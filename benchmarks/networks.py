"""Whole networks: our backend beside eager PyTorch and Inductor, and the pass selector beside fixed sequences.

Each contender compiles in a process of its own with empty caches. The processes are then timed in turns.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean, median

import architectures
import torch

CONTENDERS = {
    "eager": None,
    "inductor": {"backend": "inductor"},
    "selected": {"backend": "costmodel"},
    "all": {"backend": "costmodel", "options": {"passes": "all"}},
    "none": {"backend": "costmodel", "options": {"passes": "none"}},
}
TURN_S = 0.15


def serve(connection, name, contender, model, example, options, threads) -> None:
    torch.set_num_threads(threads)
    model, example = (part.to(options.device) for part in (model, example))
    if options.device != "cpu":
        model, example = model.half(), example.half() if example.is_floating_point() else example
    wait = int if options.device == "cpu" else torch.cuda.synchronize
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ.update(COSTMODEL_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        start, settings = time.perf_counter(), CONTENDERS[contender]
        if contender == "inductor":
            settings = {**settings, "options": {"freezing": True, "max_autotune": options.device != "cpu"}}
        call = torch.compile(model, **settings) if settings else model
        call(example), wait()
        connection.send(time.perf_counter() - start)
        while connection.recv() == "time":
            times = []
            while len(times) < 2 or sum(times[1:]) < TURN_S:
                start = time.perf_counter()
                call(example), wait()
                times.append(time.perf_counter() - start)
            connection.send(1e3 * median(times[1:]))
        connection.send(details(name, model, example, options) if contender == "selected" else {})


def details(name, model, example, options) -> dict:
    """How much is ours, the predicted latency, and the selected sequence against others."""
    import costmodel
    from costmodel.graphs.pass_sequences import measure_sequences, sampled_sequences

    (summary,) = costmodel.compile_summary().itertuples()
    predicted = costmodel.predict_latency(model, example, device=options.device)["predicted_us"].sum() / 1e3
    fixed, _, *random = sampled_sequences(options.sequences, [1])
    latencies = measure_sequences(name, model, example, [summary.passes, fixed, *random])["latency_us"]
    return {
        "flops share": summary.flops_share,
        "predicted ms": predicted,
        "over best sequence": latencies[0] / latencies.min(),
        "passes": " ".join(summary.passes),
    }


def measure(name, options, threads) -> dict:
    model, example = architectures.build(name)
    row, children, context = {"network": name}, {}, multiprocessing.get_context("fork")
    for contender in CONTENDERS:
        children[contender], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, name, contender, model, example, options, threads)).start()
        theirs.close()
        row[f"{contender} s"] = children[contender].recv()
    turns = []
    for _ in range(options.rounds):
        turns.append({})
        for contender, child in children.items():
            time.sleep(0.05)  # for the last one's threads to stop spinning
            child.send("time")
            turns[-1][contender] = child.recv()
    for contender, child in children.items():
        child.send("stop")
        times_ms = [turn[contender] for turn in turns]
        row |= {f"{contender} ms": median(times_ms), f"{contender} best ms": min(times_ms), **child.recv()}
    return row


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="*", default=list(architectures.TEST))
    parser.add_argument("--device", default="cpu", help="or cuda, which runs in float16 against max-autotune")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sequences", type=int, default=5, help="the selected one among them")
    parser.add_argument("--out", type=Path, default=Path("runs/networks"))
    options, threads, rows = parser.parse_args(), torch.get_num_threads(), []
    torch.set_num_threads(1)  # a forked child cannot use its parent's OpenMP threads
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.networks:
        rows.append(measure(name, options, threads))
        print({key: round(value, 3) if isinstance(value, float) else value for key, value in rows[-1].items()})

    # Late, so that our contenders pay for these imports.
    import pandas as pd

    from costmodel.cli.plots import plot_speed_ups

    (table := pd.DataFrame(rows).set_index("network")).to_csv(options.out / "networks.csv")
    others = [contender for contender in CONTENDERS if contender != "selected"]
    ratios = {f"over {other}": table[f"{other} ms"] / table["selected ms"] for other in others}
    plot_speed_ups(pd.DataFrame(ratios), "The selected passes", options.out / "networks.png")
    ratios |= {f"best turns, {other}": table[f"{other} best ms"] / table["selected best ms"] for other in others}
    ratios |= {
        f"compile time, of {other}'s": table["selected s"] / table[f"{other} s"] for other in ("inductor", "all")
    }
    ratios |= {
        "over best sequence": table["over best sequence"],
        "predicted": table["predicted ms"] / table["selected ms"],
        "predicted, of the best turn": table["predicted ms"] / table["selected best ms"],
    }
    print({label: round(geometric_mean(values), 3) for label, values in ratios.items()})


if __name__ == "__main__":
    main()
