from dataclasses import replace

import numpy as np
import pytest
import torch

import costmodel
from costmodel.data.groups import load_groups
from costmodel.models.interface import Run, fit_model
from costmodel.models.metrics import Scored, summarise
from costmodel.models.muon import Muon
from costmodel.models.network import batch_of
from costmodel.models.registry import load_model, model_class
from costmodel.models.transfer import Transfer
from costmodel.sampling import first_to_measure

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")


@pytest.fixture(scope="module")
def source():
    return load_groups("h200", max_rows=4000)[::2]


@pytest.fixture(scope="module")
def target():
    return load_groups("h200-32sm", max_rows=2500)


@pytest.fixture(scope="module")
def model(source):
    return fit_model(model_class("mlp")(epochs=4), source)


def error(model, groups):
    return summarise([Scored.of(model, group) for group in groups])["latency_error"]


@pytest.mark.parametrize(
    "settings",
    [{"method": "finetune"}, {"method": "moses"}, {"method": "moses", "adversarial": 0.1}, {"method": "joint"}],
)
def test_a_few_records_correct_a_model_and_leave_the_original(model, source, target, settings, tmp_path):
    before = error(model, target[1::2])
    Transfer(steps=60, **settings).apply(model, target[::2], source).save(tmp_path)
    adapted = load_model(tmp_path)
    assert error(adapted, target[1::2]) < 0.75 * before and error(model, target[1::2]) == before
    assert set(adapted.provenance.devices) == {"h200", "h200-32sm"} and {*adapted.provenance.tasks} > {
        *model.provenance.tasks
    }


@pytest.mark.parametrize("misleading", [False, True])
def test_a_transfer_that_harms_gives_way_to_training_from_scratch(model, target, misleading):
    few = target[::4]
    if misleading:  # on this made-up device, what was fastest is slowest
        few = [replace(group, latency_us=group.latency_us.mean() ** 2 / group.latency_us) for group in few]
    points = []
    kept = Transfer(steps=60).apply_unless_it_harms(model, few, run=Run(watch=points.append))
    assert kept.provenance.note.startswith("Trained from scratch" if misleading else "Adapted by finetune")
    assert ("h200" in kept.provenance.devices, points[-1].total) == ((False, 4) if misleading else (True, 10))


@pytest.mark.parametrize("kind", ["mlp", "transformer", "gnn"])
def test_a_gpu_model_takes_on_a_cpus_features_without_changing_and_then_learns_them(kind, target):
    model, cpu, gpu = load_model(kind, "cuda"), load_groups("cpu", max_rows=2000)[::4], target[0]
    wider, _ = model.widened(cpu, Run())
    np.testing.assert_allclose(*(m.predict(gpu.task, gpu.device, gpu.schedules) for m in (wider, model)), rtol=1e-4)
    assert error(Transfer(method="moses", steps=20, learning_rate=0.01).apply(model, cpu), cpu) < 0.8 * error(
        model, cpu
    )


def test_only_weights_with_a_ticket_take_steps_and_the_others_decay():
    layer = torch.nn.Linear(4, 1, bias=False)
    layer.weight.data, layer.weight.grad = torch.tensor([[1.0, 4, 2, -8]]), torch.tensor([[9.0, 1, 1, 1]])
    optimiser = Muon(layer)
    optimiser.choose_tickets(0.5)
    optimiser.step(1, rate=1.0, decay=0.25)
    np.testing.assert_allclose(layer.weight.data[0], [0.7, 3, 1.5, -8.3], rtol=1e-5)


def test_the_adversarial_term_draws_the_devices_together(model, source, target):
    def distance(adversarial):
        adapted = Transfer(method="moses", steps=60, adversarial=adversarial).apply(model, target[:7], source)
        sides = (
            adapted.network.hidden(batch_of(adapted.examples(g).arrays, slice(None))) for g in (source, target[:7])
        )
        return torch.dist(*(torch.nn.functional.layer_norm(side, side.shape[-1:]).mean(1) for side in sides))

    assert distance(3.0) < 0.7 * distance(0.0)


def test_the_controller_stops_measuring_early_and_fine_tuning_does_not(model):
    def tune(search):
        return costmodel.tune("linear-512x1536x8960", 16, device="h200-32sm", model=model, search=search)

    moses, plain, frozen = tune("moses"), tune("finetune"), tune("ranked")
    assert len(moses.history) in (7, 10, 13) and len(plain.history) == 16
    assert [trial.schedule for trial in plain.history] != [trial.schedule for trial in frozen.history]
    with pytest.raises(costmodel.ModelError, match="not the trees model"):
        costmodel.tune("linear-512x1536x8960", device="h200-32sm", model="trees", search="moses")


def test_two_in_three_first_measurements_are_the_models_favourites():
    order = first_to_measure(np.arange(1.0, 1001), np.random.default_rng(0))
    assert sorted(order) == list(range(1000)) and (order[:30] < 30).sum() in (20, 21, 22)
