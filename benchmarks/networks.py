"""Whole networks: our backend beside ONNX Runtime, OpenVINO, Inductor and eager PyTorch.

Each contender compiles in a process of its own with empty caches. The processes are then timed in turns.
"""

import argparse
import multiprocessing
import os
import runpy
import tempfile
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import architectures
import pretrained
import torch
from peers import PEERS
from torch.utils._pytree import tree_leaves

OURS = "selected"
COMPILERS = {
    "inductor": {"backend": "inductor", "options": {"freezing": True, "triton.cudagraphs": True}},
    "max-autotune": {
        "backend": "inductor",
        "options": {"freezing": True, "triton.cudagraphs": True, "max_autotune": True},
    },
    OURS: {"backend": "costmodel", "options": {"freezing": True}},
    "default": {"backend": "costmodel"},  # which must notice every write to a weight
    "all": {"backend": "costmodel", "options": {"freezing": True, "passes": "all"}},
    "none": {"backend": "costmodel", "options": {"freezing": True, "passes": "none"}},
}
# graphed is eager PyTorch, captured in a CUDA graph. exported is our shared library, without torch.compile's guards.
CONTENDERS = ("eager", "graphed", "exported", *PEERS, *COMPILERS)
CPU_CONTENDERS = ("eager", "inductor", *PEERS, "default", "exported")
RIVALS = ("inductor", *PEERS)
GPU_CONTENDERS = ("eager", "graphed", "inductor")
TOLERANCE = 2e-3  # of the largest output, for a contender that runs outside PyTorch
WARM_UP_CALLS = 3  # after the first. A backend captures its CUDA graph in these
TURN_S = 0.15
SETTLE_S = 0.05  # for the last contender's threads to stop spinning


