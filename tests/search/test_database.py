"""`cache-format-1` is a cache folder as the first release wrote it, on the device below."""

import json
import multiprocessing
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import costmodel
from collectors.device import Device, Target
from collectors.measurement import CacheMode, Measurement, Status
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog, versions
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.database import SearchRecord, TuningDatabase
from costmodel.search.in_process import InProcessRunner
from costmodel.search.loop import Trial
from costmodel.search.network import NetworkScheduler
from costmodel.search.shapes import Problem, ShapeSearch
from costmodel.search.tuner import Tuner

EPYC = Device(
    name="amd-epyc-f25m1-2t",
    kind="cpu",
    model="AMD EPYC",
    arch="x86_64",
    units=2,
    clock_mhz=2400,
    near_bytes=32768,
    l2_bytes=524288,
    l3_bytes=33554432,
    isas=("avx2", "portable"),
)
TASK = costmodel.task("linear-21x22x23", "float32")
WORKED = Measurement(status=Status.OK, runs_us=(1.0,))
KERNEL = ["kernel source", "host", ["torch.float32"]]


@pytest.fixture
def released(empty_database):
    shutil.copytree(Path(__file__).with_name("cache-format-1"), empty_database, dirs_exist_ok=True)
    return empty_database


def search():
    runner = SimpleNamespace(
        device=EPYC,
        cache=CacheMode.COLD,
        replayed=False,
        clock_s=lambda: 0.0,
        candidates=lambda task: catalog.space(task, EPYC),
        measure=lambda task, schedules: [WORKED] * len(schedules),
    )
    return Tuner(Budget(3), SearchConfig(model="analytic")).search({TASK: 1}, runner)[TASK]


def edit(folder, table, change):
    (path,) = (folder / table).rglob("*.json")
    entry = json.loads(path.read_text())
    change(entry)
    path.write_text(json.dumps(entry))


def test_a_released_search_answers_and_becomes_a_winner(released):
    outcome = search()
    assert outcome.reused and len(outcome.record.history) == 3
    assert outcome.record.winner.latency_us == pytest.approx(2.336875)
    assert [winner.trial for winner in TuningDatabase().find_winners(TASK, EPYC)] == [outcome.record.winner]


def test_a_released_choice_is_taken(released, monkeypatch):
    monkeypatch.setattr("costmodel.search.network.rank_quickly", None)
    monkeypatch.setattr(catalog, "VERSIONS", versions.VERSIONS_AT_12 | {"chain": 12, "wgmma_wide": 0})
    task = costmodel.expression("Y[i] = relu(X[i])", {"X": (64,)}).with_dtype("float32")
    runner = InProcessRunner(Target(device=EPYC, hardware="cpu", driver=""), None)
    chosen = NetworkScheduler(runner, "analytic").choose({task: 1}, timed=False)
    assert str(chosen[task]) == "nest(axis=0, height=4, isa=avx2, threads=1, unroll=1, width=64)"


def test_released_shapes_and_device_features_are_read(released):
    problem = Problem({"n": 96}, {Schedule.of("triton", BLOCK=block): 96 // block for block in (1, 2, 4, 8, 16, 32)})
    for seed in range(3):
        (first,) = ShapeSearch(KERNEL).search(problem, 1, lambda _: 1.0, np.random.default_rng(seed))
        assert first["BLOCK"] == 4
    assert TuningDatabase().find_shapes(KERNEL)[0].latencies_us in ([1.0], [1.0, None, 5.0, 3.0, 13.0])
    assert TuningDatabase().find_device_features(EPYC)["fma_gflop_s"] == pytest.approx(116.347456)


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: entry["winner"].update(runs_us=[]),
        lambda entry: entry["winner"].update(runs_us=[], status="crashed"),
        lambda entry: entry["winner"].update(runs_us=[float("nan")]),
        lambda entry: entry["winner"]["schedule"].update(mr=[4]),
        lambda entry: entry["winner"]["schedule"].update(mr=999),
        lambda entry: entry["history"][1].update(runs_us=[0]),
        lambda entry: entry.update(history=[]),
        lambda entry: entry.update(trials=float("inf")),
        lambda entry: entry.clear(),
    ],
)
def test_a_damaged_search_is_a_miss(released, damage):
    edit(released, "results", damage)
    assert not search().reused
    assert search().reused


@pytest.mark.parametrize("damage", [{"trials": []}, {"sizes": {"n": None}}, {"trials": [["triton", {}, 0, -1.0]]}])
def test_a_damaged_shape_is_a_miss(released, damage):
    edit(released, "shapes", lambda entry: entry.update(damage))
    assert TuningDatabase().find_shapes(KERNEL) == []


def test_of_searches_that_end_together_in_many_processes_the_longest_stays(empty_database):
    trial = Trial(catalog.space(TASK, EPYC)[0], WORKED)

    def add(lengths):
        for length in lengths:
            TuningDatabase().add_search("race", SearchRecord([trial] * length, trial, length, 0))
            assert TuningDatabase().find_search("race").trials >= length

    context = multiprocessing.get_context("fork")
    processes = [context.Process(target=add, args=(range(40 - index, 0, -4),)) for index in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 4
    assert TuningDatabase().find_search("race").trials == 40
