"""Pretrained networks in service: a stream of requests whose shapes vary, and text generation.

Each contender has a process of its own. They are timed in turns, and each turn has inputs that are new to them.
"""

import argparse
import multiprocessing
import re
import time
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import pandas as pd
import peers
import pretrained
import torch

SETTLE_S = 0.05  # for the last contender's threads to stop spinning
MAX_SENTENCES = 8
TOKENS = (5, 64)  # the fewest and the most of a sentence
REQUESTS_PER_TURN = 20
PROMPT_TOKENS = (8, 32)
NEW_TOKENS = 32
WARM_UP_TURNS = 3
OURS = {"costmodel": {"freezing": True}, "costmodel, default": {}}
STREAM_CONTENDERS = ("eager", "onnxruntime", *OURS)
GENERATION_CONTENDERS = ("eager", *OURS)
GENERATORS = {
    "distilgpt2": (pretrained.DISTILGPT2, torch.float32, "dynamic"),
    "smollm2": (pretrained.SMOLLM2, torch.float32, "dynamic"),
    "smollm2-static": (pretrained.SMOLLM2, torch.float32, "static"),
    "smollm2-bfloat16": (pretrained.SMOLLM2, torch.bfloat16, "dynamic"),
}

Turn = Callable[[torch.Generator], dict[str, Any]]


def request(random: torch.Generator) -> torch.Tensor:
    """Some sentences, padded to the longest."""
    sentences = int(torch.randint(1, MAX_SENTENCES + 1, (), generator=random))
    lengths = torch.randint(TOKENS[0], TOKENS[1] + 1, (sentences, 1), generator=random)
    ids = torch.randint(*pretrained.ORDINARY_TOKENS, (sentences, int(lengths.max())), generator=random)
    return ids.masked_fill(torch.arange(ids.shape[1]) >= lengths, pretrained.PADDING)


def stream(contender: str) -> tuple[torch.nn.Module, Turn]:
    model, _ = pretrained.encoder(pretrained.MINILM, 1)
    run: Callable[[torch.Tensor], Any] = model
    if contender in OURS:
        run = torch.compile(model, backend="costmodel", options=OURS[contender])
    elif contender == "onnxruntime":
        run = peers.onnxruntime_run(model, torch.ones(3, 9, dtype=torch.long), any_shape=True)
    seen = set()

    def turn(random: torch.Generator) -> dict[str, Any]:
        seconds = 0.0
        delays_s = [0.0]
        for _ in range(REQUESTS_PER_TURN):
            ids = request(random)
            first_s, output = timed(run, ids)
            seconds += first_s
            if ids.shape not in seen:
                delays_s.append(first_s - timed(run, ids)[0])
            seen.add(ids.shape)
        return {"seconds": seconds, "delay_s": max(delays_s), "output": torch.as_tensor(output).tolist()}

    return model, turn


def generation(name: str, contender: str) -> tuple[torch.nn.Module, Turn]:
    source, dtype, cache = GENERATORS[name]
    model = pretrained.loaded("AutoModelForCausalLM", source, dtype)
    if contender in OURS:
        model.forward = torch.compile(model.forward, backend="costmodel", options=OURS[contender])
    settings = {"do_sample": False, "pad_token_id": 0, "cache_implementation": cache, "disable_compile": True}
    generate = partial(model.generate, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **settings)

    def turn(random: torch.Generator) -> dict[str, Any]:
        tokens = int(torch.randint(PROMPT_TOKENS[0], PROMPT_TOKENS[1] + 1, (), generator=random))
        prompt = torch.randint(*pretrained.ORDINARY_TOKENS, (1, tokens), generator=random)
        seconds, output = timed(partial(generate, attention_mask=torch.ones_like(prompt)), prompt)
        return {"seconds": seconds, "output": output[0, tokens:].tolist()}

    return model, turn


def timed(run: Callable[[torch.Tensor], Any], x: torch.Tensor) -> tuple[float, Any]:
    start = time.perf_counter()
    output = run(x)
    return time.perf_counter() - start, output


