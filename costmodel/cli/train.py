"""`costmodel train`: trains a model on a dataset, and saves it."""

from pathlib import Path

from safetensors import SafetensorError, safe_open

from costmodel.cli.display import progress_bars
from costmodel.cli.model_settings import new_model
from costmodel.cli.options import Options
from costmodel.cli.training_log import TrainingLog
from costmodel.data.groups import Group
from costmodel.data.splits import Split
from costmodel.latency import RUNTIMES
from costmodel.models.errors import ModelError
from costmodel.models.experiments import training_groups
from costmodel.models.interface import CostModel, Run, fit_model
from costmodel.models.storage import SPLIT_FILE, has_model, require_replaceable, write_split

CHECKPOINT_FILE = "checkpoint.safetensors"
MODEL_FILES = ("weights.safetensors", "trees.json", SPLIT_FILE)


def run(options: Options) -> None:
    if options.choice("runtime", RUNTIMES) == "pytorch":
        from costmodel.cli import library_models  # it loads torch

        library_models.train(options)
        return
    model = new_model(options.raw("model"))
    out = options.own_output()
    # Better to fail now than after training.
    if type(model).save_weights is CostModel.save_weights:
        raise ModelError(f"{model.kind} must define save_weights and load_weights to be trained into a folder")
    log = TrainingLog(options, out)
    split, groups = asked_groups(options)
    prepare_folder(out, model.kind)
    log.begin(groups)
    with progress_bars() as progress:
        fit_model(model, groups, Run(options.whole("seed"), progress, out / CHECKPOINT_FILE, log))
    log.finish(model.kind)
    save_with_split(model, split, out)
    (out / CHECKPOINT_FILE).unlink(missing_ok=True)


def asked_groups(options: Options) -> tuple[Split, list[Group]]:
    max_rows = options.whole("max_rows", 1)
    return training_groups(options.dataset(), options.test(), options.cache_filter(), max_rows, options.whole("seed"))


def prepare_folder(out: Path, kind: str) -> None:
    """Makes the folder for a model. Raises if training would replace anything but an earlier model of this kind."""
    require_replaceable(out, kind)
    checkpoint = out / CHECKPOINT_FILE
    at_risk = [checkpoint] if _is_another_tools(checkpoint) else []
    if not has_model(out) and not checkpoint.exists():
        at_risk += [out / name for name in MODEL_FILES if (out / name).exists()]
    if at_risk:
        raise ModelError(f"{at_risk[0]} is of no model of ours, and could be lost; set out= to another folder")
    out.mkdir(parents=True, exist_ok=True)


def _is_another_tools(checkpoint: Path) -> bool:
    try:
        with safe_open(checkpoint, "numpy") as file:
            return "identity" not in (file.metadata() or {})
    except (FileNotFoundError, SafetensorError):  # training warns of a damaged one, and starts afresh
        return False


def save_with_split(model: CostModel, split: Split, out: Path) -> None:
    """Saves the model, and beside it the names of its training and test tasks."""
    model.save(out)
    write_split(out, split)
    print(f"Tasks: {len(split.train)} for training and validation, {len(split.test)} for the test.")
    if split.test_devices:
        print(f"Devices held out: {', '.join(split.test_devices)}.")
    print(f"{model.provenance.note} Saved the {model.kind} model in {out}")
