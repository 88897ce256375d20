"""`costmodel import`: adds other tuners' logs to a dataset."""

import warnings

from collectors.errors import DatasetError
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.data.logs.formats.registry import LOG_FORMATS
from costmodel.data.logs.importer import import_logs
from costmodel.data.logs.report import ImportReport

MAX_LISTED = 20
MAX_FILES_SHOWN = 3


def run(options: Options) -> None:
    source = options.path("source")
    out = options.dataset_output()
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
