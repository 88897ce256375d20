"""Makes untrained models from their settings in the configuration."""

from typing import Any

from hydra.errors import InstantiationException
from hydra.utils import instantiate
from omegaconf import OmegaConf

from costmodel.models.errors import ModelError
from costmodel.models.interface import CostModel
from costmodel.models.registry import model_class
from costmodel.shipped import shipped


def new_model(settings: Any) -> CostModel:
    """An untrained model: one of our kinds, or a user's class that `_target_` names."""
    if not isinstance(settings, dict) or not {"kind", "_target_"} & settings.keys():
        raise ModelError(f"a model needs a kind or a _target_, but its settings are {settings!r}")
    keywords = dict(settings)
    kind = keywords.pop("kind", None)
    if "_target_" in keywords:
        return _users_model(keywords, kind)
    try:
        return model_class(kind)(**keywords)
    except TypeError as error:
        raise ModelError(f"the {kind} model does not take these settings: {error}") from None


def _users_model(settings: dict[str, Any], merged_kind: str | None) -> CostModel:
    """Hydra has merged in the settings of the default kind, which the user's class gets only if they were changed."""
    defaults = _default_settings(merged_kind) if merged_kind else {}
    own = {name: value for name, value in settings.items() if (name, value) not in defaults.items()}
    try:
        model = instantiate(own, _convert_="all")
    except InstantiationException as error:
        raise ModelError(f"cannot make {settings['_target_']}: {error.__cause__ or error}") from None
    if not isinstance(model, CostModel):
        raise ModelError(f"{settings['_target_']} must be a subclass of costmodel.CostModel")
    return model


def _default_settings(kind: str) -> Any:
    return OmegaConf.load(shipped("conf") / f"train/model/{kind}.yaml")
