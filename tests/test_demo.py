import json
import subprocess

import costmodel
from costmodel.cli import demo
from tests.support import ROOT

SMALL_LAYERS = ("linear-8x32x64", "linear-16x64x32")


def test_the_demo_collects_trains_and_tunes(tmp_path, monkeypatch, capsys, quiet_host):
    """On smaller layers, and with fewer programs."""
    layers = demo.sampled_layers

    def small_layers(device):
        first = layers(device)[0]
        tasks = [costmodel.task(name, first.task.dtype) for name in SMALL_LAYERS]
        return [demo.SampledTask(task=task, network=first.network, programs=5) for task in tasks]

    for name, value in {"sampled_layers": small_layers, "EPOCHS": 1, "TRIALS": 2, "ROUNDS": 1}.items():
        monkeypatch.setattr(demo, name, value)
    demo.main(tmp_path)

    (folder,) = tmp_path.iterdir()
    assert costmodel.read(folder / "data")["status"].tolist() == ["ok"] * 10
    assert set(costmodel.load_model(folder / "model").provenance.tasks) == set(SMALL_LAYERS)
    for name in SMALL_LAYERS:
        result = json.loads((folder / "kernels" / name / "result.json").read_bytes())
        assert (result["task"], result["trials"], result["replayed"]) == (name, 2, False)
    assert "times the speed of the fastest library" in capsys.readouterr().out


def test_make_runs_that_demo():
    commands = subprocess.check_output(["make", "--dry-run", "demo"], cwd=ROOT, text=True)
    assert f"-m {demo.__name__} runs" in commands
