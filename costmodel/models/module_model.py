"""A user's `nn.Module` as a cost model, with our trainer, folds, checkpoints and transfer."""

import inspect
import pkgutil
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor, nn

from collectors.device import Device
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.encoder import Batch
from costmodel.models.errors import ModelError
from costmodel.models.examples import Examples
from costmodel.models.features import Lowered
from costmodel.models.interface import Run, costs_of
from costmodel.models.losses import LOSSES, RANKING_LOSSES, TEMPERATURE
from costmodel.models.module_inputs import ModuleInputs, encoder_class_for
from costmodel.models.network import Network, one_thread
from costmodel.models.neural import NeuralModel
from costmodel.models.structure import FIRST_KIND
from costmodel.models.validation import FOLDS
from costmodel.tasks.operators import Task

TRAINING_SETTINGS = ("epochs", "learning_rate", "batch_size", "plan_features")
SIZE_PARAMETERS = ("features", "kinds")
TRIAL_PROGRAMS = 3  # on which a module's output is checked before it is trained


class ModuleModel(NeuralModel):
    """Trains a `torch.nn.Module` of your own as a cost model. docs/research.md says what the module is given.

    Args:
        module: Its class, or the import path of that.
        loss: `both` or `latency`, for which it returns the logarithm of measured over analytic time; or `listwise` or
            `lambdarank`, for which it returns a score that is higher for a faster program.
        **settings: `epochs`, `learning_rate`, `batch_size` and `plan_features` are ours. The module gets the others.

    Example:
        model = costmodel.ModuleModel(TokenGru, epochs=4, width=96)
        model.fit(costmodel.ProgramDataset.split("h100")[0].groups)
    """

    kind = "module"

    def __init__(self, module: type[nn.Module] | str, loss: str = "both", **settings: Any) -> None:
        if loss not in LOSSES:
            raise ModelError(f"loss is {loss!r}, but must be one of {', '.join(LOSSES)}")
        self._module_class = _module_class(module)
        self._arguments = {name: value for name, value in settings.items() if name not in TRAINING_SETTINGS}
        self._loss = loss
        self._reads = getattr(self._module_class, "reads", "features")
        self._keywords(features=1, kinds=1)  # a wrong setting should show before the data is read
        self.predicts_latency = loss not in RANKING_LOSSES
        self.encoder_class = encoder_class_for(self._reads)
        training = {name: value for name, value in settings.items() if name in TRAINING_SETTINGS}
        super().__init__(**training, kernelwise=False)

    @property
    def settings(self) -> dict[str, Any]:
        path = f"{self._module_class.__module__}.{self._module_class.__qualname__}"
        training = {name: getattr(self._settings, name) for name in TRAINING_SETTINGS}
        return {"module": path, "loss": self._loss, **training, **self._arguments}

    def untrained_copy(self) -> Self:
        settings: dict[str, Any] = self.settings | {"module": self._module_class}
        return type(self)(**settings)

    def predict(self, task: Task, device: Device, schedules: Sequence[Schedule]) -> np.ndarray:
        if self.predicts_latency:
            return super().predict(task, device, schedules)
        return costs_of(-self._log_correction(Lowered.of(task, device, schedules)) / TEMPERATURE)

    def widened(self, groups: Sequence[Group], run: Run) -> tuple[Self, Examples]:
        """We cannot know which of its weights a new input would need, so the copy keeps the inputs that it has."""
        copy = self.untrained_copy()
        copy._build(self._feature_names, self._item_kinds, run.seed)
        copy.network.load_state_dict(self.network.state_dict())
        return copy, copy.examples(groups)

    def _new_network(self) -> Network:
        features = len(self._feature_names)
        kinds = FIRST_KIND + len(self._item_kinds)
        members = [self._module_class(**self._keywords(features=features, kinds=kinds)) for _ in range(FOLDS)]
        network = ModuleCopies(ModuleInputs(self._reads, features, kinds), members, self._loss)
        network.identity = (str(self.settings),)
        return network

    def _examples(self, *arguments: Any, **keywords: Any) -> Examples:
        """A score is no correction of the analytic estimate."""
        examples = super()._examples(*arguments, **keywords)
        return examples if self.predicts_latency else replace(examples, log_estimate=np.zeros(len(examples)))

    def _keywords(self, **sizes: int) -> dict[str, Any]:
        """The constructor's keywords: the user's settings, and those of the sizes that it names."""
        signature = inspect.signature(self._module_class)
        keywords = {name: size for name, size in sizes.items() if name in signature.parameters} | self._arguments
        try:
            signature.bind(**keywords)
        except TypeError as error:
            raise ModelError(f"{self._module_class.__name__} does not take these settings: {error}") from None
        return keywords


