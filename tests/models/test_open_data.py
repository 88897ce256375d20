"""Records, features and datasets as a researcher opens them."""

import json

import numpy as np
import pytest
import torch
from torch_geometric.nn import GINEConv

import costmodel
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.models.feature_meanings import KNOBS
from costmodel.programs import catalog
from tests.data.samples import ansor, meta_schedule, write_files
from tests.support import H100, ROOT, row, store

TASK = "linear-8x2048x1536"


@pytest.fixture(scope="module")
def records():
    return costmodel.read("h100", task=TASK)


def test_a_row_gives_its_program_and_all_that_the_models_see(records):
    record = costmodel.Record(records[records["family"] == "mma"].iloc[0])
    assert (record.task.name, record.device.name, record.schedule.family) == (TASK, "h100", "mma")
    assert f"#define BM {record.schedule['bm']}\n" in record.source
    assert record.features["task.k"] == pytest.approx(np.log2(1 + 1536))
    assert record.tokens["knob.bn"] == pytest.approx([np.log2(1 + record.schedule["bn"])])
    graph = record.graph
    edges = {(graph.names[source], graph.names[target]) for source, target in graph.edge_index.T.tolist()}
    assert {("loop.k_steps", "operation.multiply"), ("operation.store", "storage.y")} <= edges
    assert graph.x[graph.names.index("loop.waves"), 0] == pytest.approx(record.features["loop.waves.0"])


def test_a_row_may_come_in_any_form_but_must_be_whole(records):
    forms = [records.iloc[3], records.iloc[3].to_dict(), list(records.head(4).itertuples())[3]]
    assert len({repr(costmodel.Record(form)) for form in forms}) == 1
    with pytest.raises(costmodel.DatasetError, match="lacks device_spec"):
        costmodel.Record(records.drop(columns="device_spec").iloc[0])
    with pytest.raises(costmodel.DatasetError, match="one row"):
        costmodel.Record(records)
    with pytest.raises(costmodel.TaskError, match="another version"):
        _ = costmodel.Record(records.iloc[0].to_dict() | {"family_version": 99}).source


@pytest.mark.parametrize(("task", "device"), [(TASK, "h100"), ("softmax-4x32", "cpu")])
def test_plan_features_takes_a_results_own_fields(task, device):
    result = costmodel.tune(task, 1, device=device, model="analytic")
    table = costmodel.plan_features(result.task, result.device, result.schedule)
    assert table[f"family.{result.schedule.family}"].tolist() == [1]
    assert table.equals(costmodel.plan_features(task, device, [result.schedule]))


def test_every_feature_of_our_families_has_a_meaning():
    names = set()
    for path in (ROOT / "datasets/models").glob("[cg]pu/mlp/model.json"):
        names.update(json.loads(path.read_text())["state"]["features"])
    for name, dtype in [
        ("softmax-64x1000", "float16"),
        ("linear-64x64x64", "float32"),
        ("attention-b1-h1-64x64x64", "float16"),
    ]:
        task = costmodel.task(name, dtype)
        names.update(costmodel.plan_features(task, H100, catalog.space(task, H100)[::7]))
    meanings = {name: costmodel.feature_meaning(name) for name in names}
    assert len(set(meanings.values())) == len(names) > 190
    assert [name for name, meaning in meanings.items() if "own parameter" in meaning] == []
    assert {knob for family in catalog.FAMILIES.values() for knob in family.knobs} <= KNOBS.keys()
    with pytest.raises(costmodel.ModelError, match="no feature"):
        costmodel.feature_meaning("loop.waves.3")


def test_every_feature_of_tvms_programs_has_a_meaning(tmp_path):
    logs = {"ansor.json": [ansor(2), ansor(4)], "database_tuning_record.json": [meta_schedule()]}
    import_logs(write_files(tmp_path / "logs", logs), tmp_path / "data", device="v100")
    groups = load_groups(tmp_path / "data")
    names = {name for g in groups for name in costmodel.plan_features(g.task, g.device, g.schedules)}
    assert len(groups) == 2 and any(name.startswith("fact.") for name in names)
    assert [name for name in names if "own parameter" in costmodel.feature_meaning(name)] == []


@pytest.fixture
def data(tmp_path):
    store(tmp_path, [row(index, task=f"linear-{m}x64x64") for m in range(64, 74) for index in range(7)])
    return tmp_path


def test_a_torch_dataset_is_split_and_batched_by_task(data):
    train, test = costmodel.ProgramDataset.split(data)
    assert (len(train), len(test)) == (56, 14) and test.feature_names == train.feature_names
    assert not {group.task for group in train.groups} & {group.task for group in test.groups}
    loader = train.loader(4)
    passes = [list(loader) for _ in range(2)]
    for batches in passes:
        assert len(batches) == len(loader) == 16 and all(len(batch["group"].unique()) == 1 for batch in batches)
        assert sorted(torch.cat([batch["latency_us"] for batch in batches]).tolist()) == sorted([*range(10, 17)] * 8)
    assert [batch["group"][0] for batch in passes[0]] != [batch["group"][0] for batch in passes[1]]
    assert train.kind_names[train[0]["kinds"][0]] == "knob.bk"
    assert costmodel.ProgramDataset.split(data, [])[1] is None


def test_a_graph_dataset_feeds_pytorch_geometric(data):
    train, _ = costmodel.GraphDataset.split(data, "linear-64x64x64")
    graphs = next(iter(train.loader(5, shuffle=False)))
    assert graphs.num_graphs == 5 and graphs.features.shape == (5, len(train.feature_names))
    assert graphs.latency_us.tolist() == train.groups[0].latency_us[:5].tolist()
    assert graphs.batch[graphs.edge_index[0]].equal(graphs.batch[graphs.edge_index[1]])
    layer = GINEConv(torch.nn.Linear(3, 8), edge_dim=4)
    assert layer(graphs.x, graphs.edge_index, graphs.edge_attr).shape == (graphs.num_nodes, 8)
