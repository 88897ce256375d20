"""The tutorials' own code blocks run, at the smaller sizes that each test names."""

import json
import sys
from pathlib import Path

import pandas as pd
import pyarrow.parquet as pq
import pytest

import costmodel
from collectors.shards import write_shard
from costmodel.shipped import shipped
from tests.support import ROOT
from tests.tutorials import CODE_BLOCK, commands, follow


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch, quiet_host, short_epochs):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))  # a tutorial may add to it


def tutorial(name, smaller):
    page = (ROOT / f"docs/tutorial-{name}.md").read_text()
    for full_size, small_size in smaller.items():
        assert full_size in page
        page = page.replace(full_size, small_size)
    return page


def shrink_dataset(name, tasks):
    """Copies some tasks of a shipped dataset into a folder of its name, which commands then read in its place."""
    (shard,) = (shipped("datasets") / name).glob("*.parquet")
    Path(name).mkdir()
    write_shard(Path(name, shard.name), [pq.read_table(shard, filters=[("task", "in", tasks)])])


def test_from_nothing_to_a_tuned_kernel():
    shrink_dataset("cpu", ["linear-32x384x384"])
    smaller = {"batch=[16,64,256]": "batch=[16]", "programs=40": "programs=3", "trials=8": "trials=1"}
    smaller["model=mlp"] = "model=mlp model.epochs=1"
    session = follow(tutorial("tuning", smaller))

    assert costmodel.read("runs/data")["status"].tolist() == ["ok"] * 24
    trained_on = costmodel.load_model("runs/model").provenance.tasks
    assert {"linear-16x384x384", "linear-32x384x384"} <= set(trained_on)
    assert "linear-16x512x512" not in trained_on
    assert session["result"].reused
    for name in ("first-scores/report.html", "tuning/kernel.c", "tuning/search.png"):
        assert Path("runs", name).is_file()


def test_your_own_architecture_on_the_leaderboard():
    test_networks_tasks = ["linear-64x8960x1536", "linear-1576x4096x1024", "conv2d-b4-112x112x64-o128-f3s1"]
    shrink_dataset("h100", ["linear-128x768x3072", *test_networks_tasks])
    follow(tutorial("own-model", {"epochs=4": "epochs=1", "seeds=1": "seeds=1 +models.trees.trees=5"}))

    assert "\n| pooled | 0." in Path("runs/leaderboard/leaderboard.md").read_text()
    assert "linear-64x8960x1536" not in costmodel.load_model("runs/pooled").provenance.tasks
    assert json.loads(Path("runs/tuning/result.json").read_text())["replayed"]
    assert Path("runs/pooled/training/curves.png").is_file()


def test_a_pretrained_network_predicted_compiled_and_shipped():
    """The tutorial itself compares the compiled and the exported network with eager PyTorch."""
    sys.path.insert(0, str(Path.cwd()))  # as in an interactive session
    smaller = {"AutoModel.from_pretrained(NAME)": "AutoModel.from_pretrained(NAME, num_hidden_layers=1)"}
    smaller |= {"seconds=30": "trials=1", "repeat=50": "repeat=1"}
    costmodel.compile_summary(clear=True)
    session = follow(tutorial("network", smaller))

    cat, kitten, interest_rates = session["vectors"]
    assert cat @ kitten > cat @ interest_rates
    assert costmodel.compile_summary()["flops_share"].iloc[0] > 0.5
    assert "bert.encoder.layer.0.output.dense" in set(pd.read_csv("runs/profile/profile.csv")["module"])
    assert (pd.read_csv("runs/latency/devices.csv")["predicted_us"] > 0).sum() == 3


def test_the_readme_shows_only_commands_that_a_tutorial_runs():
    def shown(*paths):
        blocks = [block for path in paths for block in CODE_BLOCK.findall(path.read_text())]
        return {tuple(command) for language, code in blocks if language == "console" for command in commands(code)}

    assert set() < shown(ROOT / "README.md") <= shown(*ROOT.glob("docs/tutorial-*.md"))