def build(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    if not name.endswith(".py"):
        return architectures.build(name)
    found = runpy.run_path(name)
    (example,) = found["INPUTS"]
    return found["MODULE"].eval(), example


def contender_call(contender: str, model: torch.nn.Module, example: torch.Tensor) -> Callable[[], Any]:
    if contender == "eager":
        return partial(model, example)
    if contender == "exported" or contender in PEERS:
        run = PEERS[contender](model, example) if contender in PEERS else exported_run(model, example)
        expected = tree_leaves(model(example))[0]
        got = torch.from_numpy(tree_leaves(run(example))[0])
        torch.testing.assert_close(got, expected, rtol=0, atol=TOLERANCE * float(expected.abs().max()))
        return partial(run, example)
    if contender != "graphed":
        return partial(torch.compile(model, **COMPILERS[contender]), example)
    model(example)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        model(example)
    return graph.replay


def exported_run(model: torch.nn.Module, example: torch.Tensor) -> Callable[[torch.Tensor], Any]:
    import costmodel

    folder = costmodel.export_network(model, example, Path(os.environ["COSTMODEL_CACHE"], "exported"))
    return runpy.run_path(str(folder / "loader.py"))["network"]


def serve(connection: Connection, name: str, contender: str, built: tuple, options: argparse.Namespace) -> None:
    """Sends the first call's seconds, then a turn's milliseconds whenever asked, and last its details."""
    torch.set_num_threads(options.threads)
    model, example = (part.to(options.device) for part in built)
    on_gpu = options.device != "cpu"
    if on_gpu:
        torch.backends.cudnn.benchmark = True
        model = model.half().to(memory_format=torch.channels_last)
        example = example.half() if example.is_floating_point() else example
    with tempfile.TemporaryDirectory() as cache, torch.no_grad():
        os.environ.update(COSTMODEL_CACHE=cache, TORCHINDUCTOR_CACHE_DIR=cache, TRITON_CACHE_DIR=cache)
        start = time.perf_counter()
        call = contender_call(contender, model, example)

        def call_s() -> float:
            called = time.perf_counter()
            call()
            if on_gpu:
                torch.cuda.synchronize()
            return time.perf_counter() - called

        call_s()
        first_call_s = time.perf_counter() - start
        for _ in range(WARM_UP_CALLS):
            call_s()
        connection.send(first_call_s)
        while connection.recv() == "time":
            call_s()  # brings the weights back into cache
            times_s = [call_s()]
            while sum(times_s) < TURN_S:
                times_s.append(call_s())
            connection.send(1e3 * median(times_s))
        connection.send(details(name, model, example, options) if contender == OURS else {})


def details(name: str, model: torch.nn.Module, example: torch.Tensor, options: argparse.Namespace) -> dict[str, Any]:
    """How much is ours, the predicted latency, and the selected sequence against others."""
    import costmodel
    from costmodel.graphs.pass_sequences import measure_sequences, sampled_sequences

    (summary,) = costmodel.compile_summary().itertuples()
    found = {"flops share": summary.flops_share, "passes": " ".join(summary.passes), "pytorch": summary.pytorch}
    found["predicted ms"] = costmodel.predict_latency(model, example, device=options.device)["predicted_us"].sum() / 1e3
    if options.sequences:
        fixed, _, *random = sampled_sequences(options.sequences, [1])
        latencies = measure_sequences(name, model, example, [summary.passes, fixed, *random])["latency_us"]
        found["over best sequence"] = latencies[0] / latencies.min()
    return found


class Contest:
    """One network's contenders, each in a process."""

    def __init__(self, name: str, options: argparse.Namespace) -> None:
        self._rounds = options.rounds
        self._row: dict[str, Any] = {"network": name}
        self._children: dict[str, Connection] = {}
        self._first_call_s: dict[str, float] = {}
        built = build(name)
        context = multiprocessing.get_context("fork")
        for contender in (*options.contenders, OURS):
            self._children[contender], theirs = context.Pipe()
            context.Process(target=serve, args=(theirs, name, contender, built, options)).start()
            theirs.close()
            if not options.at_once:
                self.wait()

    def wait(self) -> None:
        """Until all have compiled. One that fails drops out, after printing why."""
        for contender in [contender for contender in self._children if contender not in self._first_call_s]:
            try:
                self._first_call_s[contender] = self._children[contender].recv()
            except EOFError:
                print(f"{contender} failed on {self._row['network']}")
                del self._children[contender]

    def run(self) -> dict[str, Any]:
        turns_ms: dict[str, list[float]] = {contender: [] for contender in self._children}
        for _ in range(self._rounds):
            for contender, child in self._children.items():
                time.sleep(SETTLE_S)
                child.send("time")
                turns_ms[contender].append(child.recv())
        for contender, child in self._children.items():
            child.send("stop")
            self._row[f"{contender} s"] = self._first_call_s[contender]
            self._row[f"{contender} ms"] = median(turns_ms[contender])
            self._row[f"{contender} best ms"] = min(turns_ms[contender])
            self._row |= child.recv()
        print({key: round(value, 3) if isinstance(value, float) else value for key, value in self._row.items()})
        return self._row


def summarise(rows: list[dict[str, Any]], options: argparse.Namespace) -> None:
    # Imported late, so that our contenders pay for these imports.
    import pandas as pd

    from costmodel.cli.plots import plot_speed_ups

    table = pd.DataFrame(rows).set_index("network")
    options.out.mkdir(parents=True, exist_ok=True)
    table.to_csv(options.out / "networks.csv")
    others = [contender for contender in options.contenders if f"{contender} ms" in table]
    ratios = {f"over {other}": table[f"{other} ms"] / table[f"{OURS} ms"] for other in others}
    plotted = {label: values for label, values in ratios.items() if label.removeprefix("over ") in ("eager", *RIVALS)}
    plot_speed_ups(pd.DataFrame(plotted or ratios), "torch.compile with costmodel", options.out / "networks.png")
    if rivals := [f"{rival} ms" for rival in RIVALS if rival in others]:
        for ours in (contender for contender in (OURS, "default", "exported") if f"{contender} ms" in table):
            ratios[f"{ours} over the fastest rival"] = table[rivals].min(axis=1) / table[f"{ours} ms"]
    for other in others:
        ratios[f"best turns, {other}"] = table[f"{other} best ms"] / table[f"{OURS} best ms"]
        if other in COMPILERS and not options.at_once:
            ratios[f"compile time, of {other}'s"] = table[f"{OURS} s"] / table[f"{other} s"]
    if options.sequences:
        ratios["over best sequence"] = table["over best sequence"]
    ratios["predicted"] = table["predicted ms"] / table[f"{OURS} ms"]
    ratios["predicted, of the best turn"] = table["predicted ms"] / table[f"{OURS} best ms"]
    print({label: round(geometric_mean(values.dropna()), 3) for label, values in ratios.items()})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", default=list(pretrained.NETWORKS), help="names, or files as module=")
    parser.add_argument("--device", default="cpu", help="or cuda, which runs in float16")
    parser.add_argument("--contenders", nargs="+", choices=[name for name in CONTENDERS if name != OURS])
    parser.add_argument("--at-once", action="store_true", help="compile all together, so that none is timed alone")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--sequences", type=int, default=0, help="of passes, to compare the selected one with")
    parser.add_argument("--out", type=Path, default=Path("runs/networks"))
    options = parser.parse_args()
    on_cpu = options.device == "cpu"
    options.contenders = options.contenders or (CPU_CONTENDERS if on_cpu else GPU_CONTENDERS)
    options.threads = torch.get_num_threads()
    torch.set_num_threads(1)  # a forked child cannot use its parent's OpenMP threads
    try:
        contests = (Contest(name, options) for name in options.networks)
        if options.at_once:
            contests = list(contests)
            for contest in contests:
                contest.wait()
        summarise([contest.run() for contest in contests], options)
    finally:
        for child in multiprocessing.active_children():
            child.kill()


if __name__ == "__main__":
    main()
