import itertools
import json
import shutil
from dataclasses import replace
from datetime import datetime

import numpy as np
import pytest

import costmodel
from costmodel.data.replay import NotRecorded, ReplayRunner
from costmodel.kernels.schedule import Schedule
from costmodel.models.features import Lowered
from costmodel.models.registry import load_model
from costmodel.programs import catalog
from costmodel.sampling import SampledTask
from costmodel.search.budget import Budget
from costmodel.search.loop import TaskSearch, run_search
from costmodel.search.strategies.guided import GuidedSearch
from tests.support import H100, doubling, row, store

TASK = costmodel.task("linear-197x1024x4096", "float16")


def test_a_replay_answers_only_from_records():
    result = costmodel.tune(TASK, trials=6, device="h100")
    records = costmodel.read("h100", task=TASK.name).set_index(["family", "schedule"])["latency_us"]
    assert result.replayed and len({trial.schedule for trial in result.history}) == 6
    assert [t.latency_us for t in result.history] == [
        records[t.schedule.family, t.schedule.json] for t in result.history
    ]
    assert result.latency_us == min(trial.latency_us for trial in result.history)
    assert "__global__" in result.source
    with pytest.raises(costmodel.TuningError, match="replayed"):
        _ = result.kernel
    with pytest.raises(NotRecorded, match="never measured"):
        ReplayRunner("h100").measure(TASK, [Schedule.of("mma", bm=1)])
    with pytest.raises(NotRecorded, match="no cold records of linear-1x1x1"):
        costmodel.tune("linear-1x1x1", device="h100")


def test_a_replay_never_pools_two_sources_of_a_users_kernel(tmp_path):
    def record(version, year, latency_us):
        mine = {"task": "mine", "family": "mine", "family_version": version, "measured_at": datetime(year, 1, 1)}
        return row(latency_us=latency_us) | mine

    store(tmp_path, [record(9, 2020, 1.0), record(5, 2022, 30.0), record(7, 2021, 2.0)])
    with pytest.warns(UserWarning, match="only the last measured"):
        assert costmodel.tune("mine", device="h100", dataset=tmp_path).latency_us == 30


def test_only_the_asked_devices_rows_compete(tmp_path):
    store(tmp_path, [row(0), row(1), row(2, device="t4", latency_us=1.0), row(3, status="crashed", latency_us=None)])
    result = costmodel.tune("linear-64x64x64", trials=9, device="h100", dataset=tmp_path)
    assert (result.latency_us, len(result.history)) == (10, 3)


def test_no_trials_takes_the_models_first_pick():
    runner = ReplayRunner("h100")
    candidates = runner.candidates(TASK)
    first = candidates[np.argmin(load_model("mlp", "cuda").predict(TASK, runner.device, candidates))]
    assert costmodel.tune(TASK, trials=0, device="h100", model="mlp").schedule == first


def test_guided_search_beats_random_and_learns_past_a_poor_model():
    runner, ratios = ReplayRunner("h100"), []
    for name in (
        "linear-512x1536x8960",
        "linear-1576x3072x1024",
        "linear-64x8960x1536",
        "conv2d-b4-14x14x512-o512-f3s1",
    ):
        task = costmodel.task(name, "float16")
        candidates = runner.candidates(task)
        lowered, times = (
            Lowered.of(task, H100, candidates),
            np.array([m.latency_us for m in runner.measure(task, candidates)]),
        )
        # A model that is sure of the wrong thing: that fewer stages are much better.
        misled = lowered.estimate_us() * np.array([schedule["stages"] for schedule in candidates]) ** 0.5
        strategy = GuidedSearch(
            candidates, misled, lowered.features(sorted(lowered.feature_names())), np.random.default_rng(0)
        )
        run_search([pursuit := TaskSearch(task, strategy)], runner, Budget(32))
        found = pursuit.best_us
        guided, at_random = (
            costmodel.tune(task, trials=16, device="h100", model="analytic", search=search).latency_us
            for search in ("guided", "random")
        )
        ratios.append([found / times[np.argsort(misled)[:32]].min(), guided / at_random])
    assert (np.mean(ratios, 0) < 0.97).all()


