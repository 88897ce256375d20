import json
import math
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.programs import catalog
from costmodel.search import runners, worker_pool
from costmodel.search.constraints import constrained
from costmodel.search.foreign_configs import distinct_schedules
from costmodel.search.gaussian_process import RelevanceProcess
from tests.support import A100, H100, T4, doubling, wait_until

TASK = costmodel.task("linear-128x768x3072", "float16")


def test_the_constraints_keep_a_twentieth_with_a_near_best_program_and_explain_the_rest():
    (group,), space = load_groups("h100", [TASK.name]), costmodel.constrained_space(TASK, device="h100")
    times = dict(zip(group.schedules, group.latency_us, strict=True))
    assert len(space.kept) <= len(times) / 20 and {*space.kept} ^ {*space.dropped} == {*times}
    assert min(map(times.get, space.kept)) < 1.03 * group.latency_us.min()
    narrow = next(
        s for s in times if s.family == "wgmma" and (s["bm"], s["bn"], s["bk"], s["stages"]) == (64, 16, 64, 2)
    )
    assert space.dropped[narrow].startswith("bytes in flight: too few")


@pytest.mark.parametrize("name", ["linear-1x1x1", "linear-3x4096x8", "conv2d-b1-7x7x3-o5-f3s1", "linear-9000x9000x64"])
def test_the_constraints_leave_something_on_every_device(name, cpu):
    for device in (H100, A100, T4, cpu.device):
        task = catalog.on_device(costmodel.task(name), device)
        schedules = catalog.space(task, device)
        assert 1 <= len(constrained(task, device, schedules).kept) <= max(1, len(schedules) / 20)


def test_a_workspace_limit_is_kept_to():
    task = "linear-1x4096x14336"
    limited, free = (costmodel.tune(task, 8, device="h100", workspace_bytes=limit) for limit in (0, None))
    assert (
        {trial.schedule["splits"] for trial in limited.history} == {1} != {t.schedule["splits"] for t in free.history}
    )
    with pytest.raises(costmodel.TaskError, match="needs a workspace of"):
        costmodel.tune("linear-64x64x64", device="cpu", workspace_bytes=0)


def test_a_model_verifies_only_what_its_draft_proposes():
    class Counting(costmodel.CostModel):
        def predict(self, task, device, schedules):
            asked.append(schedules)
            return np.arange(len(schedules), 0, -1.0)

    asked = []
    result = costmodel.tune(TASK, 0, device="h100", model=Counting(), draft="analytic")
    assert [len(schedules) for schedules in asked] == [256] and result.schedule == asked[0][-1]


@pytest.mark.parametrize("search", ["guided", "evolution", "ranked", "random"])
def test_asking_never_repeats_and_telling_checks_its_input(search):
    asking = costmodel.Search.of_task(TASK, device="h100", search=search, space="constrained", model="analytic")
    first, second = asking.ask(3), asking.ask(3)
    asking.tell(first, [None, 7.0, 9.0])
    rest = [schedule for _ in range(9) for schedule in asking.ask(20)]
    assert sorted(map(str, first + second + rest)) == sorted(
        map(str, costmodel.constrained_space(TASK, device="h100").kept)
    )
    assert (asking.best, asking.best_us) == (first[1], 7)
    for latencies, cause in (([math.nan], "None for a failure"), ([0], "positive"), ([1, 2], "but 2 latencies")):
        with pytest.raises(ValueError, match=cause):
            asking.tell(second[:1], latencies)


def test_evolution_climbs_a_space_too_large_to_list():
    def cost(knobs):
        return 1 + sum(abs(math.log2(knobs[name] / 16)) for name in "abcdefgh")

    knobs = dict.fromkeys("abcdefgh", tuple(2**power for power in range(10)))
    search, tried = costmodel.Search.of_knobs(knobs, lambda k: k["a"] <= k["b"]), []
    for _ in range(20):
        tried += (batch := search.ask(8))
        search.tell(batch, [cost(knobs) for knobs in batch])
    assert len(set(tried)) == 160 and all(knobs["a"] <= knobs["b"] for knobs in tried)
    assert search.best_us <= 3  # one in 700,000 is as good


def test_a_users_kernel_with_too_many_combinations_is_tuned_and_kept():
    small = doubling([""], n=33).kernel
    task = replace(small, knobs=dict.fromkeys(["CASE", *"ABCDEFG"], range(10)), constraints=[lambda k: k.A < 3]).task(
        n=33
    )
    result = costmodel.tune(task, 3, device="cpu")
    assert len(result.history) == 3 and all(trial.schedule["A"] < 3 for trial in result.history)
    assert costmodel.tune(task, 3, device="cpu").reused


