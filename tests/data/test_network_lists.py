"""Networks and their weights, from CSV files and from pickles in the form of TenSet's."""

import pickle
import random

import pytest

import costmodel
from costmodel.data.groups import load_groups
from costmodel.data.logs.network_lists import import_networks
from costmodel.data.logs.pickle_data import pickled_data
from costmodel.data.merging import merge
from tests.support import row, store

TENSET_NAME = "((resnet_50,[(1,3,224,224)]),cuda).task.pkl"


class SearchTask:
    def __init__(self, key):
        self.key = key

    def __getstate__(self):
        return {"compute_dag": object(), "workload_key": self.key, "target": "cuda", "task_input_names": []}


class Bomb:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w"), {"workload_key": "bomb"}


@pytest.mark.parametrize("protocol", range(pickle.HIGHEST_PROTOCOL + 1))
def test_a_pickle_is_read_without_running_it(tmp_path, protocol):
    twice = SearchTask('["a", 1]')
    tasks = [twice, SearchTask('["b", 2]'), twice, Bomb(tmp_path / "ran")]
    (tmp_path / TENSET_NAME).write_bytes(pickle.dumps((tasks, [1, 300, 2, 70_000]), protocol))
    weights = {'["a", 1]': 3, '["b", 2]': 300, "bomb": 70_000}
    assert import_networks(tmp_path, tmp_path / "data") == {"resnet_50-1x3x224x224-cuda": weights}
    assert not (tmp_path / "ran").exists()


def test_a_damaged_pickle_gives_data_or_a_value_error():
    whole = pickle.dumps(([SearchTask("a"), SearchTask("b")], [1, 2]))
    draw = random.Random(0)
    refused = 0
    for _ in range(2000):
        damaged = bytearray(whole)
        damaged[draw.randrange(len(whole))] = draw.randrange(256)
        try:
            pickled_data(bytes(damaged))
        except ValueError:
            refused += 1
    assert 200 < refused < 2000


@pytest.mark.parametrize(
    ("contents", "cause"),
    [
        (pickle.dumps(([SearchTask("a")], [1, 2])), "equally long"),
        (pickle.dumps(([SearchTask("a")], [0])), "no whole number"),
        (pickle.dumps(([3], [1])), "no workload_key"),
        (pickle.dumps(([SearchTask("a")], [1]))[:-9], "not a whole pickle"),
    ],
)
def test_a_wrong_pickle_is_refused_with_its_cause(tmp_path, contents, cause):
    (tmp_path / TENSET_NAME).write_bytes(contents)
    with pytest.raises(costmodel.DatasetError, match=cause):
        import_networks(tmp_path / TENSET_NAME, tmp_path / "data")


@pytest.mark.parametrize(
    "text",
    [
        "network,task,weight\nnet,linear-8x8x8,3\n",
        "\ufeffMy layers\r\nTask;Network;Count\r\n\r\nLinear-8x8x8;Net;3.0\r\n;;\r\n",
        "network\ttask\n" + "net\tlinear-8x8x8\n" * 3,
    ],
)
def test_a_csv_file_is_read_as_users_save_it(tmp_path, text):
    (tmp_path / "n.csv").write_text(text)
    assert import_networks(tmp_path / "n.csv", tmp_path / "data") == {"net": {"linear-8x8x8": 3}}


@pytest.mark.parametrize("weight", ["0", "-1", "1.5", "many", ""])
def test_a_wrong_weight_is_refused_with_its_line(tmp_path, weight):
    (tmp_path / "n.csv").write_text(f"network,task,weight\nnet,linear-8x8x8,{weight}\n")
    with pytest.raises(ValueError, match="line 2"):
        import_networks(tmp_path / "n.csv", tmp_path / "data")


def test_networks_survive_a_merge_and_two_under_one_name_are_refused(tmp_path):
    for name, weight in (("a", 2), ("b", 3)):
        store(tmp_path / name, [row(0, task="linear-64x64x64")])
        (tmp_path / "n.csv").write_text(f"network,task,weight\nnet,linear-64x64x64,{weight}\n")
        import_networks(tmp_path / "n.csv", tmp_path / name)
    merge(tmp_path / "a", tmp_path / "merged")
    assert load_groups(tmp_path / "merged")[0].weights["net"] == 2
    with pytest.raises(costmodel.DatasetError, match="different tasks"):
        merge(tmp_path / "b", tmp_path / "merged")
