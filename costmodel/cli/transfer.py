"""`costmodel transfer`"""

from dataclasses import replace
from typing import Any

from collectors.errors import DatasetError
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.train import save_with_split
from costmodel.data.groups import Group, load_groups, task_index
from costmodel.data.reading import SHIPPED
from costmodel.data.splits import split_tasks
from costmodel.models.interface import CostModel, ModelError, Run
from costmodel.models.registry import load_model
from costmodel.models.transfer import METHODS, Transfer, require_neural

SOURCE_ROWS = 60_000


def run(options: Options) -> None:
    settings = {name: options.number(name, 0, 100) for name in ("learning_rate", "ratio", "decay", "adversarial")}
    dataset, out, seed, cache = options.dataset(), options.own_output(), options.whole("seed"), options.cache_filter()
    split = split_tasks(task_index(dataset, cache), options.test())
    groups = load_groups(dataset, split.train, cache=cache, max_rows=options.whole("max_rows", 1), seed=seed)
    if not groups:
        raise DatasetError("the training tasks have no usable measurements")
    model = load_model(options.model(), groups[0].device.kind)
    transfer, source = chosen_transfer(options, require_neural(model), **settings)
    out.mkdir(parents=True, exist_ok=True)  # better to fail now than after training
    with progress_bars() as progress:
        adapted = transfer.apply(model, groups, source, Run(seed, progress))
    save_with_split(adapted, split, out)


def chosen_transfer(options: Options, model: CostModel, **settings: Any) -> tuple[Transfer, list[Group]]:
    """With its source records: only of what the model has seen, so that no test task comes in this way."""
    method = options.choice("method", ("auto", *METHODS))
    steps = options.whole("steps", 1) if options.given("steps") else None
    transfer = Transfer(method="joint" if method == "auto" else method, steps=steps, **settings)
    if not transfer.needs_source:
        return transfer, []
    shipped = [name for name, folders in SHIPPED.items() if len(folders) == 1]
    source, seen = options.located(options.raw("source")) if options.given("source") else shipped, model.provenance
    groups = [g for g in load_groups(source, seen.tasks, max_rows=SOURCE_ROWS) if g.device.name in seen.devices]
    if not groups and (method != "auto" or options.given("source")):
        raise ModelError(f"{transfer.method} needs records that the model was trained on; name them with source=")
    return transfer if groups else replace(transfer, method="finetune"), groups
