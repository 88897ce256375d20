"""A host that has a warm cache, and no C compiler."""

import os
import runpy
import subprocess
import sys

import torch

from tests.support import command

SCRIPT = """
import torch

import costmodel

torch.manual_seed(0)
x, w = torch.randn(24, 40), torch.randn(32, 40)
result = costmodel.tune("linear-24x32x40", trials=2, device="cpu", model="analytic")
torch.testing.assert_close(result.kernel(x, w), x @ w.T)

options = {"model": "analytic", "compare": False}
layer = torch.compile(lambda x, w: (x @ w.T).relu(), backend="costmodel", options=options)
costmodel.compile_summary(clear=True)
for rows in (x, -x):
    torch.testing.assert_close(layer(rows, w), (rows @ w.T).relu())
assert costmodel.compile_summary().flops_share.tolist() == [1]
print(result.schedule)
"""


def test_a_warm_cache_gives_the_same_kernels(tmp_path, capsys):
    script = tmp_path / "serve.py"
    script.write_text(SCRIPT)
    with torch.random.fork_rng():
        runpy.run_path(str(script))
    without_compiler = os.environ | {"PATH": str(tmp_path), "CC": ""}
    served = subprocess.run([sys.executable, script], env=without_compiler, capture_output=True, text=True)
    assert served.returncode == 0, served.stderr
    assert served.stdout == capsys.readouterr().out


def test_a_cold_cache_asks_for_a_compiler(tmp_path):
    environment = os.environ | {"PATH": str(tmp_path), "CC": "", "COSTMODEL_CACHE": str(tmp_path / "cache")}
    refused = command("tune", "task=linear-24x32x40", "device=cpu", "model=analytic", cwd=tmp_path, env=environment)
    assert refused.returncode != 0 and "no C compiler runs as 'cc'; install gcc" in refused.stderr