class ModuleCopies(Network):
    """A copy of the module for each fold."""

    offset: Tensor

    def __init__(self, inputs: ModuleInputs, members: Sequence[nn.Module], loss: str) -> None:
        super().__init__()
        self.inputs = inputs
        self.members = nn.ModuleList(members)
        self.loss = loss
        self.register_buffer("offset", torch.zeros(()))

    @one_thread()
    @torch.no_grad()
    def calibrate(self, batch: Batch) -> None:
        self.inputs.calibrate(batch)
        self({name: tensor[:TRIAL_PROGRAMS] for name, tensor in batch.items()})

    def shift(self, log_factor: float) -> None:
        if self.loss not in RANKING_LOSSES:
            self.offset += log_factor

    def forward(self, batch: Batch) -> Tensor:
        inputs = self.inputs(batch)
        outputs = torch.stack([_output(member, inputs) for member in self.members])
        return -TEMPERATURE * outputs if self.loss in RANKING_LOSSES else outputs + self.offset

    def hidden(self, batch: Batch) -> Tensor:
        """What each member's last `nn.Linear` is given, as the mean over a program's tokens if it has several."""
        inputs = self.inputs(batch)
        return torch.stack([_last_linear_input(member, inputs) for member in self.members])


def _output(member: nn.Module, inputs: dict[str, Any]) -> Tensor:
    output = member(dict(inputs))
    programs = len(inputs["features"])
    if not isinstance(output, Tensor) or output.shape not in ((programs,), (programs, 1)):
        given = f"the shape {list(output.shape)}" if isinstance(output, Tensor) else f"a {type(output).__name__}"
        raise ModelError(f"{type(member).__name__} must return a number for each of {programs} programs, not {given}")
    return output.reshape(programs).float()


def _last_linear_input(member: nn.Module, inputs: dict[str, Any]) -> Tensor:
    states: list[Tensor] = []
    linears = [layer for layer in member.modules() if isinstance(layer, nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda _, given: states.append(given[0])) for layer in linears]
    try:
        member(dict(inputs))
    finally:
        for hook in hooks:
            hook.remove()
    if not states or len(states[-1]) != len(inputs["features"]):
        raise ModelError(f"the adversarial term needs {type(member).__name__} to end in an nn.Linear over programs")
    return states[-1].reshape(len(states[-1]), -1, states[-1].shape[-1]).mean(1)


def _module_class(module: type[nn.Module] | str) -> type[nn.Module]:
    """A stored model names its class, so nothing is ever called but a module that was written for this use."""
    try:
        found = pkgutil.resolve_name(module) if isinstance(module, str) else module
    except (ImportError, AttributeError, ValueError) as error:
        raise ModelError(f"the module's class {module} cannot be imported: {error}") from None
    if not (isinstance(found, type) and issubclass(found, nn.Module)):
        raise ModelError(f"{module} is not a subclass of torch.nn.Module; give the class, and not an instance")
    if not set(SIZE_PARAMETERS) & set(inspect.signature(found).parameters):
        raise ModelError(f"{found.__name__} must take `features` or `kinds`, which are the sizes of its inputs")
    return found
