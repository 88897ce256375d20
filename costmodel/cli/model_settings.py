"""Makes untrained models from their settings in the configuration."""

import pkgutil
import sys
from typing import Any

from hydra.core.hydra_config import HydraConfig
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
    """Hydra has merged in the settings of the default kind, which the user's class gets only if they were given."""
    defaults = _default_settings(merged_kind) if merged_kind else {}
    own = {name: value for name, value in settings.items() if (name, value) not in defaults.items() or _is_typed(name)}
    if _is_torch_module(own["_target_"]):
        return model_class("module")(**{"module": own.pop("_target_"), **own})
    try:
        model = instantiate(own, _convert_="all")
    except InstantiationException as error:
        raise ModelError(f"cannot make {settings['_target_']}: {error.__cause__ or error}") from None
    if not isinstance(model, CostModel):
        raise ModelError(f"{settings['_target_']} must be a subclass of costmodel.CostModel or of torch.nn.Module")
    return model


def _is_typed(setting: str) -> bool:
    overrides = HydraConfig.get().overrides.task if HydraConfig.initialized() else []
    return any(override.lstrip("+").startswith(f"model.{setting}=") for override in overrides)


def _is_torch_module(target: str) -> bool:
    try:
        found = pkgutil.resolve_name(str(target))
    except (ImportError, AttributeError, ValueError):  # Hydra then says why
        return False
    torch = sys.modules.get("torch")  # a module's own file has imported it
    if not (torch and isinstance(found, type)):
        return False
    return issubclass(found, torch.nn.Module) and not issubclass(found, CostModel)


def _default_settings(kind: str) -> Any:
    return OmegaConf.load(shipped("conf") / f"train/model/{kind}.yaml")
