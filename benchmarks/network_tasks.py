"""Writes datasets/cpu-networks-tasks.csv: the fused kernels that the torch.compile backend builds for real networks.

    python benchmarks/network_tasks.py datasets/cpu-networks-tasks.csv

It needs torchvision and transformers. None of the networks is one of our benchmarks'.
"""

import argparse
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
import torch
from architectures import Network, language, sized, vision

from collectors.targets import find_targets
from costmodel.cli.backend_tasks import backend_tasks

# Larger tasks would take most of a collection's time.
MAX_FLOPS = 4e8
MAX_BYTES = 12 << 20
LAYERS = 2  # of a transformer, whose other layers only repeat their tasks


class Case(NamedTuple):
    build: Callable[[], Network]
    dtype: str = "float32"
    freezing: bool = True


def text(name: str, tokens: int, width: int, hidden: int, heads: int, **others: Any) -> Callable[[], Network]:
    return partial(language, name, tokens, **sized(width, hidden, LAYERS, heads, **others))


def decoder(name: str, tokens: int, width: int, hidden: int, heads: int, **others: Any) -> Callable[[], Network]:
    return text(name, tokens, width, hidden, heads, num_key_value_heads=heads, head_dim=width // heads, **others)


def gpt2(tokens: int, width: int) -> Callable[[], Network]:
    return partial(language, "GPT2", tokens, n_embd=width, n_layer=LAYERS, n_head=width // 64, vocab_size=4096)


CASES = {
    "convnext_tiny-128": Case(partial(vision, "convnext_tiny", 128)),
    "efficientnet_b0-192": Case(partial(vision, "efficientnet_b0", 192)),
    "googlenet-160": Case(partial(vision, "googlenet", 160, aux_logits=False, init_weights=False)),
    "mnasnet1_3-160": Case(partial(vision, "mnasnet1_3", 160)),
    "mnasnet0_5-224-bf16": Case(partial(vision, "mnasnet0_5"), "bfloat16"),
    "mobilenet_v3_large-224": Case(partial(vision, "mobilenet_v3_large")),
    "mobilenet_v3_small-b4-128": Case(partial(vision, "mobilenet_v3_small", 128, 4), freezing=False),
    "regnet_x_800mf-192": Case(partial(vision, "regnet_x_800mf", 192)),
    "regnet_y_400mf-224": Case(partial(vision, "regnet_y_400mf")),
    "resnet18-96-bf16": Case(partial(vision, "resnet18", 96), "bfloat16"),
    "resnet18-b2-128": Case(partial(vision, "resnet18", 128, 2), freezing=False),
    "resnet34-160": Case(partial(vision, "resnet34", 160)),
    "resnext50_32x4d-128": Case(partial(vision, "resnext50_32x4d", 128)),
    "shufflenet_v2_x1_0-224": Case(partial(vision, "shufflenet_v2_x1_0")),
    "squeezenet1_0-192": Case(partial(vision, "squeezenet1_0", 192), freezing=False),
    "squeezenet1_1-224": Case(partial(vision, "squeezenet1_1")),
    "swin_t-224": Case(partial(vision, "swin_t")),
    "vgg11_bn-64": Case(partial(vision, "vgg11_bn", 64)),
    "vit_b_32-224": Case(partial(vision, "vit_b_32"), freezing=False),
    "wide_resnet50_2-128": Case(partial(vision, "wide_resnet50_2", 128)),
}
TEXT_MODELS = {
    "albert": partial(text, "Albert", width=312, hidden=1248, heads=12),
    "electra": partial(text, "Electra", width=256, hidden=1024, heads=4, attn_implementation="eager"),
    "gemma": partial(decoder, "Gemma", width=448, hidden=1792, heads=7),
    "gpt2": partial(gpt2, width=512),
    "gpt_neox": partial(text, "GPTNeoX", width=128, hidden=512, heads=4, attn_implementation="eager"),
    "llama": partial(decoder, "Llama", width=288, hidden=768, heads=6),
    "opt": partial(text, "OPT", width=640, hidden=2560, heads=10, ffn_dim=2560),
    "phi": partial(text, "Phi", width=320, hidden=1280, heads=5),
    "qwen3": partial(decoder, "Qwen3", width=1024, hidden=2816, heads=8),
    "roberta": partial(text, "Roberta", width=704, hidden=2816, heads=11),
}
# The runs take these numbers of tokens in turn.
TOKENS = (1, 12, 160, 3, 40, 1, 96, 6, 250, 20, 2, 64, 1, 28)
RUNS_OF_A_MODEL = (("float32", True), ("float32", False), ("bfloat16", True), ("float32", True))
for number, (model, build) in enumerate(TEXT_MODELS.items()):
    for run, (dtype, freezing) in enumerate(RUNS_OF_A_MODEL):
        tokens = TOKENS[(number * len(RUNS_OF_A_MODEL) + run) % len(TOKENS)]
        CASES[f"{model}-{tokens}{'-bf16' * (dtype == 'bfloat16')}"] = Case(build(tokens), dtype, freezing)


def rows_of(network: str) -> list[dict[str, Any]]:
    torch.set_num_threads(1)
    build, dtype, freezing = CASES[network]
    target = find_targets("cpu")[0]
    tasks = Counter(backend_tasks(*build(), target, dtype, {"freezing": freezing}))
    rows = [
        {"network": network, "task": task.name, "dtype": task.dtype, "weight": runs, "sizes": task.recorded_sizes}
        for task, runs in tasks.items()
        if task.flops <= MAX_FLOPS and sum(task.tensor_bytes) <= MAX_BYTES
    ]
    print(f"{network}: {len(rows)} of {len(tasks)} tasks", flush=True)
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path)
    with ProcessPoolExecutor() as pool:
        rows = [row for own in pool.map(rows_of, CASES) for row in own]
    pd.DataFrame(rows).to_csv(parser.parse_args().out, index=False)


if __name__ == "__main__":
    main()
