"""`costmodel import`: adds other tuners' logs to a dataset."""

import warnings
from pathlib import Path

from collectors.errors import DatasetError
from collectors.shards import list_shards
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.data.logs.formats.registry import LOG_FORMATS
from costmodel.data.logs.importer import import_logs
from costmodel.data.logs.network_lists import TENSET_FOLDER, import_networks
from costmodel.data.logs.report import ImportReport
from costmodel.data.reading import scan

MAX_LISTED = 20
MAX_FILES_SHOWN = 3


def run(options: Options) -> None:
    out = options.dataset_output()
    source = options.path("source") if options.given("source") or not options.given("networks") else None
    if source:
        _import_logs(source, out, options)
    if options.given("networks"):
        _import_networks(options.path("networks"), out)
    elif source and (source / TENSET_FOLDER).is_dir():
        try:
            _import_networks(source / TENSET_FOLDER, out)
        except DatasetError as error:  # the logs are what was asked for
            warnings.warn(f"the networks were not imported: {error}", stacklevel=1)


def _import_networks(source: Path, out: Path) -> None:
    networks = import_networks(source, out)
    listed = {task for weights in networks.values() for task in weights}
    tables = scan(out, ["task"]) if list_shards(out) else ()
    recorded = {task for table in tables for task in table["task"].unique().to_pylist()}
    print(f"Read {len(networks):,} networks of {len(listed):,} tasks. {out} has records of {len(listed & recorded):,}.")
    if recorded and listed - recorded:
        warnings.warn(f"a task without records counts in no score, such as {min(listed - recorded)}", stacklevel=1)


def _import_logs(source: Path, out: Path, options: Options) -> None:
    device = options.text("device") if options.given("device") else None
    task = options.text("task") if options.given("task") else None
    with progress_bars() as progress:
        report = import_logs(source, out, device=device, task=task, progress=progress)
    if not report.statuses:
        formats = "; ".join(log_format.description for log_format in LOG_FORMATS)
        refusal = f"{source} has no record of any format that can be read ({formats}). JSON logs must be in UTF-8"
        raise DatasetError("\n".join([refusal, *_problems(report)]))
    for message in (*_problems(report), *_notes(report)):
        warnings.warn(message, stacklevel=1)
    outcomes = ", ".join(f"{count:,} {status}" for status, count in report.statuses.most_common())
    print(f"Read {report.statuses.total():,} records ({outcomes}). {out} now has {report.rows_in_dataset:,}.")


def _problems(report: ImportReport) -> list[str]:
    """Says which records were left out."""
    problems = list(report.problems)
    problems += [f"{count:,} records are {what}, which is not supported" for what, count in report.unsupported.items()]
    return _first_few(problems, "problems")


def _notes(report: ImportReport) -> list[str]:
    """Says which files were no logs, and which names were made up."""
    notes = _first_few(report.notes, "notes on names")
    if report.passed_over:
        examples = ", ".join(report.passed_over[:MAX_FILES_SHOWN])
        notes.append(f"files that are no logs were passed over, {len(report.passed_over):,} in all: {examples}")
    if report.made_up_devices:
        stand_ins = ", ".join(_first_few(sorted(report.made_up_devices), "devices"))
        notes.append(f"the logs name no device, so these stand in: {stand_ins}. Set device=NAME")
    return notes


def _first_few(items: list[str], plural: str) -> list[str]:
    shown = items[:MAX_LISTED]
    if len(items) > MAX_LISTED:
        shown.append(f"and {len(items) - MAX_LISTED:,} more {plural}")
    return shown
