"""`costmodel adapt` with made-up times, so that which model is better is known."""

import errno
import itertools
from dataclasses import replace

import pytest

import costmodel
from costmodel.backends.cpu.backend import CpuBackend
from costmodel.cli.adapt import _replace_model
from costmodel.models.registry import adapted_folder, load_model
from costmodel.programs import catalog
from costmodel.search.database import TuningDatabase
from costmodel.search.ranking import default_models
from costmodel.search.runners import LiveRunner
from costmodel.transfer.adaptation import ModelScore


@pytest.mark.parametrize(
    ("challenger", "wins"),
    [((0.91, 0.9), True), ((0.89, 0.0), False), ((0.897, 0.1), True), ((0.903, 0.3), False), ((0.9, 0.2), False)],
)
def test_picks_decide_and_the_latency_error_breaks_a_tie(challenger, wins):
    assert ModelScore(*challenger).beats(ModelScore(0.9, 0.2)) == wins


@pytest.mark.usefixtures("short_validation")
@pytest.mark.parametrize("shipped_is_right", [True, False])
def test_an_adapted_model_serves_later_tuning_only_if_it_is_better(
    run_command, made_up_times, empty_database, monkeypatch, cpu, shipped_is_right
):
    shipped = load_model("mlp", "cpu")
    predicted = {}

    def latency_us(task, schedule):
        if task not in predicted:
            space = catalog.space(task, cpu.device)
            predicted[task] = dict(zip(space, shipped.predict(task, cpu.device, space), strict=True))
        # On the other device, the shipped model's favourites are the slowest programs.
        return predicted[task][schedule] if shipped_is_right else 1e4 / predicted[task][schedule]

    def candidates(_, task):
        """Of the families that the shipped model has seen, since it does not answer for any other."""
        return [s for s in catalog.space(task, cpu.device) if s.family in shipped.provenance.families]

    made_up_times(latency_us)
    monkeypatch.setattr(LiveRunner, "candidates", candidates)
    ticks = itertools.count(step=0.02)
    monkeypatch.setattr(LiveRunner, "clock_s", lambda _: next(ticks))
    monkeypatch.setattr(CpuBackend, "task_sizing", replace(CpuBackend.task_sizing, adapt_max_flops=4e6))
    monkeypatch.setattr(CpuBackend, "default_models", ("mlp",))
    TuningDatabase().add_device_features(cpu.device, {"fma_gflop_s": 1.0})

    printed = run_command(
        "adapt", "seconds=1.5", "device=cpu", "model=mlp", "method=finetune", "steps=40", "out=records"
    )
    assert "tasks kept aside" in printed and "fma_gflop_s" in printed
    saved = default_models(cpu.device)[0] == adapted_folder(cpu.device)
    assert saved == ("is better" in printed) == (not shipped_is_right)
    if saved:
        measured = set(costmodel.read("records")["task"])
        assert set() < measured - set(load_model(adapted_folder(cpu.device), "cpu").provenance.tasks) < measured


def test_a_model_that_cannot_be_saved_whole_leaves_the_earlier_one(tmp_path, monkeypatch):
    analytic = load_model("analytic")
    analytic.save(tmp_path)

    def fill_the_disk(folder):
        (folder / "weights").touch()
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(analytic, "save_weights", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        _replace_model(analytic, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["model.json"]