def test_the_gradient_of_the_likelihood_is_right():
    random, process = np.random.default_rng(0), RelevanceProcess(np.array([0, 0, 1]), np.ones(2))
    tried, values = np.column_stack([np.arange(9) % 2, random.normal(size=(9, 3))]), random.normal(size=9)
    start = process._logs.copy()

    def likelihood(logs):
        process._logs = logs
        covariance = process._covariance(tried, tried) + np.exp(logs[-1]) * np.eye(9)
        return -(values @ np.linalg.solve(covariance, values) + np.linalg.slogdet(covariance)[1]) / 2

    gradient = process._gradient(tried, values)
    slopes = [(likelihood(start + step) - likelihood(start - step)) / 2e-5 for step in 1e-5 * np.eye(4)]
    np.testing.assert_allclose(gradient, slopes, rtol=1e-4)


def test_a_networks_budget_goes_where_the_time_is():
    small, large = "linear-512x512x512", "linear-4096x4096x4096"
    options = {"device": "h100", "model": "analytic"}
    trials = [len(result.history) for result in costmodel.tune_network([small, large], 24, **options)]
    often = [len(result.history) for result in costmodel.tune_network({small: 5000, large: 1}, 24, **options)]
    assert sum(trials) == sum(often) == 24 and trials[1] > 2 * trials[0] and often[0] > 2 * often[1]


@pytest.mark.parametrize(
    ("costs", "trials", "uncounted"),
    [
        ({"compile_time": 700, "benchmark_time": 300}, 5, ()),
        ({"compile_time": 500}, 10, ("checking and other overheads",)),
    ],
)
def test_a_replay_charges_the_recorded_costs_and_names_the_others(tmp_path, costs, trials, uncounted):
    entries = {str(b): {"b": b, "time": 1.0 + b, "times": [1e-3, 1e-3, 3.0 + 3 * b], **costs} for b in range(40)}
    header = {"device_name": "gpu", "kernel_name": "add", "tune_params_keys": ["b"]}
    (tmp_path / "cache.json").write_text(json.dumps({**header, "cache": entries}))
    import_logs(tmp_path / "cache.json", tmp_path / "data")
    result = costmodel.tune("add", seconds=4.9, device="gpu", dataset=tmp_path / "data")
    assert trials - 1 <= len(result.history) <= trials and result.uncounted == uncounted
    assert result.latency_us == 1000 * (1 + result.schedule["b"]) and not result.has_source


def test_a_budget_in_seconds_ends_a_live_search_and_is_kept(monkeypatch, made_up_times):
    made_up_times(lambda task, schedule: 1.0)
    ticks = iter(range(10**6))
    monkeypatch.setattr(runners.LiveRunner, "clock_s", lambda _: next(ticks))

    def tune(seconds):
        return costmodel.tune("linear-17x18x19", seconds=seconds, device="cpu", model="analytic")

    first, again, longer = tune(8), tune(8), tune(20)
    assert 1 < len(first.history) < len(longer.history) < 32 and again.reused and not longer.reused


def test_the_next_search_gets_the_same_worker_which_then_retires(monkeypatch):
    workers = []
    for idle_s in (3600, 0.01):
        monkeypatch.setattr(worker_pool, "MAX_IDLE_S", idle_s)
        with runners.open_runner("cpu") as runner:
            task = doubling([""])
            assert runner.measure(task, runner.candidates(task))[0].status == "ok"
            workers.append(runner.collector._worker)
    assert workers[0] is workers[1]
    wait_until(lambda: runner.collector._worker is None)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: costmodel.tune(TASK, trials=1.5), r"trials is 1\.5, but must be a whole number"),
        (lambda: costmodel.tune(TASK, trials="3"), "trials is '3'"),
        (lambda: costmodel.tune(TASK, trials=-1), "trials is -1"),
        (lambda: costmodel.tune(TASK, seconds="1"), "seconds is '1'"),
        (lambda: costmodel.tune(TASK, seconds=math.nan), "seconds is nan"),
        (lambda: costmodel.tune(TASK, seed=-1), "seed is -1"),
        (lambda: costmodel.tune(TASK, workspace_bytes=1e6), r"workspace_bytes is 1000000\.0"),
        (lambda: costmodel.tune_network([TASK], trials=2.5), r"trials is 2\.5"),
        (lambda: costmodel.tune_network({TASK: "2"}, device="cpu"), "has the count '2'"),
        (lambda: costmodel.Search.of_knobs({"a": [1, 2]}).ask(1.5), r"count is 1\.5"),
        (lambda: costmodel.Search.of_knobs({"a": [1, 2]}, seed=0.5), r"seed is 0\.5"),
        (lambda: costmodel.DynamicKernel("conv2d", stride=1.5), r"stride is 1\.5"),
    ],
)
def test_a_bad_number_is_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call()


def test_times_may_be_told_as_whole_numbers():
    search = costmodel.Search.of_knobs({"a": range(1, 13)})
    while batch := search.ask(3):
        search.tell(batch, [knobs["a"] for knobs in batch])
    assert search.best_us == 1


def test_configs_that_look_alike_as_knobs_stay_distinct():
    configs = [{"a": None}, {"a": "None"}, {"a": 1}, {"a": True}, {"a": 1.0}, {"a": 2}]
    schedules = distinct_schedules("other", configs)
    assert len(set(schedules)) == len(configs) and dict(schedules[-1]) == {"a": 2}
