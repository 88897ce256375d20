"""`costmodel train runtime=pytorch` and `costmodel transfer runtime=pytorch`: the model of library kernels."""

from pathlib import Path

import pandas as pd

from collectors.errors import DatasetError, UserError
from collectors.progress import Progress
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.model_settings import new_model
from costmodel.cli.options import Options
from costmodel.devices.catalog import find_gpu
from costmodel.models.interface import Run
from costmodel.models.library.adaptation import adapt_library_model
from costmodel.models.library.groups import KernelGroup
from costmodel.models.library.model import (
    GENERAL,
    SPECIFIC,
    LibraryModel,
    load_library_model,
    require_library_folder,
)
from costmodel.models.library.records import load_kernel_groups
from costmodel.models.library.training import train_library_model
from costmodel.models.registry import DEFAULT_MODEL
from costmodel.models.storage import require_replaceable
from costmodel.models.transfer import Transfer
from costmodel.models.validation import ANY_FAMILY

PART_PURPOSES = {GENERAL: "GPUs without timings", SPECIFIC: "the GPUs that were timed"}


def train(options: Options) -> None:
    general = new_model(options.raw("general"))
    specific = new_model(options.raw("model"))
    left_out = {find_gpu(options.device(name)).name for name in options.test() or ()}
    out = _output(options)
    require_replaceable(out / GENERAL, general.kind)
    require_replaceable(out / SPECIFIC, specific.kind)
    seed = options.whole("seed")
    with progress_bars() as progress:
        groups = [group for group in _groups(options, progress) if group.gpu.name not in left_out]
        if not groups:
            raise DatasetError("test= leaves no GPU to train on")
        most = options.whole("max_kernels", 1)
        sample = [group.sample(most, seed) for group in groups]
        model = train_library_model(sample, general, specific, Run(seed, progress))
    _save(model, list(model.parts), out)


def transfer(options: Options, method: Transfer) -> None:
    if options.test():
        raise UserError("test= applies only to our own kernels")
    if method.method == "frozen":
        raise UserError("method=frozen would change nothing")
    base = load_library_model(None if options.text("model") == DEFAULT_MODEL else options.model())
    out = _output(options)
    seed = options.whole("seed")
    with progress_bars() as progress:
        target = _groups(options, progress)
        source = load_kernel_groups(options.located(options.raw("source"))) if method.needs_source else []
        model = adapt_library_model(base, target, method, source, Run(seed, progress))
    _save(model, [model.learned[-1].part], out)


def _output(options: Options) -> Path:
    out = options.own_output()
    require_library_folder(out)  # better to fail now than after training
    return out


def _groups(options: Options, progress: Progress) -> list[KernelGroup]:
    if options.given("cache"):
        raise UserError("cache= applies only to our own kernels")
    gpu = find_gpu(options.device(options.text("device"))) if options.given("device") else None
    return load_kernel_groups(options.dataset(), gpu=gpu, progress=progress)


def _save(model: LibraryModel, new_parts: list[str], out: Path) -> None:
    model.save(out)
    rows = []
    for name in new_parts:
        provenance = model.parts[name].provenance
        interval = provenance.intervals.get(ANY_FAMILY)
        row = {
            "Answers for": PART_PURPOSES.get(name, name.removeprefix("adapted-")),
            "Model": model.parts[name].kind,
            "Kernels": f"{sum(each.kernels for each in model.learned if each.part == name):,}",
            "90% of validation errors": f"under {interval[1] - 1:.1%}" if interval else "too few to tell",
        }
        rows.append(row)
    show_table(pd.DataFrame(rows), "The model of library kernels")
    print(f"Saved it in {out}. Use it with `costmodel latency runtime=pytorch model={out}`.")
