"""NeuSight's timed networks, for `whole_networks.py`.

They were timed with a release of transformers whose attention calls other operators than today's. So they are written
out here, call by call as NeuSight's stored graphs list them, and `require_stored_products` holds them to those graphs.
"""

import ast
import json
import math
import re
from collections import Counter
from functools import cache
from pathlib import Path

import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from costmodel.devices.catalog import find_gpu
from costmodel.kernels.library import Gemm
from costmodel.latency.lowering import launches_of
from costmodel.latency.tracing import trace_eager

RUN_NAME = re.compile(r"(?P<model>(?:bert|gpt|opt)\w*)-inf-(?P<tokens>\d+)-(?P<batch>\d+)")
LOWEST = torch.finfo(torch.float32).min


class Network(nn.Module):
    """Every layer has the same shapes, so they share their weights here. Dropout does nothing in inference."""

    def __init__(self, vocabulary, width, hidden, heads, layers):
        super().__init__()
        self.heads = heads
        self.layers = layers
        self.words = nn.Embedding(vocabulary, width)
        self.norm = nn.LayerNorm(width)
        self.square = nn.Linear(width, width)
        self.up = nn.Linear(width, hidden)
        self.down = nn.Linear(hidden, width)

    def split_heads(self, states):
        return states.unflatten(-1, (self.heads, -1)).transpose(1, 2)

    def merge_heads(self, states):
        return states.transpose(1, 2).contiguous().flatten(2)

    def logits(self, states):
        return functional.linear(self.norm(states), self.words.weight)


class Bert(Network):
    def forward(self, tokens):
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
    def forward(self, tokens):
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

    def project(self, states, outputs):
        """GPT-2 stores its weights untransposed."""
        weight = states.new_empty(states.shape[-1], outputs)
        return torch.addmm(states.new_empty(outputs), states.flatten(0, 1), weight).unflatten(0, states.shape[:2])


class Opt(Network):
    def forward(self, tokens):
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


def build_network(config):
    if config["model_type"] == "gpt2":
        return Gpt2(config["vocab_size"], config["n_embd"], 4 * config["n_embd"], config["n_head"], config["n_layer"])
    network_class, hidden = (Bert, "intermediate_size") if config["model_type"] == "bert" else (Opt, "ffn_dim")
    keys = ("vocab_size", "hidden_size", hidden, "num_attention_heads", "num_hidden_layers")
    return network_class(*(config[key] for key in keys))


@cache
def traced_run(root, name):
    run = RUN_NAME.fullmatch(name)
    config = json.loads((root / "data/DLmodel_configs" / f"{run['model']}.json").read_text())
    with torch.device("meta"):
        network = build_network(config)
    trace = trace_eager(network, torch.ones(int(run["batch"]), int(run["tokens"]), dtype=torch.long, device="meta"))
    require_stored_products(trace, root / "results/opgraph" / f"{name}.csv")
    return trace


def require_stored_products(trace, graph_path):
    """Raises unless the trace has the same kinds of matrix product as the stored graph, which may hold one layer."""
    stored = Counter()
    for operations in pd.read_csv(graph_path)["FwOps"].map(ast.literal_eval):
        stored.update((1, *sizes)[-4:] for kind, sizes in operations if kind in ("Linear", "BMM"))
    kernels = [launch.kernel for call in trace.calls for launch in launches_of(call.operation)]
    traced = Counter((kernel.batch, kernel.m, kernel.k, kernel.n) for kernel in kernels if isinstance(kernel, Gemm))
    if traced.keys() != stored.keys():
        raise ValueError(f"{graph_path} has the products {sorted(stored)}, and the trace {sorted(traced)}")


def timed_runs(folder):
    """Yields the name, GPU, trace and measured microseconds of each unfused inference run on an NVIDIA GPU."""
    (labels,) = Path(folder).rglob("label")
    for path in sorted(labels.glob("*/*.json")):
        gpu = find_gpu(path.parent.name)
        if RUN_NAME.fullmatch(path.stem) and gpu.maker == "nvidia":
            measured_us = json.loads(path.read_text())["e2e_latency"] * 1e3
            yield path.stem, gpu, traced_run(labels.parent, path.stem), measured_us
