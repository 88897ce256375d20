"""`costmodel dataset`: summarises, checks, merges, compacts and exports datasets."""

from pathlib import Path

from collectors.errors import DatasetError
from collectors.shards import list_shards
from costmodel.cli.display import progress_bars, show_table
from costmodel.cli.options import Options
from costmodel.data.card import write_card
from costmodel.data.logs.task_files import require_distinct_tasks
from costmodel.data.merging import merge
from costmodel.data.reading import require_shards
from costmodel.data.summary import summarise
from costmodel.data.t4_export import export_t4
from costmodel.data.validation import validate


def run(options: Options) -> None:
    actions = {
        "summary": _summary,
        "validate": _validate,
        "merge": _merge,
        "compact": _compact,
        "card": _card,
        "export": _export,
    }
    actions[options.choice("action", actions)](options)


def _summary(options: Options) -> None:
    with progress_bars() as progress:
        summary = summarise(options.dataset(), progress)
    print(f"{summary.rows:,} records in {summary.shards:,} shards, {summary.size_bytes / 1e6:,.1f} MB")
    if summary.rows:
        for title, table in summary.tables().items():
            show_table(table, title)
    for mixture in summary.mixtures():
        print(f"note: {mixture}")


def _validate(options: Options) -> None:
    require_shards(options.dataset())
    with progress_bars() as progress:
        findings = validate(options.dataset(), progress)
    if findings.faults or not findings.rows:
        raise DatasetError("the dataset is not sound:\n" + "\n".join(findings.faults or ["it has no records"]))
    print(f"{findings.rows:,} records are sound")
    for note in findings.notes:
        print(f"note: {note}")


def _merge(options: Options) -> None:
    out = options.dataset_output()
    with progress_bars() as progress:
        require_shards(options.dataset())
        require_distinct_tasks([*options.dataset(), out] if list_shards(out) else options.dataset())
        rows = merge(options.dataset(), out, progress)
    print(f"{out} now has {rows:,} records")


def _compact(options: Options) -> None:
    folder = _dataset_folder(options)
    with progress_bars() as progress:
        rows = merge([], folder, progress)
    print(f"{folder} now has its {rows:,} records in sorted shards")


def _card(options: Options) -> None:
    folder = _dataset_folder(options)
    with progress_bars() as progress:
        summary = summarise(folder, progress)
    print(f"wrote {write_card(folder, summary)}")


def _export(options: Options) -> None:
    out = options.output()
    with progress_bars() as progress:
        files = export_t4(options.dataset(), out, progress)
    print(f"wrote {files:,} T4 files in {out}")


def _dataset_folder(options: Options) -> Path:
    """Returns the one folder that `dataset` names, for the actions that change it in place."""
    folder = options.path("dataset")
    if not list_shards(folder):
        raise DatasetError(f"{folder} is not a folder of shards")
    return folder
