"""NeuSight's timed networks, from `scripts/asplos` of sitar-lab/NeuSight (MIT).

They were timed with a release of transformers whose attention calls other operators than today's. So they are written
out here, call by call as NeuSight's stored graphs list them, and `require_stored_products` holds them to those graphs.
"""

import ast
import json
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import Tensor, nn
from torch.nn import functional

from collectors.errors import DatasetError
from costmodel.devices.catalog import find_gpu
from costmodel.kernels.library import Gemm
from costmodel.latency.lowering import launches_of
from costmodel.latency.operations import EagerTrace
from costmodel.latency.timed.networks import Timing
from costmodel.latency.tracing import trace_eager

RUN_NAME = re.compile(r"(?P<model>(?:bert|gpt|opt)\w*)-inf-(?P<tokens>\d+)-(?P<batch>\d+)")
LOWEST = torch.finfo(torch.float32).min


class Network(nn.Module):
    """Every layer has the same shapes, so they share their weights here. Dropout does nothing in inference."""

    def __init__(self, vocabulary: int, width: int, hidden: int, heads: int, layers: int) -> None:
        super().__init__()
        self.heads = heads
        self.layers = layers
        self.words = nn.Embedding(vocabulary, width)
        self.norm = nn.LayerNorm(width)
        self.square = nn.Linear(width, width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def split_heads(self, states: Tensor) -> Tensor:
        return states.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def merge_heads(self, states: Tensor) -> Tensor:
        return states.transpose(1, 2).contiguous().flatten(2)

    def logits(self, states: Tensor) -> Tensor:
        return functional.linear(self.norm(states), self.words.weight)


class Bert(Network):
    def forward(self, tokens: Tensor) -> Tensor:
        mask = (1 - torch.ones_like(tokens)[:, None, None].float()) * LOWEST
        states = self.norm(self.words(tokens) + self.words(tokens) + self.words(tokens[:1]))
        for _ in range(self.layers):
            query, key, value = (self.split_heads(self.square(states)) for _ in range(3))
            scores = query @ key.mT / math.sqrt(query.shape[-1]) + mask
            states = self.norm(self.square(self.merge_heads(scores.softmax(-1) @ value)) + states)
            states = self.norm(self.down(functional.gelu(self.up(states))) + states)
        pooled = self.square(states[:, 0]).tanh()
        return functional.linear(pooled, self.square.weight[:2], self.square.bias[:2])


class Gpt2(Network):
    def forward(self, tokens: Tensor) -> Tensor:
        length = tokens.shape[1]
        width = self.words.embedding_dim
        causal = tokens.new_empty(1, 1, length, length, dtype=torch.bool)
        states = self.words(tokens) + self.words(tokens[:1])
        for _ in range(self.layers):
            query, key, value = map(self.split_heads, self.project(self.norm(states), 3 * width).split(width, -1))
            scores = query @ key.mT / states.new_full((), math.sqrt(query.shape[-1]))
            scores = torch.where(causal, scores, states.new_full((), LOWEST))
            states = self.project(self.merge_heads(scores.softmax(-1) @ value), width) + states
            x = self.project(self.norm(states), 4 * width)
            x = 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x.pow(3.0))))
            states = states + self.project(x, width)
        return self.logits(states)

    def project(self, states: Tensor, outputs: int) -> Tensor:
        """GPT-2 stores its weights untransposed."""
        weight = states.new_empty(states.shape[-1], outputs)
        return torch.addmm(states.new_empty(outputs), states.flatten(0, 1), weight).unflatten(0, states.shape[:2])


