"""Which tasks a model is scored on, how they are weighted, and how models are compared."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import costmodel
from costmodel.data.groups import load_groups
from costmodel.models.comparison import compare, seeds_in
from costmodel.models.evaluation import evaluate
from costmodel.models.experiments import train
from costmodel.models.storage import write_split
from costmodel.models.trees import Trees
from tests.command_line import run_command, succeed
from tests.support import H100, row, store

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")
TASKS = [f"linear-{m}x64x64" for m in range(64, 84)]
OTHER_GPU = replace(H100, name="other")


class Oracle(costmodel.RankingModel):
    """Knows that `row(index)` takes longer as the index grows, and is wrong on the tasks in `reversed_on`."""

    def __init__(self, reversed_on=()):
        self.reversed_on = reversed_on

    def score(self, task, device, schedules):
        order = [json.loads(row(index)["schedule"]) for index in range(8)]
        places = np.array([order.index(json.loads(schedule.json)) for schedule in schedules])
        return 1e6 * (places if task.name in self.reversed_on else -places)

    def save_weights(self, folder):
        return {}

    @classmethod
    def load_weights(cls, folder, state):
        return cls()


@pytest.fixture
def data(tmp_path):
    store(tmp_path / "data", [row(index, task=task) for task in TASKS for index in range(8)])
    return tmp_path / "data"


def trained(data, folder, trees=2, **options):
    model = Trees(trees=trees)
    split = train(model, data, **options)
    model.save(folder)
    write_split(folder, split)
    return split


def scored_tasks(evaluation):
    return tuple(sorted({item.group.task.name for item in evaluation.scored}))


def test_a_training_task_that_sampling_dropped_is_no_test_task(data, tmp_path):
    split = trained(data, tmp_path / "model", max_rows=12)
    assert len(costmodel.load_model(tmp_path / "model").provenance.tasks) < len(split.train)
    assert scored_tasks(evaluate([tmp_path / "model"], data)[0]) == split.test


def test_models_are_scored_on_what_all_of_them_hold_out(data, tmp_path):
    for name, test in {"a": TASKS[:4], "b": TASKS[2:6], "c": TASKS[6:8]}.items():
        trained(data, tmp_path / name, test=test)
    assert [scored_tasks(run) for run in evaluate([tmp_path / "a", tmp_path / "b"], data)] == [tuple(TASKS[2:4])] * 2
    with pytest.raises(costmodel.DatasetError, match="no test in common"):
        evaluate([tmp_path / "a", tmp_path / "c"], data)


def test_a_device_is_held_out(data, tmp_path):
    on_other = {"device": OTHER_GPU.name, "device_spec": OTHER_GPU.json}
    store(data, [row(index, task=task, **on_other) for task in TASKS[:3] for index in range(8)])
    trained(data, tmp_path / "model", test=["other"])
    assert list(costmodel.load_model(tmp_path / "model").provenance.devices) == [H100.name]
    (run,) = evaluate([tmp_path / "model"], data)
    assert list(run.by_device()) == ["other"]
    assert run.title == "3 tasks on the unseen other, 3 of them seen on other devices"


def test_a_task_counts_as_often_as_each_of_its_networks_runs_it(data, tmp_path):
    right, wrong = TASKS[:2]
    (tmp_path / "networks.csv").write_text(f"network,task,weight\na,{right},9\na,{wrong},1\nb,{wrong},5\n")
    succeed("import", f"networks={tmp_path / 'networks.csv'}", f"out={data}")
    (run,) = evaluate([Oracle(reversed_on=[wrong])], data, test=["a"])
    assert run.summary["top_1"] == pytest.approx((100 / (90 + 17) + 10 / 17) / 2)
    assert run.summary["unweighted_top_1"] == pytest.approx((20 / 27 + 10 / 17) / 2)
    assert run.metrics["by_network"]["b"]["top_1"] == pytest.approx(10 / 17)


def test_our_own_networks_weigh_their_layers():
    weights = {group.task.name: group.weights for group in load_groups("h100", max_rows=3000)}
    assert weights["linear-1024x2304x768"]["bert-base"] == 12
    assert weights["conv2d-b1-28x28x128-o128-f3s1"]["resnet-50"] == 3


def test_the_paired_interval_tells_a_real_gain_from_none(data):
    models = {
        "first": [Oracle(TASKS[:10])],
        "better": [Oracle()],
        "same": [Oracle(TASKS[:10])],
        "other half": [Oracle(TASKS[10:])],
        "erratic": [Oracle(), Oracle(TASKS)],
    }
    rows = {entry["model"]: entry for entry in compare(models, data, test=TASKS).rows}
    assert rows["better"]["top_1_gain"] == pytest.approx(7 / 17 / 2)
    assert 0 < rows["better"]["top_1_gain_interval"][0] < 7 / 17 / 2 < rows["better"]["top_1_gain_interval"][1]
    assert rows["same"]["top_1_gain_interval"] == pytest.approx([0, 0])
    for name in ("other half", "erratic"):
        low, high = rows[name]["top_1_gain_interval"]
        assert low < -0.1 and high > 0.1
    assert rows["erratic"]["std"]["top_1"] == pytest.approx(7 / 17 / 2**0.5)


def test_a_folder_of_models_is_compared_by_their_settings_with_the_baseline(data, tmp_path):
    for number, (trees, seed) in enumerate([(2, 0), (2, 1), (3, 0)]):
        trained(data, tmp_path / f"sweep/{number}", trees, seed=seed)
    assert [len(seeds) for seeds in seeds_in(tmp_path / "sweep").values()] == [2, 1]
    succeed("evaluate", f"dataset={data}", f"model=[{tmp_path / 'sweep'}]", f"out={tmp_path / 'scores'}")
    rows = json.loads((tmp_path / "scores/metrics.json").read_text())["comparison"]
    assert [(entry["model"].rpartition(": ")[2], entry["seeds"]) for entry in rows] == [
        ("trees as in 0", 2),
        ("trees as in 2", 1),
        ("analytic", 1),
    ]
    predictions = pd.read_parquet(tmp_path / "scores/predictions.parquet")
    assert predictions.groupby(["model", "run"]).size().tolist() == [4 * 8] * 4
    assert "On the same tasks" in (tmp_path / "scores/report.html").read_text()


def test_a_ranking_score_is_never_shown_as_a_time(data, tmp_path):
    own = f"+model._target_={__name__}.Oracle"
    succeed("train", f"dataset={data}", own, f"out={tmp_path / 'model'}")
    succeed("evaluate", f"dataset={data}", f"model={tmp_path / 'model'}", f"out={tmp_path / 'scores'}")
    metrics = json.loads((tmp_path / "scores/metrics.json").read_text())
    assert (metrics["top_1"], metrics["latency_error"], metrics["coverage"]) == (1, None, None)
    predictions = pd.read_parquet(tmp_path / "scores/predictions.parquet").query("model != 'analytic'")
    assert predictions["predicted_us"].isna().all() and predictions["score"].min() == pytest.approx(-7e6)
    assert "predicted µs" not in (tmp_path / "scores/report.html").read_text()


def test_a_ranking_model_guides_a_search_but_predicts_no_time():
    class DeepPipelinesFirst(costmodel.RankingModel):
        def score(self, task, device, schedules):
            return [schedule["stages"] for schedule in schedules]

    result = costmodel.tune("linear-8x2048x1536", 2, device="h100", model=DeepPipelinesFirst(), reuse=False)
    assert result.history[0].schedule["stages"] >= 5
    with pytest.raises(costmodel.ModelError, match="only ranks"):
        costmodel.tune("linear-9x2048x1536", 0, device="h100", model=DeepPipelinesFirst())


def test_a_users_predictions_beside_an_earlier_report_are_kept(data, tmp_path):
    (tmp_path / "scores").mkdir()
    (tmp_path / "scores/metrics.json").write_text('{"by_device": {}, "by_task": []}')
    (tmp_path / "scores/predictions.parquet").write_text("mine")
    status, printed = run_command("evaluate", f"dataset={data}", "model=analytic", f"out={tmp_path / 'scores'}")
    assert status and "could be lost" in printed
