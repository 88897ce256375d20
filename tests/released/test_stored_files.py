"""What an earlier release stored still opens, and gives the answers that it gave then. See README.md."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import costmodel
from collectors.device import Device
from costmodel.data.groups import load_groups, recorded_task
from costmodel.graphs.passes.selector import PassSelector, read_sequences
from costmodel.kernels.schedule import Schedule
from costmodel.shipped import shipped
from tests.command_line import succeed

FOLDER = Path(__file__).parent
ANSWERS = json.loads((FOLDER / "answers.json").read_text())
KINDS = ("analytic", "trees", "mlp", "transformer", "gnn")
# Another CPU or release of PyTorch adds a network's float32 terms in another order.
TOLERANCE = {"analytic": 1e-9, "trees": 1e-9, "mlp": 2e-5, "transformer": 2e-5, "gnn": 2e-5}

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")


@pytest.mark.parametrize("name", ["collected", "imported"])
def test_a_dataset_opens_whole(name):
    expected = ANSWERS[name]
    records = costmodel.read(FOLDER / name)
    assert set(records.columns) >= set(expected["columns"])
    assert records["status"].value_counts().to_dict() == expected["statuses"]
    assert records["family"].value_counts().to_dict() == expected["families"]
    assert f"{expected['records']} records are sound" in succeed("dataset", "validate", f"dataset={FOLDER / name}")


@pytest.mark.parametrize("name", ["collected", "imported"])
def test_a_dataset_gives_the_same_labels(name):
    labels = [(group.task.name, group.device.name, group.latency_us.tolist()) for group in load_groups(FOLDER / name)]
    assert labels == [(group["task"], group["device"], group["latency_us"]) for group in ANSWERS[name]["groups"]]


@pytest.mark.parametrize("name", ["collected", "imported"])
def test_a_dataset_replays_to_the_same_best_times(name):
    for group in ANSWERS[name]["groups"]:
        result = costmodel.tune(group["task"], 8, device=group["device"], dataset=FOLDER / name, model="analytic")
        assert result.latency_us == pytest.approx(group["replayed_best_us"]), group["task"]


def check_predictions(model, kind, dataset):
    for group, expected in zip(load_groups(FOLDER / dataset), ANSWERS[dataset]["groups"], strict=True):
        predicted_us = model.predict(group.task, group.device, group.schedules)
        np.testing.assert_allclose(
            predicted_us, expected["predicted_us"][kind], rtol=TOLERANCE[kind], err_msg=group.task.name
        )


@pytest.mark.parametrize("kind", KINDS)
def test_a_saved_model_predicts_the_same(kind):
    check_predictions(costmodel.load_model(FOLDER / "models" / kind), kind, "collected")


@pytest.mark.parametrize("kind", ANSWERS["interval_factors"])
def test_a_saved_model_has_the_same_intervals(kind):
    schedules = load_groups(FOLDER / "collected")[0].schedules[:1]
    ends = costmodel.load_model(FOLDER / "models" / kind).interval(schedules, np.ones(1))
    assert ends[:, 0].tolist() == ANSWERS["interval_factors"][kind]


@pytest.mark.parametrize("kind", KINDS)
def test_a_shipped_model_predicts_the_same_for_imported_programs(kind):
    check_predictions(costmodel.load_model(kind), kind, "imported")


@pytest.fixture(scope="module")
def cases():
    """Each task on each device, with its schedules and the rows that hold their answers."""
    table = pd.read_parquet(FOLDER / "predictions.parquet")
    cases = []
    for (name, dtype, device_spec), rows in table.groupby(["task", "dtype", "device_spec"]):
        task = recorded_task(name, dtype, rows["sizes"].iloc[0])
        schedules = list(map(Schedule.from_json, rows["family"], rows["schedule"]))
        cases.append((task, Device.from_json(device_spec), schedules, rows))
    return cases


@pytest.mark.parametrize("kind", KINDS)
def test_a_shipped_model_predicts_the_same(kind, cases):
    for task, device, schedules, rows in cases:
        predicted_us = costmodel.load_model(kind, device.kind).predict(task, device, schedules)
        np.testing.assert_allclose(predicted_us, rows[kind], rtol=TOLERANCE[kind], err_msg=f"{task} on {device.name}")


def test_plan_features_are_the_same(cases):
    for task, device, schedules, rows in cases:
        features = costmodel.plan_features(task, device, schedules).dropna(axis=1, how="all")
        expected = pd.DataFrame(map(json.loads, rows["features"]), dtype=np.float32).sort_index(axis=1)
        pd.testing.assert_frame_equal(features, expected, rtol=1e-6, atol=1e-6, obj=f"{task} on {device.name}")


def run_launcher(folder, *inputs):
    """Calls an exported kernel in a process of its own, which cannot import costmodel."""
    np.savez(folder / "inputs.npz", *inputs)
    script = """
import sys
sys.modules.update(costmodel=None, collectors=None)
import numpy as np, launcher
np.save("output.npy", launcher.kernel(*np.load("inputs.npz").values()))
"""
    subprocess.run([sys.executable, "-c", script], cwd=folder, check=True)
    return np.load(folder / "output.npy")


@pytest.mark.parametrize("stored", ["result", "exported"])
def test_a_tuned_chain_still_runs(stored, tmp_path):
    if stored == "result":
        succeed("export", f"result={FOLDER / stored}", f"out={tmp_path}")
    else:
        shutil.copytree(FOLDER / stored, tmp_path, dirs_exist_ok=True)
    task = costmodel.task("gatedmlp-4x8x16")
    random = np.random.default_rng(0)
    inputs = [random.standard_normal(shape, np.float32) for shape in task.input_shapes.values()]
    np.testing.assert_allclose(run_launcher(tmp_path, *inputs), task.reference(*inputs), atol=1e-3)


def test_a_tuned_kernel_of_a_users_still_runs(tmp_path):
    succeed("export", f"result={FOLDER / 'custom-result'}", f"out={tmp_path}")
    assert run_launcher(tmp_path, np.arange(4, dtype=np.float32)).tolist() == [0, 2, 4, 6]


def test_pass_records_open_and_choose_the_same_passes():
    expected = ANSWERS["passes"]
    records = read_sequences(FOLDER / "passes")
    assert records["passes"].map(list).tolist() == expected["sequences"]
    assert records["latency_us"].tolist() == expected["latency_us"]
    structure = json.loads(records["structure"][0])
    assert list(PassSelector.fit(records).choose(structure)) == expected["chosen"]
    shipped_records = read_sequences(shipped("datasets") / "_passes")
    assert list(PassSelector.fit(shipped_records).choose(structure)) == expected["chosen_by_shipped_records"]
