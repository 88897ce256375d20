"""`costmodel transfer`: adapts a neural model to the records of another device."""

from dataclasses import replace
from typing import Any

from costmodel.cli import library_models
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.train import asked_groups, prepare_folder, save_with_split
from costmodel.cli.training_log import TrainingLog
from costmodel.data.groups import Group, load_groups
from costmodel.data.reading import SHIPPED
from costmodel.latency import RUNTIMES
from costmodel.models.errors import ModelError
from costmodel.models.interface import CostModel, Run
from costmodel.models.registry import load_model
from costmodel.models.transfer import METHODS, Transfer, require_neural

MAX_SOURCE_ROWS = 60_000
NUMERIC_SETTINGS = ("learning_rate", "ratio", "decay", "adversarial")
SETTING_LIMIT = 100  # `Transfer` checks each more narrowly


def run(options: Options) -> None:
    settings = {name: options.number(name, 0, SETTING_LIMIT) for name in NUMERIC_SETTINGS}
    if options.choice("runtime", RUNTIMES) == "pytorch":
        # The records that the shipped model learned from do not ship, so `auto` cannot be `joint`.
        library_models.transfer(options, _asked_for(options, "finetune", settings))
        return
    out = options.own_output()
    log = TrainingLog(options, out)
    split, groups = asked_groups(options)
    model = require_neural(load_model(options.model(), groups[0].device.kind))
    transfer, source = chosen_transfer(options, model, **settings)
    prepare_folder(out, model.kind)  # better to fail now than after training
    log.begin(groups)
    apply = transfer.apply_unless_it_harms if _is_auto(options) else transfer.apply
    with progress_bars() as progress:
        adapted = apply(model, groups, source, Run(options.whole("seed"), progress, watch=log))
    log.finish(f"{model.kind}, method={options.text('method')}")
    save_with_split(adapted, split, out)


def chosen_transfer(options: Options, model: CostModel, **settings: Any) -> tuple[Transfer, list[Group]]:
    """Returns the method that the options ask for, and the source records that it needs.

    `method=auto` is `joint`, or `finetune` if the shipped records have none that the model was trained on.
    """
    transfer = _asked_for(options, "joint", settings)
    if not transfer.needs_source:
        return transfer, []
    source = _source_groups(options, model)
    if source:
        return transfer, source
    if _is_auto(options) and not options.given("source"):
        return replace(transfer, method="finetune"), []
    raise ModelError(f"{transfer.method} needs records that the model was trained on; name them with source=")


def _is_auto(options: Options) -> bool:
    return options.text("method").lower() == "auto"


def _asked_for(options: Options, auto_method: str, settings: dict[str, Any]) -> Transfer:
    method = options.choice("method", ("auto", *METHODS))
    steps = options.whole("steps", 1) if options.given("steps") else None
    return Transfer(method=auto_method if method == "auto" else method, steps=steps, **settings)


def _source_groups(options: Options, model: CostModel) -> list[Group]:
    """Only tasks and devices that the model has seen, so that no test task comes in this way."""
    if options.given("source"):
        datasets = options.located(options.raw("source"))
    else:
        datasets = [name for name, folders in SHIPPED.items() if len(folders) == 1]  # the others are unions of these
    seen = model.provenance
    groups = load_groups(datasets, seen.tasks, max_rows=MAX_SOURCE_ROWS)
    return [group for group in groups if group.device.name in seen.devices]
