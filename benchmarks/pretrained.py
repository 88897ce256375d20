"""Pretrained networks, loaded by name from Hugging Face, as modules of one input and one output."""

from functools import partial
from typing import Any

import torch

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
PADDING = 0
ORDINARY_TOKENS = (1000, 20000)  # the range of ids that random text is drawn from


class Encoder(torch.nn.Module):
    def __init__(self, model: Any) -> None:
        super().__init__()
        self.model = model

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=ids, attention_mask=(ids != PADDING).long()).last_hidden_state


class Logits(torch.nn.Module):
    def __init__(self, model: Any, **keywords: Any) -> None:
        super().__init__()
        self.model = model
        self.keywords = keywords

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x, **self.keywords).logits


def loaded(kind: str, name: str, dtype: torch.dtype = torch.float32) -> Any:
    import transformers

    return getattr(transformers, kind).from_pretrained(name, dtype=dtype).eval()


def encoder(name: str, tokens: int) -> tuple[torch.nn.Module, torch.Tensor]:
    return Encoder(loaded("AutoModel", name)).eval(), torch.randint(*ORDINARY_TOKENS, (1, tokens))


def prompt_reader(name: str, tokens: int) -> tuple[torch.nn.Module, torch.Tensor]:
    """A language model's pass over a prompt, up to the logits of the next token."""
    model = Logits(loaded("AutoModelForCausalLM", name), use_cache=False, logits_to_keep=1)
    return model, torch.randint(*ORDINARY_TOKENS, (1, tokens))


def classifier(name: str) -> tuple[torch.nn.Module, torch.Tensor]:
    return Logits(loaded("AutoModelForImageClassification", name)), torch.randn(1, 3, 224, 224)


def mobilenet_v2() -> tuple[torch.nn.Module, torch.Tensor]:
    """It has random weights."""
    import transformers

    config = transformers.MobileNetV2Config(tf_padding=False, num_labels=1000, initializer_range=0.1)
    return Logits(transformers.MobileNetV2ForImageClassification(config)), torch.randn(1, 3, 224, 224)


NETWORKS = {
    "minilm-16": partial(encoder, MINILM, 16),
    "minilm-128": partial(encoder, MINILM, 128),
    "bert-base-uncased": partial(encoder, "google-bert/bert-base-uncased", 128),
    "distilgpt2": partial(prompt_reader, DISTILGPT2, 128),
    "smollm2": partial(prompt_reader, SMOLLM2, 128),
    "microsoft-resnet-50": partial(classifier, "microsoft/resnet-50"),
    "vit-base-patch16": partial(classifier, "google/vit-base-patch16-224"),
    "mobilenet-v2-1.0": mobilenet_v2,
}
