"""Intervals, warnings, and training that is interrupted."""

from dataclasses import replace

import numpy as np
import pytest
import torch

import costmodel
from costmodel.models.interface import Run, fit_model
from costmodel.models.metrics import Scored, summarise
from costmodel.models.novelty import doubts
from costmodel.models.objective import Objective
from costmodel.models.registry import load_model, model_class
from costmodel.programs import catalog
from tests.support import A100, H100


@pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")
@pytest.mark.parametrize(("kind", "settings"), [("trees", {"trees": 40}), ("mlp", {"epochs": 6})])
def test_intervals_hold_most_programs_of_unseen_tasks(groups, kind, settings):
    model = fit_model(model_class(kind)(**settings), groups[::2])
    assert 0.85 < summarise([Scored.of(model, group) for group in groups[1::2]])["coverage"] < 0.96


def test_a_member_never_learns_from_its_fold(groups):
    model, examples = load_model("mlp").widened(groups[:8], Run())
    torch.nn.init.normal_(model.network.head.weight)
    Objective(model.network, examples)(examples.bounds[0] + np.arange(16)[None]).backward()
    learned = model.network.entry.weight.grad.flatten(1).any(1)
    assert learned.tolist() == [member != examples.fold[0] for member in range(4)]


def test_too_little_data_gives_no_interval(groups):
    few = groups[0].only(np.arange(9))
    model = fit_model(model_class("trees")(trees=2), [few])
    assert np.isnan(model.interval(few.schedules, few.latency_us)).all() and "no intervals" in model.provenance.note


@pytest.mark.parametrize(
    ("name", "dtype", "device", "causes"),
    [
        ("linear-100x1000x3000", "float16", replace(H100, name="another-h100"), []),
        ("linear-100x1000x3000", "float16", A100, ["a100 is unlike"]),
        ("linear-100x1000x3000", "float32", H100, ["simt family", "in float32"]),
        ("linear-9999999x8x8", "float16", H100, ["within 8 times the sizes"]),
    ],
)
def test_what_is_far_from_the_training_data_is_named(name, dtype, device, causes):
    task = costmodel.task(name, dtype)
    schedules = [schedule for schedule in catalog.space(task, device) if schedule.family in ("mma", "wgmma", "simt")]
    found = list(doubts(load_model("mlp").provenance, task, device, schedules))
    assert len(found) == len(causes) and all(map(str.__contains__, found, causes))


@pytest.mark.usefixtures("short_epochs")
@pytest.mark.parametrize("kind", ["transformer", "gnn"])
def test_interrupted_training_resumes_to_the_same_weights(groups, kind, tmp_path):
    checkpoint, steps = tmp_path / "checkpoint", []

    def train(seed=0, stop_at=None, checkpoint=checkpoint):
        def progress(label, done, total):
            if label == "Training":
                steps.append(done)
                if done == stop_at:
                    raise KeyboardInterrupt

        steps.clear()
        model = fit_model(model_class(kind)(epochs=2), groups[:8], Run(seed, progress, checkpoint))
        return model.predict(groups[9].task, H100, groups[9].schedules)

    whole = train(checkpoint=None)
    epoch_steps = len(steps) // 2
    with pytest.raises(KeyboardInterrupt):
        train(stop_at=epoch_steps + 2)
    assert np.array_equal(train(), whole) and steps[0] == epoch_steps + 1
    saved = checkpoint.read_bytes()
    for seed, contents in ((1, saved), (0, b"torn"), (0, saved[:-4096] + b"\1" * 4096)):
        checkpoint.write_bytes(contents)
        with pytest.warns(UserWarning, match="starts afresh"), pytest.raises(KeyboardInterrupt):
            train(seed=seed, stop_at=1)
