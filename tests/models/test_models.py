import os
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
import yaml

import costmodel
from costmodel.data.groups import Group, load_groups
from costmodel.models.features import Lowered
from costmodel.models.losses import latency_and_listwise_loss as loss
from costmodel.models.metrics import Scored, summarise
from costmodel.models.registry import known_device, load_model, model_class
from costmodel.models.structure import NESTS, READS, WRITES, edge_arrays, nodes
from costmodel.programs import catalog
from costmodel.shipped import shipped
from tests.command_line import succeed
from tests.support import H100, ROOT

LEARNED = {"trees": {"trees": 60}, "mlp": {"epochs": 5}, "transformer": {"epochs": 5}, "gnn": {"epochs": 5}}
SHIPPED = ["analytic", *LEARNED]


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


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("kind", LEARNED)
def test_training_repeats_from_its_seed(kind, groups):
    results = []
    for seed in (1, 1, 2):
        model = model_class(kind)(**dict.fromkeys(LEARNED[kind], 1))
        model.fit(groups[:3], seed=seed)
        results.append(scores(model, groups[3:4])["latency_error"])
    assert results[0] == results[1] != results[2]
    assert "no validation tasks" in model.provenance.note


@pytest.mark.parametrize("kind", SHIPPED)
@pytest.mark.parametrize("dataset", ["h100", "cpu"])
def test_a_shipped_model_ranks_its_records_whatever_the_order(kind, dataset):
    some = load_groups(dataset, max_rows=8000)[::8]
    model, group = load_model(kind, some[0].device.kind), some[0]
    assert scores(model, some)["rank_correlation"] > (0.6 if kind == "analytic" else 0.85)
    together = model.predict(group.task, group.device, group.schedules)
    alone = [model.predict(group.task, group.device, [schedule])[0] for schedule in group.schedules[::-7]]
    np.testing.assert_allclose(alone, together[::-7], rtol=1e-4)


@pytest.mark.parametrize("kind", SHIPPED)
@pytest.mark.parametrize("name", ["linear-1x128x1", "linear-65536x65536x65536", "conv2d-b1-1x1x8-o2-f1s1"])
def test_predictions_stay_finite_far_from_the_data(kind, name, cpu):
    for device in (H100, cpu.device):
        task = catalog.on_device(costmodel.task(name), device)
        predicted = load_model(kind, device.kind).predict(task, device, catalog.space(task, device)[::9])
        assert np.isfinite(predicted).all() and (predicted > 0).all()


@pytest.mark.parametrize(
    ("kind", "part", "min_error_ratio"),
    [
        ("transformer", "values", 3),
        ("transformer", "kinds", 3),
        ("gnn", "values", 3),
        ("gnn", "edges", 2),
        ("gnn", "edge_values", 1.15),
    ],
)
def test_the_shipped_models_rely_on_their_structure(kind, part, min_error_ratio, groups, monkeypatch):
    """With one part of the tokens or the graph blanked, the plan features alone must predict clearly worse."""
    model = load_model(kind, "cuda")
    error = scores(model, groups[::4])["latency_error"]
    encode = model.encode

    def encode_without_part(lowered):
        arrays = encode(lowered)
        return arrays | {part: np.zeros_like(arrays[part])}

    monkeypatch.setattr(model, "encode", encode_without_part)
    assert scores(model, groups[::4])["latency_error"] > min_error_ratio * error


@pytest.mark.parametrize("kind", ["mlp", "transformer", "gnn"])
def test_only_an_encoder_can_learn_a_schedules_cost_without_plan_features(kind, groups):
    """The made-up times are the estimate, tripled for tall tiles. Only tokens and graphs show a tile's height."""
    made_up = []
    for group in groups[:3]:
        group = group.only(np.flatnonzero([schedule.family == "wgmma" for schedule in group.schedules]))
        slowdown = np.array([3 if schedule["bm"] > 64 else 1 for schedule in group.schedules])
        estimate_us = Lowered.of(group.task, group.device, group.schedules).estimate_us()
        made_up.append(replace(group, latency_us=slowdown * estimate_us))
    model = model_class(kind)(plan_features=False, epochs=3, batch_size=64)
    model.fit([group.only(np.arange(0, len(group.schedules), 2)) for group in made_up])
    unseen = [group.only(np.arange(1, len(group.schedules), 2)) for group in made_up]
    error = scores(model, unseen)["latency_error"]
    assert error > 0.3 if kind == "mlp" else error < 0.15


def test_any_shipped_folder_is_a_models_name(tmp_path, monkeypatch):
    shutil.copytree(shipped("datasets") / "models", tmp_path / "models", copy_function=os.symlink)
    shutil.copytree(ROOT / "tests/released/models/mlp", tmp_path / "models/gpu/extra")
    monkeypatch.setattr("costmodel.models.registry.shipped", lambda name: tmp_path)
    model = load_model("extra")
    assert model.kind == "mlp"
    for name in model.provenance.devices:
        assert known_device(name, "extra").name == known_device(name).name == name
    with pytest.raises(costmodel.ModelError, match="no extra model ships for cpu"):
        load_model("extra", "cpu")
    assert "tasks" in succeed("evaluate", "dataset=h100", "model=extra", "test=linear-8x2048x1536", f"out={tmp_path}")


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
def test_the_command_line_has_the_librarys_defaults(kind):
    assert yaml.safe_load((ROOT / f"conf/train/model/{kind}.yaml").read_text()) == {
        "kind": kind,
        **model_class(kind)().settings,
    }