class Opt(Network):
    def forward(self, tokens: Tensor) -> Tensor:
        batch, length = tokens.shape
        states = self.words(tokens) + self.words(torch.ones_like(tokens).cumsum(1))
        padding = 1 - states.new_ones(batch, 1, length, length)
        mask = states.new_full(padding.shape, LOWEST).masked_fill(padding.bool(), LOWEST)
        for _ in range(self.layers):
            normed = self.norm(states)
            projections = self.square(normed) * 0.125, self.square(normed), self.square(normed)
            query, key, value = (self.split_heads(each).contiguous() for each in projections)
            scores = torch.max(query @ key.mT + mask, torch.tensor(LOWEST).to(states.device))
            states = states + self.square(self.merge_heads(scores.softmax(-1) @ value))
            states = states + self.down(self.up(self.norm(states)).relu())
        return self.logits(states)


def build_network(config: dict[str, Any]) -> Network:
    if config["model_type"] == "gpt2":
        return Gpt2(config["vocab_size"], config["n_embd"], 4 * config["n_embd"], config["n_head"], config["n_layer"])
    network_class, hidden = (Bert, "intermediate_size") if config["model_type"] == "bert" else (Opt, "ffn_dim")
    keys = ("vocab_size", "hidden_size", hidden, "num_attention_heads", "num_hidden_layers")
    return network_class(*(config[key] for key in keys))


def traced_run(root: Path, run: re.Match[str]) -> EagerTrace:
    config = json.loads((root / "data/DLmodel_configs" / f"{run['model']}.json").read_bytes())
    with torch.device("meta"):
        network = build_network(config)
    trace = trace_eager(network, torch.ones(int(run["batch"]), int(run["tokens"]), dtype=torch.long, device="meta"))
    require_stored_products(trace, root / "results/opgraph" / f"{run[0]}.csv")
    return trace


def require_stored_products(trace: EagerTrace, graph_path: Path) -> None:
    """Raises unless the trace has the same kinds of matrix product as the stored graph, which may hold one layer."""
    operations = [each for node in pd.read_csv(graph_path)["FwOps"] for each in ast.literal_eval(node)]
    stored = {(1, *sizes)[-4:] for kind, sizes in operations if kind in ("Linear", "BMM")}
    kernels = [launch.kernel for call in trace.calls for launch in launches_of(call.operation)]
    traced = {(kernel.batch, kernel.m, kernel.k, kernel.n) for kernel in kernels if isinstance(kernel, Gemm)}
    if traced != stored:
        raise DatasetError(f"{graph_path} has the products {sorted(stored)}, and the trace {sorted(traced)}")


def neusight_timings(root: Path) -> list[Timing]:
    """The unfused inference runs on NVIDIA GPUs. `root` holds `label`, `data` and `results`."""
    traces: dict[str, EagerTrace] = {}
    timings = []
    for path in sorted(root.glob("label/*/*.json")):
        gpu = find_gpu(path.parent.name)
        run = RUN_NAME.fullmatch(path.stem)
        if run and gpu.maker == "nvidia":
            if path.stem not in traces:
                traces[path.stem] = traced_run(root, run)
            measured_us = json.loads(path.read_bytes())["e2e_latency"] * 1e3
            timings.append(Timing.of(path.stem, run["model"], gpu, measured_us, traces[path.stem]))
    if not timings:
        raise DatasetError(f"{root} has none of NeuSight's runs, such as label/Tesla_T4/bert_large-inf-512-8.json")
    return timings


def published_us(root: Path, timings: Sequence[Timing]) -> list[float]:
    """NeuSight's own prediction of each run."""
    path = root / "summary/summary.csv"
    table = pd.read_csv(path, dtype={"mode": str})  # "inf" is inference, and no number
    predicted_ms = {}
    for row in table.query("mode == 'inf' and option.isna()").itertuples():
        name = f"{row.model_name}-inf-{row.seqlen}-{row.batch}"
        predicted_ms[name, find_gpu(row.device).name] = row.neusight_all_e2e_latency
    for timing in timings:
        if (timing.name, timing.gpu.name) not in predicted_ms:
            raise DatasetError(f"{path} has no prediction of {timing.name} on {timing.gpu.name}")
    return [predicted_ms[timing.name, timing.gpu.name] * 1e3 for timing in timings]
