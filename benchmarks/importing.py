"""Imports each log, archive or folder that is named, and prints its counts and the rate, writing included."""

import argparse
import tempfile
import time
from pathlib import Path

import pandas as pd

from costmodel.cli.display import progress_bars, show_table
from costmodel.data.logs.importer import import_logs
from costmodel.data.summary import summarise


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sources", type=Path, nargs="+")
    rows = []
    with progress_bars() as progress:
        for source in parser.parse_args().sources:
            with tempfile.TemporaryDirectory() as out:
                start_s = time.perf_counter()
                report = import_logs(source, Path(out), progress=progress)
                seconds = time.perf_counter() - start_s
                outcomes = summarise(out).outcomes
            rows.append(
                {
                    "source": "/".join(source.parts[-2:]),
                    "records": report.rows_in_dataset,
                    "failures": int(outcomes["rows"][outcomes["status"] != "ok"].sum()),
                    "tasks": outcomes["task"].nunique(),
                    "devices": outcomes["device"].nunique(),
                    "problems": len(report.problems) + report.unsupported.total(),
                    "a second": round(report.statuses.total() / seconds),
                }
            )
    show_table(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