def memory_mb() -> float:
    """What the process has allocated and still holds. The pages of mapped files, such as the weights, are apart."""
    sizes = re.findall(r"^(?:RssAnon|VmSwap):\s+(\d+) kB", Path("/proc/self/status").read_text(), re.MULTILINE)
    return sum(map(int, sizes)) * 1024 / 1e6


def serve(connection: Connection, build: Callable[[str], tuple[torch.nn.Module, Turn]], contender: str) -> None:
    """Sends a turn's figures for each seed that it gets."""
    with torch.no_grad():
        model, turn = build(contender)
        weights_mb = sum(weight.nbytes for weight in model.parameters()) / 1e6
        while (seed := connection.recv()) is not None:
            figures = turn(torch.Generator().manual_seed(seed))
            figures |= {"memory_mb": memory_mb(), "weights_mb": weights_mb}
            if contender in OURS:
                import costmodel  # only here, so that the others do not pay for it

                summary = costmodel.compile_summary()
                figures |= {"graphs": len(summary), "flops_share": summary["flops_share"].min()}
            connection.send(figures)


def contest(name: str, build: Callable[[str], Any], contenders: list[str], rounds: int) -> pd.DataFrame:
    context = multiprocessing.get_context("spawn")
    children = {}
    for contender in contenders:
        children[contender], theirs = context.Pipe()
        context.Process(target=serve, args=(theirs, build, contender), daemon=True).start()
        theirs.close()
    rows = []
    for seed in range(WARM_UP_TURNS + rounds):
        for contender, child in children.items():
            time.sleep(SETTLE_S)
            child.send(seed)
            rows.append({"case": name, "contender": contender, "turn": seed, **child.recv()})
        print(f"{name}: {seed + 1} of {WARM_UP_TURNS + rounds} turns", end="\r", flush=True)
    for child in children.values():
        child.send(None)
    turns = pd.DataFrame(rows)
    eager = turns[turns["contender"] == "eager"].set_index("turn")["output"]
    pairs = zip(turns["output"], turns["turn"].map(eager), strict=True)
    turns["agrees"] = [torch.allclose(torch.tensor(ours), torch.tensor(theirs), atol=1e-3) for ours, theirs in pairs]
    return turns.drop(columns="output")


def summary(turns: pd.DataFrame) -> pd.DataFrame:
    is_warm = turns["turn"] >= WARM_UP_TURNS
    warm = turns[is_warm].groupby("contender", sort=False)
    table = pd.DataFrame({"warm-up s": turns[~is_warm].groupby("contender", sort=False)["seconds"].sum()})
    table["total s"] = warm["seconds"].sum()
    table["over eager"] = table["total s"]["eager"] / table["total s"]
    if "delay_s" in turns:
        table["worst new shape, ms"] = 1e3 * warm["delay_s"].max()
    else:
        table["tokens/s"] = NEW_TOKENS / warm["seconds"].mean()
    table["turns as eager"] = warm["agrees"].mean()
    table["first MB"] = warm["memory_mb"].first()
    table["last MB"] = warm["memory_mb"].last()
    table["weights beyond eager"] = (table["last MB"] - table["last MB"]["eager"]) / warm["weights_mb"].last()
    return table.join(warm[[name for name in ("graphs", "flops_share") if name in turns]].last())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=["stream", *GENERATORS], default=["stream", *GENERATORS])
    parser.add_argument("--without", nargs="+", default=[], choices=["onnxruntime", *OURS], help="contenders")
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--out", type=Path, default=Path("runs/serving"))
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for name in options.cases:
        build = stream if name == "stream" else partial(generation, name)
        contenders = STREAM_CONTENDERS if name == "stream" else GENERATION_CONTENDERS
        turns = contest(name, build, [each for each in contenders if each not in options.without], options.rounds)
        turns.to_csv(options.out / f"{name}.csv", index=False)
        print(f"\n{summary(turns).round(2).to_string()}\n")


if __name__ == "__main__":
    main()