@pytest.mark.parametrize(
    "name", ["linear-1x1x1", "linear-1x131x67", "conv2d-b2-9x7x3-o5-f3s2", "conv2d-b1-5x5x1-o1-f1s1"]
)
def test_tuning_gives_a_right_kernel(name):
    result = costmodel.tune(name, trials=2, device="cpu")
    x, w = (np.random.default_rng(1).standard_normal(shape, np.float32) for shape in result.task.input_shapes.values())
    np.testing.assert_allclose(result.kernel(x, w), result.task.reference(x, w), atol=1e-4)
    assert result.task.dtype == "float32" and result.latency_us > 0 and not result.replayed


def test_a_fast_wrong_program_is_never_returned():
    slow = "for (volatile int i = 0; i < 9999; i++) {}"
    task = doubling(["y[0] = 9;", "y[1] = 9;", slow, "*(volatile int*)8 = 1;"])
    assert [costmodel.tune(task, trials, device="cpu", reuse=False).schedule["CASE"] for trials in (0, 4)] == [2, 2]
    with pytest.raises(costmodel.TuningError, match=r"none of 2 programs.*wrong_result.*exceeds"):
        costmodel.tune(doubling(["y[0] = 9;", "y[1] = 9;"]), device="cpu")


def test_a_kept_result_answers_a_smaller_budget_and_a_larger_one_continues(empty_database, made_up_times):
    ticks = itertools.count(1.0)
    made_up_times(lambda task, schedule: next(ticks))

    def tune(trials, **options):
        return costmodel.tune("linear-21x22x23", trials, device="cpu", model="analytic", **options)

    first, smaller, larger = tune(4), tune(2), tune(6)
    assert (first.reused, smaller.reused, larger.reused) == (False, True, False)
    assert (smaller.schedule, smaller.latency_us) == (first.schedule, first.latency_us)
    assert [trial.latency_us for trial in larger.history[:4]] == [trial.latency_us for trial in first.history]
    assert len({trial.schedule for trial in larger.history}) == 6
    others = {"search": "random", "cache": "warm", "reuse": False, "workspace_bytes": 1 << 20, "space": "constrained"}
    assert not any(tune(1, **{name: value}).reused for name, value in others.items())
    for kept in (empty_database / "results").rglob("*.json"):
        kept.write_text(kept.read_text()[:-20])
    assert not tune(1).reused


def test_the_cache_folder_may_be_emptied_between_searches(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTMODEL_CACHE", str(tmp_path / "cache"))
    for _ in range(2):
        assert not costmodel.tune(doubling([""], n=55), device="cpu").reused
        shutil.rmtree(tmp_path / "cache")


def test_a_kept_winner_is_checked_again():
    task = doubling([""], n=77)
    costmodel.tune(task, device="cpu")
    with pytest.raises(costmodel.TuningError):
        costmodel.tune(replace(task.kernel, reference=lambda x, n: 3 * x).task(n=77), device="cpu")


def test_a_result_is_saved_with_its_source(tmp_path):
    result = costmodel.tune(TASK, trials=3, device="h100")
    result.save(tmp_path)
    saved = json.loads((tmp_path / "result.json").read_text())
    assert (saved["schedule"], saved["latency_us"], saved["replayed"]) == (
        dict(result.schedule),
        result.latency_us,
        True,
    )
    assert (tmp_path / saved["source"]).read_text() == result.source


def test_sampling_is_seeded_grows_and_can_follow_a_model():
    uniform = SampledTask(task=TASK, programs=60)
    assert (
        uniform.sample(H100)[:20]
        == replace(uniform, programs=20).sample(H100)
        != replace(uniform, programs=20, seed=1).sample(H100)
    )
    assert len(set(replace(uniform, programs=None).sample(H100))) == len(catalog.space(TASK, H100))
    times = costmodel.read("h100", task=TASK.name).set_index("schedule")["latency_us"]
    led = replace(uniform, model=load_model("mlp", "cuda"))
    medians = [
        times.reindex([program.schedule for program in sampled.sample(H100)]).median() for sampled in (led, uniform)
    ]
    assert medians[0] < 0.8 * medians[1]
