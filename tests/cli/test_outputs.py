"""No command writes over something of the user's."""

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

import costmodel
from tests.command_line import run_command, succeed
from tests.support import ROOT, row, store

REPLAY = "task=linear-64x64x64 device=h100 dataset=data model=analytic trials=1"


@pytest.fixture(autouse=True)
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "data", [row(index) for index in range(4)])


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def assert_refused(line, cause, folder):
    before = contents(folder)
    status, printed = run_command(*line.split())
    assert status == 2 and cause in printed, printed
    assert contents(folder) == before


@pytest.mark.parametrize(
    "line",
    [
        "dataset export dataset=data out=data",
        "dataset export dataset=data out=data/t4",
        "dataset export dataset=h100 out=data/t4",
        "train dataset=data model=analytic out=data",
        "train dataset=data model=analytic out=data/models/one",
        "transfer dataset=data model=mlp out=data",
        "evaluate dataset=data model=analytic out=data",
        "predict programs=data device=h100 model=analytic out=data/predicted.parquet",
        "leaderboard page=data/board.md",
        f"tune {REPLAY} out=data",
        f"export {REPLAY} out=data/kernel",
        f"passes module={ROOT / 'examples/network.py'} out=data",
    ],
)
def test_a_dataset_gets_no_files_that_pandas_would_take_for_shards(line, tmp_path):
    assert_refused(line, "would keep pandas from opening it", tmp_path)


def test_a_dataset_may_hold_a_hidden_folder_and_may_be_the_launch_folder(tmp_path, monkeypatch):
    succeed("train", "dataset=data", "model=analytic", "out=data/_model")
    assert len(pd.read_parquet("data")) == 4
    monkeypatch.chdir("data")
    succeed("train", "dataset=.", "model=analytic", "out=model")


@pytest.mark.parametrize("command", ["train", "transfer"])
def test_a_model_of_another_kind_is_kept(command, tmp_path):
    succeed("train", "dataset=data", "model=analytic", "out=model")
    assert_refused(f"{command} dataset=data model=mlp out=model", "holds a model of the kind analytic", tmp_path)
    with pytest.raises(costmodel.ModelError, match="another folder"):
        costmodel.load_model("mlp").save("model")
    succeed("train", "dataset=data", "model=analytic", "out=model")


def test_another_tools_model_json_is_kept(tmp_path):
    (tmp_path / "model.json").write_text('{"layers": []}')
    assert_refused("train dataset=data model=analytic out=.", "model.json would be lost", tmp_path)


@pytest.mark.parametrize("name", ["checkpoint.safetensors", "weights.safetensors"])
def test_another_tools_weights_are_kept(name, tmp_path):
    safetensors.numpy.save_file({"mine": np.ones(3)}, name)
    assert_refused("train dataset=data model=mlp out=.", f"{name} is of no model of ours", tmp_path)


@pytest.mark.parametrize(
    ("command", "name"),
    [("tune", "kernel.cu"), ("export", "launcher.py"), ("tune", "result.json"), ("export", "kernel.json")],
)
def test_a_users_own_source_is_kept(command, name, tmp_path):
    (tmp_path / name).write_text("mine")
    assert_refused(f"{command} {REPLAY} out=.", f"{name} is of no tuning result", tmp_path)


def test_a_result_may_be_replaced():
    for _ in range(2):
        succeed("tune", *REPLAY.split(), "out=.")


@pytest.mark.parametrize("name", ["launcher.py", "function.py"])
def test_a_users_module_beside_a_saved_result_is_kept(name, tmp_path):
    succeed("tune", *REPLAY.split(), "out=.")
    (tmp_path / name).write_text("mine")
    assert_refused("export result=. out=.", f"{name} is of no tuning result", tmp_path)


def test_saving_from_python_keeps_a_users_source_and_expands_a_tilde(tmp_path, monkeypatch):
    result = costmodel.tune("linear-64x64x64", 1, device="h100", dataset="data", model="analytic")
    (tmp_path / "kernel.cu").write_text("mine")
    with pytest.raises(costmodel.TuningError, match="could be lost"):
        result.save(".")
    assert (tmp_path / "kernel.cu").read_text() == "mine"
    monkeypatch.setenv("HOME", str(tmp_path))
    result.save("~/saved")
    assert (tmp_path / "saved/result.json").exists()


@pytest.mark.parametrize("name", ["metrics.json", "report.html"])
def test_an_evaluation_replaces_only_an_earlier_one(name, tmp_path):
    (tmp_path / name).write_text("{}")
    assert_refused("evaluate dataset=data model=analytic out=.", f"{name} is of no evaluation", tmp_path)


@pytest.mark.parametrize("line", [f"tune {REPLAY}", "dataset merge dataset=data"])
@pytest.mark.parametrize(("out", "cause"), [("file/folder", "is not a folder"), ("loop", "leads nowhere")])
def test_a_place_that_cannot_be_written_is_named_before_any_work(line, out, cause, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    assert_refused(f"{line} out={out}", cause, tmp_path)
