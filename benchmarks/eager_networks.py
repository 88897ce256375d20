"""Times eager networks on this host's GPU, and compares the predictions with those times. It needs transformers.

python benchmarks/eager_networks.py measure times.csv    # on the GPU, in about a minute, with no network
python benchmarks/eager_networks.py compare times.csv    # anywhere
"""

import statistics
import sys
from functools import partial
from typing import NamedTuple

import pandas as pd
import torch
import transformers

from costmodel.backends.timing import HostTimer
from costmodel.latency.hugging_face import build_model, example_inputs

WARM_UP_PASSES = 3
TIMED_PASSES = 7
LLAMA = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8, "dtype": "bfloat16"}
CONFIGS = {
    "bert-base": transformers.BertConfig,
    "gpt2": partial(transformers.GPT2Config, architectures=["GPT2LMHeadModel"]),
    "resnet-50": transformers.ResNetConfig,
    "vit-base": transformers.ViTConfig,
    "convnext-tiny": transformers.ConvNextConfig,
    "mobilenet-v2": transformers.MobileNetV2Config,
    "swin-tiny": transformers.SwinConfig,
    "llama-8b": partial(transformers.LlamaConfig, architectures=["LlamaForCausalLM"], intermediate_size=14336, **LLAMA),
}


class Case(NamedTuple):
    dtype: str
    autocast: bool
    batch: int
    tokens: int = 1
    context: int = 0


PRECISIONS = [("float32", False), ("float16", True), ("float16", False)]
TEXT_CASES = [Case(*precision, *size) for precision in PRECISIONS for size in [(1, 128), (32, 512)]]
IMAGE_CASES = [Case(*precision, batch) for precision in PRECISIONS for batch in (1, 128)]
LLAMA_CASES = [Case("bfloat16", False, *size) for size in [(1, 128), (1, 2048), (8, 1024), (1, 1, 1024), (32, 1, 1024)]]
CASES = {"bert-base": TEXT_CASES, "gpt2": TEXT_CASES, "llama-8b": LLAMA_CASES}


def time_case(model, case):
    if not case.autocast:
        model.to(getattr(torch, case.dtype))
    timer = HostTimer(torch.cuda.synchronize)
    times_us = []
    for _ in range(WARM_UP_PASSES + TIMED_PASSES):
        inputs = example_inputs(model, case.batch, case.tokens, case.context)  # a pass lengthens the cache
        with torch.no_grad(), torch.autocast("cuda", enabled=case.autocast):
            times_us.append(timer.sampler([partial(model, **inputs)])())
    return statistics.median(times_us[WARM_UP_PASSES:])


def measure(path):
    rows = []
    host = {"gpu": torch.cuda.get_device_name(), "torch": torch.__version__, "transformers": transformers.__version__}
    for network, config in CONFIGS.items():
        model = build_model(config(), "cuda")
        for case in CASES.get(network, IMAGE_CASES):
            rows.append({"network": network, **case._asdict(), "measured_us": time_case(model, case), **host})
        pd.DataFrame(rows).to_csv(path, index=False)
        print(f"Timed {network}", flush=True)


def compare(path):
    from costmodel import predict_latency

    table = pd.read_csv(path)
    for network, rows in table.groupby("network"):
        model = build_model(CONFIGS[network]())
        for row in rows.itertuples():
            inputs = example_inputs(model, row.batch, row.tokens, row.context)
            settings = {"device": row.gpu, "dtype": row.dtype, "autocast": row.autocast, "runtime": "pytorch"}
            kernels = predict_latency(model, (), inputs, **settings)
            table.loc[row.Index, "predicted_us"] = kernels["predicted_us"].sum()
            table.loc[row.Index, "bound"] = kernels.groupby("bound")["predicted_us"].sum().idxmax()
    table["error"] = table["predicted_us"] / table["measured_us"] - 1
    print(table.drop(columns=["gpu", "torch", "transformers"]).round(2).to_string(index=False))
    print(table.groupby(table["bound"] == "host")["error"].agg(lambda errors: errors.abs().mean()).rename_axis("host"))


if __name__ == "__main__":
    {"measure": measure, "compare": compare}[sys.argv[1]](sys.argv[2])
