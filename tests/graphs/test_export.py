"""A whole network as a shared library, and its profile."""

import json
import runpy
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import costmodel
from costmodel.kernels.schedule import Schedule
from tests.command_line import run_command, succeed

QUICK = {"passes": ["fold_constants", "fuse_epilogues", "pack_weights"], "model": "analytic", "compare": False}
RUN_ALONE = """
import sys
sys.modules.update(costmodel=None, collectors=None, torch=None)
import numpy as np
from loader import network
np.save("y.npy", network(np.load("x.npy")))
"""
MODULE_FILE = f"""
import torch
from torch import nn
torch.manual_seed(0)
MODULE = nn.Sequential(nn.Linear(24, 40), nn.GELU(), nn.LayerNorm(40))
INPUTS = (torch.randn(6, 24),)
COMPILE_OPTIONS = {QUICK}
"""


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(20, 24)
        self.head = nn.Sequential(nn.Dropout(), nn.Linear(24, 40), nn.GELU())
        self.offset = torch.randn(40)  # neither a parameter nor a buffer

    def forward(self, ids, scale, unused=None, *, mask):
        y = self.head(self.words(ids)) * mask[..., None] * scale + self.offset
        return {"tags": y, "first": y[:, 0], "same": mask}


def test_the_library_takes_named_inputs_and_gives_dense_outputs(tmp_path):
    module = Tagger()
    example = (torch.randint(20, (3, 2)).T, 0.5, torch.ones(1))
    costmodel.export_network(module, example, tmp_path, {"mask": torch.ones(2, 3)}, options=QUICK)
    assert module.training
    about = json.loads((tmp_path / "network.json").read_text())
    assert [[tensor["name"] for tensor in about[side]] for side in ("inputs", "outputs")] == [
        ["ids", "unused", "mask"],
        ["tags", "first", "same"],
    ]
    network = runpy.run_path(str(tmp_path / "loader.py"))["network"]
    ids, mask = torch.randint(20, (3, 2)).T, torch.rand(2, 3)
    with torch.no_grad():
        expected = list(module.eval()(ids, 0.5, mask=mask).values())
    got = network(ids, mask=mask, unused=np.ones(1, np.float32))
    torch.testing.assert_close(list(map(torch.from_numpy, got)), expected)

    with pytest.raises(IndexError, match="out of range"):
        network(ids + 20, torch.ones(1), mask)
    with pytest.raises(ValueError, match=r"mask must be float32 \[2, 3\], but is float64"):
        network(ids, torch.ones(1), mask.double())
    with pytest.raises(TypeError, match="ids, unused, mask"):
        network(ids)
    (tmp_path / "weights.bin").unlink()
    (tmp_path / "weights.bin").write_bytes(b"cut")
    with pytest.raises(RuntimeError, match=r"weights\.bin has changed"):
        runpy.run_path(str(tmp_path / "loader.py"))["network"](ids, torch.ones(1), mask)


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.sort().values.cummax(0).values + 1, r"cannot hold sort \(in 0\), cummax \(in 0\)"),
        (lambda x: x + 1 if x.sum() > 0 else x, "not one graph"),
        (lambda x: x + torch.rand(4), "random numbers"),
        (lambda x: x.add_(1) * 2, "writes to its inputs"),
    ],
)
@pytest.mark.filterwarnings("ignore:costmodel. most")
def test_what_the_library_cannot_hold_is_named(function, cause, tmp_path):
    with pytest.raises(costmodel.TaskError, match=cause):
        costmodel.export_network(nn.Sequential(Calls(function)), torch.randn(4), tmp_path, options=QUICK)
    assert not list(tmp_path.iterdir())


def test_a_users_own_loader_is_not_replaced(tmp_path):
    (tmp_path / "loader.py").write_text("mine")
    with pytest.raises(costmodel.TuningError, match=r"loader\.py .* would be lost"):
        costmodel.export_network(nn.ReLU(), torch.randn(4), tmp_path)
    assert (tmp_path / "loader.py").read_text() == "mine"


def saved_schedule(folder):
    about = json.loads((folder / "result.json").read_text())
    return Schedule.of(about["family"], **about["schedule"])


def test_the_commands_ship_the_tuned_kernels_and_profile_them(tmp_path):
    path = tmp_path / "net.py"
    path.write_text(MODULE_FILE)
    out = tmp_path / "shipped"
    succeed("export", f"module={path}", "device=cpu", "trials=2", "model=analytic", f"out={out}")
    x = torch.randn(6, 24)
    np.save(out / "x.npy", x)
    subprocess.run([sys.executable, "-c", RUN_ALONE], cwd=out, env={"PATH": ""}, check=True)
    torch.testing.assert_close(torch.from_numpy(np.load(out / "y.npy")), runpy.run_path(str(path))["MODULE"](x))

    path.write_text(MODULE_FILE + "COMPILE_OPTIONS['freezing'] = True")
    succeed("profile", f"module={path}", "calls=3", f"out={tmp_path}/profile")
    layers = pd.read_csv(tmp_path / "profile/profile.csv", dtype={"module": str})
    assert layers[["module", "layer", "runs_in"]].to_numpy().tolist() == [
        ["0", "linear+elementwise", "kernel"],
        ["2", "norm", "kernel"],
    ]
    assert (layers[["measured_us", "predicted_us"]] > 0).all(axis=None)
    tuned = {folder.name: str(saved_schedule(folder)) for folder in out.glob("expression-*")}
    assert dict(zip(layers["task"], layers["schedule"], strict=True)) == tuned


def test_the_command_still_exports_the_kernels_of_a_network_that_the_library_cannot_hold(tmp_path):
    path = tmp_path / "net.py"
    path.write_text(MODULE_FILE + "MODULE.register_forward_hook(lambda module, x, y: y.sort().values)")
    out = tmp_path / "shipped"
    command = ("export", f"module={path}", "device=cpu", "trials=1", "model=analytic", f"out={out}")
    assert "cannot hold sort" in succeed(*command)
    assert len(list(out.glob("*/launcher.py"))) == 2
    assert not (out / "network.so").exists()
    assert "cannot hold" not in succeed(*command, "whole=false")

    status, printed = run_command(*command, "whole=true")
    assert status == 2
    assert "cannot hold sort" in printed
    (out / "network.json").write_text('{"library": "network.so"}')  # as an earlier export leaves it
    assert run_command(*command).status == 2


@pytest.mark.filterwarnings("ignore:costmodel. most")
def test_a_profile_follows_graph_breaks_and_shows_what_pytorch_runs():
    def broken(x):
        y = x.sort().values.relu()
        return y.long() if y.sum() >= 0 else y

    layers = costmodel.profile(Calls(broken), torch.randn(8), options=QUICK, calls=2)
    assert set(zip(layers["layer"], layers["runs_in"], strict=True)) >= {
        ("sort", "pytorch"),
        ("elementwise", "kernel"),
        ("_to_copy", "routine"),
    }
    with pytest.raises(costmodel.TaskError, match="random numbers"):
        costmodel.profile(Calls(torch.rand_like), torch.randn(8))
