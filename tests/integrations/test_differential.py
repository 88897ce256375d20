"""A seeded sample of benchmarks/differential.py, in a subprocess, since PyTorch's databases change its settings."""

import subprocess
import sys

import pandas as pd

from tests.support import ROOT

COVERED = ["addmm", "softmax", "nn.functional.gelu", "nn.Conv2d", "nn.BatchNorm2d"]
WITH_A_WRONG_KERNEL = """
import differential
from costmodel.graphs import operators

# Right for all of the sample's own values, which lie between -9 and 9.
wrong = operators.OPERATORS["relu"]._replace(lowering=lambda builder, x: operators.clamp(builder, x, 0, 1000))
operators.OPERATORS["relu"] = wrong
differential.main()
"""


def test_samples_of_pytorchs_databases_equal_eager_and_a_planted_fault_is_found(tmp_path):
    arguments = ["--names", "nn.functional.relu", *COVERED, "--random", "5", "--samples", "1"]
    command = [sys.executable, "-c", WITH_A_WRONG_KERNEL, *arguments, "--out", tmp_path / "cases.csv"]
    finished = subprocess.run(command, cwd=ROOT / "benchmarks", capture_output=True, text=True)
    assert finished.returncode == 1 and "on our kernels" in finished.stdout, finished.stderr
    cases = pd.read_csv(tmp_path / "cases.csv")
    assert set(cases.loc[cases["outcome"].isin(["differs", "falls back"]), "name"]) == {"nn.functional.relu"}, (
        finished.stdout
    )
    covered = cases[cases["name"].isin(COVERED)]
    assert (covered["calls"] == 7).all()
    assert (covered["ours"] > 0).mean() > 0.6  # some samples are empty tensors, or train
