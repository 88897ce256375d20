import json

import numpy as np
import pytest
import torch
import yaml

import costmodel
from costmodel.data.groups import Group, load_groups
from costmodel.models.features import Lowered
from costmodel.models.metrics import Scored, summarise
from costmodel.models.objective import loss
from costmodel.models.registry import CLASSES, load_model, model_class
from costmodel.models.structure import NESTS, READS, WRITES, edge_arrays, nodes
from costmodel.programs import catalog
from tests.support import H100, ROOT

LEARNED = {"trees": {"trees": 60}, "mlp": {"epochs": 5}, "transformer": {"epochs": 5}, "gnn": {"epochs": 5}}


@pytest.fixture(scope="module")
def groups():
    return load_groups("h100", max_rows=6000)


def scores(model, groups):
    return summarise([Scored(group, model.predict(group.task, group.device, group.schedules)) for group in groups])


@pytest.mark.parametrize("kind", LEARNED)
def test_a_model_learns_and_survives_saving(kind, groups, tmp_path):
    train, test = groups[::2], groups[1::2]
    model = model_class(kind)(**LEARNED[kind])
    model.fit(train)
    learned, analytic = scores(model, test), scores(load_model("analytic", "cuda"), test)
    assert learned["latency_error"] < 0.7 * analytic["latency_error"]
    assert learned["rank_correlation"] > analytic["rank_correlation"]
    assert "chosen on the validation tasks" in model.provenance.note
    model.save(tmp_path)
    assert {path.suffix for path in tmp_path.iterdir()} <= {".json", ".safetensors"}
    assert scores(load_model(tmp_path, "cuda"), test) == learned


@pytest.mark.parametrize("kind", LEARNED)
def test_training_repeats_from_its_seed(kind, groups, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    results = []
    for seed in (1, 1, 2):
        model = model_class(kind)(**dict.fromkeys(LEARNED[kind], 1))
        model.fit(groups[:3], seed=seed)
        results.append(scores(model, groups[3:4])["latency_error"])
    assert results[0] == results[1] != results[2]
    assert "no validation tasks" in model.provenance.note


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("dataset", ["h100", "cpu"])
def test_a_shipped_model_ranks_its_records_whatever_the_order(kind, dataset):
    some = load_groups(dataset, max_rows=8000)[::8]
    model, group = load_model(kind, some[0].device.kind), some[0]
    assert scores(model, some)["rank_correlation"] > (0.6 if kind == "analytic" else 0.85)
    together = model.predict(group.task, group.device, group.schedules)
    alone = [model.predict(group.task, group.device, [schedule])[0] for schedule in group.schedules[::-7]]
    np.testing.assert_allclose(alone, together[::-7], rtol=1e-4)


@pytest.mark.parametrize("kind", CLASSES)
@pytest.mark.parametrize("name", ["linear-1x128x1", "linear-65536x65536x65536", "conv2d-b1-1x1x8-o2-f1s1"])
def test_predictions_stay_finite_far_from_the_data(kind, name, cpu):
    for device in (H100, cpu.device):
        task = catalog.on_device(costmodel.task(name), device)
        predicted = load_model(kind, device.kind).predict(task, device, catalog.space(task, device)[::9])
        assert np.isfinite(predicted).all() and (predicted > 0).all()


@pytest.mark.parametrize(("kind", "part"), [("transformer", "values"), ("gnn", "values"), ("gnn", "edge_values")])
def test_the_neural_models_read_their_structure(kind, part, groups, monkeypatch):
    model, group = load_model(kind, "cuda"), groups[0]
    before, encode = model.predict(group.task, group.device, group.schedules), model.encode
    monkeypatch.setattr(
        model, "encode", lambda lowered: (arrays := encode(lowered)) | {part: arrays[part][::-1].copy()}
    )
    assert np.abs(model.predict(group.task, group.device, group.schedules) / before - 1).max() > 1e-4


def test_the_graph_is_the_loop_nest_and_its_data_flow():
    task = costmodel.task("linear-128x768x3072", "float16")
    lowered = Lowered.of(task, H100, catalog.space(task, H100)[:1])
    names = list(nodes(lowered.parts[0][2]))
    edges = {(names[a], names[b], kind) for a, b, kind in edge_arrays(lowered)["edges"][0]}
    assert edges >= {
        ("loop.waves", "loop.k_blocks", NESTS),
        ("loop.k_blocks", "operation.stream", NESTS),
        ("storage.x", "operation.stream", READS),
        ("operation.stream", "storage.x_tile", WRITES),
        ("storage.x_tile", "operation.multiply", READS),
    }


def test_the_loss_minds_the_fast_end_most():
    measured = torch.tensor([[0.0, 0.2, 2.0, 2.2]])
    every = torch.ones(1, 4, dtype=bool)
    assert loss(measured, measured, every) == loss(measured[:, [1, 0, 2, 3]], measured, measured > 1) == 0
    assert loss(measured[:, [1, 0, 2, 3]], measured, every) > 2 * loss(measured[:, [0, 1, 3, 2]], measured, every)


def test_top_k_sums_within_a_network_then_averages():
    def scored(network, measured, predicted):
        group = Group(costmodel.task(f"linear-{measured[0]}x1x1"), H100, (network,), [], np.array(measured, float))
        return Scored(group, np.array(predicted, float))

    result = summarise([scored("a", [1, 2], [2, 1]), scored("a", [8, 9], [8, 9]), scored("b", [3, 6], [6, 3])])
    assert result["top_1"] == pytest.approx((9 / 10 + 3 / 6) / 2)
    assert result["random_top_1"] == pytest.approx((9 / 10 + 3 / 4.5) / 2)
    assert result["top_5"] == result["random_top_5"] == 1
    assert result["latency_error"] == pytest.approx(3 / 6)


@pytest.mark.parametrize("kind", LEARNED)
def test_a_damaged_or_later_model_is_refused(kind, tmp_path):
    load_model(kind, "cpu").save(tmp_path)
    (weights,) = [path for path in tmp_path.iterdir() if path.name != "model.json"]
    weights.write_bytes(weights.read_bytes()[:-50])
    with pytest.raises(costmodel.ModelError, match="cannot read the model"):
        load_model(tmp_path, "cpu")
    (tmp_path / "model.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(costmodel.ModelError, match="format 2"):
        load_model(tmp_path, "cpu")


@pytest.mark.parametrize("kind", LEARNED)
def test_the_command_line_has_the_librarys_defaults(kind):
    assert yaml.safe_load((ROOT / f"conf/train/model/{kind}.yaml").read_text()) == {
        "kind": kind,
        **model_class(kind)().settings,
    }
