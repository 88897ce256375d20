"""`costmodel import`"""

import warnings

from collectors.errors import DatasetError
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.data.logs.importer import import_logs

FORMATS = "Ansor or TenSet log, AutoTVM log, MetaSchedule database, Kernel Tuner cache or T4 file"


def run(options: Options) -> None:
    source, out = options.path("source"), options.path("out")
    device, task = (options.text(name) if options.given(name) else None for name in ("device", "task"))
    with progress_bars() as progress:
        report = import_logs(source, out, device=device, task=task, progress=progress)
    notes = [
        *report.problems,
        *(f"{count:,} records are {what}, which is not supported" for what, count in report.unsupported.items()),
    ]
    if not report.statuses:
        raise DatasetError("\n".join([f"{source} has no record of any {FORMATS} that can be read", *notes]))
    if report.passed_over:
        notes.append(
            f"{len(report.passed_over):,} files are no logs, and were passed over: {', '.join(report.passed_over[:3])}"
        )
    if report.made_up_devices:
        notes.append(
            f"the logs name no device, so these stand in: {', '.join(sorted(report.made_up_devices))}. Set device=NAME"
        )
    for note in notes:
        warnings.warn(note, stacklevel=1)
    outcomes = ", ".join(f"{count:,} {status}" for status, count in report.statuses.most_common())
    print(f"Read {report.statuses.total():,} records ({outcomes}). {out} now has {report.rows_in_dataset:,}.")
