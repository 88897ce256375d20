"""Untrained models from their Hydra settings."""

from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from costmodel.models.interface import CostModel, ModelError
from costmodel.models.registry import model_class
from costmodel.shipped import shipped


def new_model(settings: Any) -> CostModel:
    """One of our kinds, or a user's class named by `_target_`."""
    if not isinstance(settings, dict) or not {"kind", "_target_"} & settings.keys():
        raise ModelError(f"a model needs a kind or a _target_, but its settings are {settings!r}")
    settings = dict(settings)
    kind = settings.pop("kind", None)
    if "_target_" not in settings:
        try:
            return model_class(kind)(**settings)
        except TypeError as error:
            raise ModelError(f"the {kind} model does not take these settings: {error}") from None
    # Hydra has merged the default model's settings in, and the user's class has not asked for them.
    defaults: Any = OmegaConf.load(shipped("conf") / f"train/model/{kind}.yaml") if kind else {}
    try:
        model = instantiate({k: v for k, v in settings.items() if (k, v) not in defaults.items()}, _convert_="all")
    except InstantiationException as error:
        raise ModelError(f"cannot make {settings['_target_']}: {error.__cause__ or error}") from None
    if not isinstance(model, CostModel):
        raise ModelError(f"{settings['_target_']} must be a subclass of costmodel.CostModel")
    return model
