"""Training away from the CPU."""

import numpy as np
import pytest
import torch

from costmodel.models.interface import Run, fit_model
from costmodel.models.metrics import Scored, summarise
from costmodel.models.muon import Muon
from costmodel.models.objective import Objective
from costmodel.models.registry import load_model, model_class
from costmodel.models.transfer import Adversary, Transfer


@pytest.mark.parametrize("kind", ["mlp", "transformer"])
def test_a_step_stays_on_the_networks_device(kind, groups):
    """The meta device holds no values, so a step fails there if it reads one back or mixes in a tensor of the host.

    The GNN cannot run there, since the size of its graph depends on values.
    """
    model, examples = load_model(kind).widened(groups[:2], Run())
    network = model.network.to("meta")
    random = np.random.default_rng(0)
    loss = Objective(network, examples)(examples.draw_lists(2, random))
    (loss + Adversary(examples, examples, 0.1)(network, random)).backward()
    optimiser = Muon(network)
    optimiser.choose_tickets(0.5)
    optimiser.step(1, rate=0.01)
    assert all(weight.grad.is_meta for weight in network.parameters())


@pytest.mark.parametrize(("epochs", "moves"), [(1, False), (2, True)])
def test_only_a_long_training_goes_to_the_gpu(groups, monkeypatch, epochs, moves):
    moved = []
    monkeypatch.setattr("costmodel.models.trainer.MIN_GPU_PROGRAMS", 2 * 20 * 16)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.nn.Module, "cuda", lambda network: moved.append(network))
    model = fit_model(model_class("mlp")(epochs=epochs, batch_size=16), groups[:1])
    assert (moved == [model.network]) == moves


def test_a_larger_batch_takes_fewer_steps(groups):
    totals = set()

    def note_steps(label, done, total):
        if label == "Training":
            totals.add(total)

    fit_model(model_class("mlp")(epochs=1, batch_size=128, depth=1), groups, Run(progress=note_steps))
    assert totals == {sum(len(group.schedules) for group in groups) // 128}


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")
@pytest.mark.parametrize("kind", ["mlp", "transformer", "gnn"])
def test_a_model_trains_resumes_and_transfers_on_a_gpu(kind, groups, tmp_path, monkeypatch):
    def error(model):
        return summarise([Scored.of(model, group) for group in groups[1::2]])["latency_error"]

    monkeypatch.setattr("costmodel.models.trainer.MIN_GPU_PROGRAMS", 0)
    run = Run(checkpoint=tmp_path / "checkpoint")
    model = fit_model(model_class(kind)(epochs=5), groups[::2], run)
    assert model.network.device.type == "cpu"
    assert error(model) < 0.7 * error(load_model("analytic"))
    resumed = fit_model(model_class(kind)(epochs=5), groups[::2], run)
    assert error(resumed) == pytest.approx(error(model))
    adapted = Transfer(method="moses", steps=10, adversarial=0.1).apply(model, groups[1::2], groups[::2])
    assert error(adapted) < error(load_model("analytic"))
