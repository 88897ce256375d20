"""Builds a Hugging Face model from its configuration alone, on the meta device, with example inputs."""

import inspect
from typing import Any

import torch

from costmodel.tasks.errors import TaskError

DEFAULT_TOKENS = 128
DEFAULT_IMAGE_SIDE = 224
AUDIO_SAMPLES_PER_TOKEN = 320  # as in wav2vec 2.0
MAX_ERROR_CHARACTERS = 400


def read_config(name_or_path: str) -> Any:
    """Takes a model's name on the hub, its folder, or its JSON file. It fetches no weights and no code."""
    try:
        import transformers
    except ImportError:
        raise TaskError("Hugging Face models need transformers: pip install 'costmodel[transformers]'") from None
    try:
        return transformers.AutoConfig.from_pretrained(name_or_path, trust_remote_code=False)
    except Exception as error:  # its checks of a configuration raise many kinds
        raise TaskError(f"cannot read the configuration of {name_or_path}: {_cause(error)}") from None


def build_model(config: Any, device: str = "meta") -> torch.nn.Module:
    """The configuration's first architecture, or else its base model, in the configuration's dtype."""
    import transformers

    model_class: Any = getattr(transformers, (config.architectures or [""])[0], None)
    is_model = isinstance(model_class, type) and issubclass(model_class, transformers.PreTrainedModel)
    try:
        with torch.device(device):
            model = model_class._from_config(config) if is_model else transformers.AutoModel.from_config(config)
    except Exception as error:
        raise TaskError(f"transformers cannot build this {config.model_type} model: {_cause(error)}") from None
    return model.eval()


def example_inputs(model: Any, batch: int = 1, tokens: int | None = None, context: int = 0) -> dict[str, Any]:
    """The keyword inputs of one forward pass over `tokens` tokens, after `context` earlier ones that are cached."""
    tokens = tokens or (1 if context else DEFAULT_TOKENS)
    config = model.config
    floats = {"device": model.device, "dtype": model.dtype}
    token_ids = torch.ones(batch, tokens, dtype=torch.long, device=model.device)
    name = model.main_input_name
    if name == "input_ids":
        inputs = {name: token_ids}
    elif name == "pixel_values":
        vision = getattr(config, "vision_config", None) or getattr(config, "encoder", config)
        side = getattr(vision, "image_size", None) or DEFAULT_IMAGE_SIDE
        sides = side if isinstance(side, list | tuple) else (side, side)
        inputs = {name: torch.randn(batch, getattr(vision, "num_channels", 3), *sides, **floats)}
    elif name == "input_features" and hasattr(config, "max_source_positions"):
        inputs = {name: torch.randn(batch, config.num_mel_bins, 2 * config.max_source_positions, **floats)}
    elif name == "input_values":
        inputs = {name: torch.randn(batch, tokens * AUDIO_SAMPLES_PER_TOKEN, **floats)}
    else:
        raise TaskError(f"no example of this model's {name} can be made; give it in a Python file, with module=")
    parameters = inspect.signature(model.forward).parameters
    if config.is_encoder_decoder and "decoder_input_ids" in parameters:
        inputs["decoder_input_ids"] = token_ids
    if context:
        inputs["cache" if "cache" in parameters else "past_key_values"] = _filled_cache(model, batch, context)
    return inputs


def _filled_cache(model: Any, batch: int, context: int) -> Any:
    import transformers

    if model.config.is_encoder_decoder or not model.can_generate():
        raise TaskError(f"context= needs a decoder-only language model, and this is a {type(model).__name__}")
    config = model.config.get_text_config()
    heads = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    depth = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    cache = transformers.DynamicCache(config=config)
    for layer in range(config.num_hidden_layers):
        keys, values = torch.randn(2, batch, heads, context, depth, device=model.device, dtype=model.dtype)
        cache.update(keys, values, layer)
    return cache


def _cause(error: Exception) -> str:
    return " ".join(str(error).split())[:MAX_ERROR_CHARACTERS]
