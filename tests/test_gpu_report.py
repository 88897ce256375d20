"""`make gpu-report`, rehearsed on the CPU."""

import runpy
import subprocess
import sys

import pytest

from tests.support import ROOT

SCRIPT = ROOT / "benchmarks/gpu_report.py"
REPORT = runpy.run_path(str(SCRIPT))


@pytest.mark.parametrize(
    ("stage", "expected"),
    [
        ("tests", "deselected"),
        ("vendor", "geometric mean"),
        ("host", "the exported launcher"),
        ("network", "over eager"),
        ("wide", "times the speed of the others"),
        ("rate", "2 ok"),
        ("records", "new records"),
    ],
)
def test_each_stage_runs_alone_and_its_rehearsal_leaves_no_measurement(tmp_path, stage, expected):
    done = subprocess.run([sys.executable, SCRIPT, stage, "--rehearse", "--out", tmp_path], capture_output=True)
    report = (tmp_path / "report.md").read_text()
    assert done.returncode == 0, report
    assert expected in report and "No time in it is a measurement" in report
    assert [path.name for path in tmp_path.iterdir()] == ["report.md"]


def test_the_stages_fit_in_nine_minutes():
    assert sum(stage.limit_s + REPORT["GRACE_S"] for stage in REPORT["STAGES"].values()) < 9 * 60


def test_a_stage_that_fails_or_hangs_keeps_its_output(tmp_path):
    def run(code, limit_s):
        return REPORT["run_stage"](REPORT["Stage"]("A stage", limit_s, f"-c '{code}'", ""), tmp_path, False)

    failed = run("print(42); raise KeyError(7)", 60)
    assert (
        failed.verdict == "failed with status 1" and failed.output.startswith("42") and "KeyError: 7" in failed.output
    )
    assert run("import time; time.sleep(600)", 0.2).verdict == "stopped at its limit of 0.2 s"
