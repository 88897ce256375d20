"""A user's `nn.Module` under our trainer, the baselines that are built so, and what a run leaves."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from torch import nn

import costmodel
from costmodel.data.groups import load_groups
from costmodel.models.interface import Run, fit_model
from costmodel.models.losses import lambdarank_loss
from costmodel.models.metrics import Scored
from costmodel.models.registry import model_class
from costmodel.models.transfer import Transfer
from examples.own_network import TokenGru
from tests.command_line import run_command, succeed
from tests.support import row, store

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")
SMALL = {"batch_size": 32, "width": 16}


@pytest.fixture(scope="module")
def groups():
    return load_groups("h100", max_rows=1500)[::4]


@pytest.fixture
def data(tmp_path):
    store(tmp_path / "data", [row(index, task=f"linear-{m}x64x64") for m in range(64, 76) for index in range(8)])
    return tmp_path / "data"


def predictions(model, groups):
    return np.concatenate([model.predict(group.task, group.device, group.schedules) for group in groups[:3]])


class Tied(nn.Module):
    def __init__(self, features, outputs=1):
        super().__init__()
        self.entry = nn.Linear(features, 8)
        self.norm = nn.BatchNorm1d(8)
        self.first = self.second = nn.Linear(8, 8)
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, outputs))

    def forward(self, batch):
        return self.head(self.second(self.first(self.norm(self.entry(batch["features"]))).relu()))


def test_a_module_with_dropout_and_tied_weights_resumes_to_the_same_weights(groups, tmp_path):
    def stop_in_the_second_epoch(label, done, total):
        if label == "Training" and done > total // 2:
            raise KeyboardInterrupt

    whole = fit_model(costmodel.ModuleModel(Tied, epochs=2, batch_size=32), groups)
    resumed = costmodel.ModuleModel(Tied, epochs=2, batch_size=32)
    with pytest.raises(KeyboardInterrupt):
        fit_model(resumed, groups, Run(0, stop_in_the_second_epoch, tmp_path / "checkpoint"))
    points = []
    fit_model(resumed, groups, Run(0, checkpoint=tmp_path / "checkpoint", watch=points.append))
    assert [point.done for point in points] == [2]
    assert np.array_equal(predictions(resumed, groups), predictions(whole, groups))


def test_a_module_learns_is_stored_and_is_adapted_by_moses(groups, tmp_path):
    def error(model, groups):
        return np.mean([Scored.of(model, group).errors.mean() for group in groups])

    model = costmodel.ModuleModel(TokenGru, epochs=2, **SMALL)
    model.fit(groups)
    assert error(model, groups) < 0.8 * error(costmodel.load_model("analytic"), groups)
    model.save(tmp_path)
    assert np.array_equal(predictions(costmodel.load_model(tmp_path), groups), predictions(model, groups))
    target = load_groups("h200-32sm", max_rows=500)[::8]
    adapted = Transfer(method="moses", steps=10, adversarial=0.1).apply(model, target, groups[:2])
    assert error(adapted, target) < error(model, target)


@pytest.mark.parametrize("kind", ["tenset", "tlp"])
def test_a_baseline_learns_to_rank(groups, tmp_path, kind):
    fit_model(model_class(kind)(epochs=2, **SMALL), groups).save(tmp_path)
    model = costmodel.load_model(tmp_path)
    assert model.kind == kind and not model.predicts_latency and model.provenance.intervals == {}
    assert np.nanmean([Scored.of(model, group).rank_correlation() for group in groups]) > 0.5


def test_lambdarank_minds_the_top_and_ignores_what_is_masked():
    measured = torch.tensor([[1.0, 2, 4, 8]]).log()
    counted = torch.ones(1, 4, dtype=torch.bool)
    right, top_swapped, end_swapped = (
        lambdarank_loss(measured[:, order], measured, counted) for order in ([0, 1, 2, 3], [1, 0, 2, 3], [0, 1, 3, 2])
    )
    assert right < end_swapped < top_swapped / 10
    assert lambdarank_loss(measured[:, [1, 0, 2, 3]], measured, torch.tensor([[False, True, True, True]])) < 0.01
    assert lambdarank_loss(measured, measured, ~counted) == 0


@pytest.mark.parametrize(
    ("module", "settings", "cause"),
    [
        (nn.Linear, {}, "must take `features` or `kinds`"),
        ("os.system", {}, "not a subclass"),
        (Tied, {"depth": 2}, "does not take these settings"),
        (Tied, {"loss": "hinge"}, "one of both, latency"),
        (Tied, {"outputs": 2}, r"a number for each of 3 programs, not the shape \[3, 2\]"),
    ],
)
def test_a_wrong_module_is_refused_with_the_cause(groups, module, settings, cause):
    with pytest.raises(costmodel.ModelError, match=cause):
        costmodel.ModuleModel(module, **settings).fit(groups[:1])


def test_a_module_is_trained_by_its_target_and_the_run_leaves_its_record(data, tmp_path):
    out = tmp_path / "model"
    settings = ["+model._target_=examples.own_network.TokenGru", "model.epochs=2", "model.batch_size=16"]
    printed = succeed("train", f"dataset={data}", *settings, "model.width=64", "tensorboard=true", f"out={out}")
    assert costmodel.load_model(out).settings["width"] == 64  # although that is the transformer's default
    curves = pd.read_csv(out / "training/curves.csv")
    assert curves["epoch"].tolist() == [1, 2] and f"validation top-1 {curves['validation_top_1'][1]:.4f}" in printed
    assert yaml.safe_load((out / "training/config.yaml").read_text())["model"]["epochs"] == 2
    assert (out / "training/curves.png").read_bytes().startswith(b"\x89PNG")
    assert any(b"validation_top_1" in path.read_bytes() for path in out.glob("training/events.*"))


def test_a_datasets_identity_follows_its_measurements(data, tmp_path):
    def identity(dataset):
        succeed("train", f"dataset={dataset}", "model=trees", "model.trees=25", "test=none", f"out={tmp_path / 'm'}")
        return json.loads((tmp_path / "m/training/dataset.json").read_text())["sha256"]

    succeed("dataset", "merge", f"dataset={data}", f"out={tmp_path / 'copy'}")
    first = identity(data)
    assert identity(tmp_path / "copy") == first
    store(data, [row(9, task="linear-64x64x64")])
    assert identity(data) != first
    curves = pd.read_csv(tmp_path / "m/training/curves.csv")
    assert curves["trees"].tolist() == [20, 25] and curves["loss"].is_monotonic_decreasing


def test_a_users_own_training_folder_is_kept(data, tmp_path):
    (tmp_path / "m/training").mkdir(parents=True)
    (tmp_path / "m/training/config.yaml").write_text("mine")
    status, printed = run_command("train", f"dataset={data}", "model=trees", f"out={tmp_path / 'm'}")
    assert status == 2 and "could be lost" in printed
