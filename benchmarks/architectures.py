"""Real architectures with random weights, from torchvision and transformers (install both first)."""

from functools import partial
from typing import Any

import pretrained
import torch

Network = tuple[torch.nn.Module, torch.Tensor]  # with an example of its input


class Detector(torch.nn.Module):
    """SSD up to its raw boxes and scores. What follows depends on the data, and with random weights means nothing."""

    def __init__(self, ssd: Any) -> None:
        super().__init__()
        self.backbone = ssd.backbone
        self.head = ssd.head

    def forward(self, images: torch.Tensor) -> Any:
        return self.head(list(self.backbone(images).values()))


def vision(name: str, side: int = 224, batch: int = 1, **options: Any) -> Network:
    import torchvision

    return torchvision.models.get_model(name, weights=None, **options), torch.randn(batch, 3, side, side)


def detector(name: str, side: int) -> Network:
    model, images = vision(name, side, weights_backbone=None)
    return Detector(model), images


def language(name: str, tokens: int = 128, **sizes: Any) -> Network:
    import transformers

    config = getattr(transformers, f"{name}Config")(use_cache=False, **sizes)
    return getattr(transformers, f"{name}Model")(config), torch.randint(2, 1000, (1, tokens))


def sized(width: int, hidden: int, layers: int, heads: int, **others: Any) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "vocab_size": 4096,
        **others,
    }


TEST = {
    "resnet-50": partial(vision, "resnet50"),
    "mobilenet-v2": partial(vision, "mobilenet_v2"),
    "ssd300": partial(detector, "ssd300_vgg16", 300),
    "bert-base": partial(language, "Bert"),
    "vit-base": partial(vision, "vit_b_16"),
    "small-llama": partial(language, "Llama", **sized(512, 1376, 8, 8)),
}
# The selector learns from these alone.
TRAINING = {
    "resnet-18": partial(vision, "resnet18"),
    "squeezenet": partial(vision, "squeezenet1_1"),
    "mnasnet": partial(vision, "mnasnet0_75"),
    "alexnet": partial(vision, "alexnet"),
    "gpt2-mini": partial(
        language, "GPT2", n_embd=384, n_layer=4, n_head=6, vocab_size=4096, attn_implementation="eager"
    ),
    "electra-small": partial(language, "Electra", **sized(256, 1024, 6, 4, attn_implementation="eager")),
    "roformer": partial(language, "RoFormer", 64, **sized(640, 2560, 3, 10, embedding_size=640)),
    "gemma-mini": partial(language, "Gemma", 96, **sized(448, 1792, 4, 7, num_key_value_heads=7, head_dim=64)),
}


def build(name: str) -> Network:
    """Batch norms get statistics from one pass, or activations would grow or vanish with depth."""
    torch.manual_seed(0)
    model, example = {**TEST, **TRAINING, **pretrained.NETWORKS}[name]()
    norms = [module for module in model.modules() if isinstance(module, torch.nn.BatchNorm2d)]
    with torch.no_grad():
        for norm in norms:
            norm.momentum = 1.0
        if norms:
            model(example)
        if name == "vit-base":  # its head starts as zeros, which any kernel would match
            model.heads.head.weight.normal_(std=0.02)
    return model.eval(), example
