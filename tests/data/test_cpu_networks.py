"""The shipped records of real networks' fused kernels, and the list of their tasks."""

import pandas as pd
import pytest

import costmodel
from costmodel.data.groups import task_index
from costmodel.data.splits import FUSED_TEST_NETWORKS, split_tasks
from tests.command_line import run_command, succeed
from tests.support import ROOT

TASKS = ROOT / "datasets/cpu-networks-tasks.csv"


@pytest.fixture(scope="module")
def listed():
    return pd.read_csv(TASKS)


def test_every_listed_task_has_labels_and_its_weight(listed):
    index = task_index("cpu-networks")
    columns = ["network", "task", "weight"]
    assert set(index[columns].itertuples(index=False)) == set(listed[columns].itertuples(index=False))
    assert index["rows"].sum() > 100_000 and index["task"].nunique() > 1000


def test_whole_architectures_are_held_out(listed):
    architectures = listed["network"].str.partition("-")[0]
    is_tested = architectures.isin({network.partition("-")[0] for network in FUSED_TEST_NETWORKS})
    assert set(split_tasks(task_index("cpu-networks")).test) == set(listed["task"][is_tested])


def test_a_listed_expression_is_collected_under_its_name(listed, tmp_path):
    row = listed[listed["network"] == "gpt_neox-1"].dropna().head(1)
    row.to_csv(tmp_path / "tasks.csv", sep=";", index=False)
    succeed("collect", f"tasks={tmp_path / 'tasks.csv'}", "programs=1", "device=cpu", f"out={tmp_path / 'data'}")
    columns = ["task", "network", "dtype", "sizes"]
    assert costmodel.read(tmp_path / "data", columns=columns).to_numpy().tolist() == row[columns].to_numpy().tolist()


@pytest.mark.parametrize("sizes", ['{"text": ', "[1]", '{"text": 1, "shapes": 2, "frozen": 3}', "[" * 5000])
def test_damaged_sizes_are_refused_with_their_line(sizes, tmp_path):
    pd.DataFrame({"task": ["expression-0"], "sizes": [sizes]}).to_csv(tmp_path / "tasks.csv", index=False)
    status, printed = run_command("collect", f"tasks={tmp_path / 'tasks.csv'}", f"out={tmp_path / 'data'}")
    assert status == 2 and "line 2" in printed
