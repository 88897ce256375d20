"""The benchmarks run outside CI. This notices when a name that one of them imports has gone."""

import runpy

import pytest

from tests.support import ROOT

FOLDER = ROOT / "benchmarks"
OPTIONAL_PACKAGES = {"kernel_tuner_caches": "kernel_tuner", "meta_schedule": "tvm"}

# Importing these changes PyTorch's settings, so test_differential.py runs them in a subprocess.
APART = {"differential", "differential_cases"}


@pytest.mark.parametrize("name", sorted({path.stem for path in FOLDER.glob("*.py")} - APART))
def test_a_benchmark_imports(name, monkeypatch):
    if name in OPTIONAL_PACKAGES:
        pytest.importorskip(OPTIONAL_PACKAGES[name])
    monkeypatch.syspath_prepend(FOLDER)
    assert runpy.run_path(str(FOLDER / f"{name}.py"))["__doc__"]
