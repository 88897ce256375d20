from dataclasses import replace

import numpy as np
import pytest

import costmodel
from costmodel.models import leaderboard
from costmodel.models.blend import Blend
from costmodel.models.interface import Run, fit_model
from costmodel.models.mlp import Mlp
from costmodel.models.transfer import Transfer
from costmodel.models.tree_data import LabelledFeatures
from costmodel.models.trees import Trees
from costmodel.programs import catalog
from costmodel.search.ranking import choose_predictor

pytestmark = pytest.mark.filterwarnings("ignore::costmodel.FarFromTraining")


def small_blend():
    return Blend("mlp", trees=10, epochs=1)


@pytest.fixture(scope="module")
def blend(groups):
    return fit_model(small_blend(), groups)


def predicted_us(model, group):
    return model.predict(group.task, group.device, group.schedules)


def test_it_is_the_mean_of_its_members_trained_alone(blend, groups):
    members = [fit_model(member, groups) for member in (Mlp(epochs=1), Trees(trees=10))]
    logs = [np.log(predicted_us(member, groups[0])) for member in members]
    np.testing.assert_allclose(np.log(predicted_us(blend, groups[0])), np.mean(logs, 0), atol=1e-9)
    highs = sorted(member.provenance.intervals[""][1] for member in members)
    assert highs[0] < blend.provenance.intervals[""][1] < highs[1]


def test_a_saved_blend_predicts_the_same_and_adapts_as_its_network(blend, groups, tmp_path):
    blend.save(tmp_path)
    opened = costmodel.load_model(tmp_path)
    np.testing.assert_array_equal(predicted_us(opened, groups[0]), predicted_us(blend, groups[0]))
    adapted = Transfer(steps=10).apply(opened, groups[:2])
    assert (adapted.kind, adapted.provenance.tasks) == ("mlp", blend.provenance.tasks)


def test_a_network_must_be_one_of_ours():
    with pytest.raises(costmodel.ModelError, match="network is 'trees', but must be one of mlp"):
        Blend("trees")


def test_a_board_reuses_only_members_of_the_same_settings_data_and_seed(blend, groups, tmp_path):
    def fitted(model, data=groups, seed=0):
        return leaderboard.cached_fit(model, data, Run(seed), tmp_path)

    first = fitted(Trees(trees=10))
    stored = fitted(small_blend())
    assert stored.trees.provenance.id == first.provenance.id
    np.testing.assert_allclose(predicted_us(stored, groups[0]), predicted_us(blend, groups[0]))
    others = [fitted(Trees(trees=9)), fitted(Trees(trees=10), groups[1:]), fitted(Trees(trees=10), seed=1)]
    assert len({model.provenance.id for model in (first, *others)}) == 4


def test_trees_are_not_stopped_by_an_error_that_a_task_shares(groups):
    two = [replace(group, latency_us=np.ones(2)) for group in groups[:2]]
    table = LabelledFeatures(two, np.empty((4, 0)), labels=np.zeros(4), weights=np.ones(4))
    assert table.stopping_loss(np.array([5.0, 5, -3, -3]))[1] == 0
    assert table.stopping_loss(np.array([4.0, 6, -3, -3]))[1] == 0.5


def test_a_board_can_learn_from_devices_that_it_does_not_score():
    board = leaderboard.Board(dataset="hopper", scored_on="h100")
    ((training, test),) = board.splits
    assert {group.device.name for group in test} == {"h100"} and len(test) == 25
    assert len({group.device.name for group in training}) == 3
    assert not {group.task.name for group in test} & {group.task.name for group in training}


@pytest.mark.parametrize("name", ["linear-8x640x512-frozen", "depthwise-b1-28x28x96-f3s1", "layernorm-64x384"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_shipped_blend_answers_on_a_cpu_in_both_dtypes(name, dtype, cpu):
    task = costmodel.task(name, dtype)
    predictor = choose_predictor(task, cpu.device, None, catalog.space(task, cpu.device))
    assert predictor.load().kind == "blend"


def test_every_feature_of_the_shipped_blend_has_a_meaning():
    assert all(map(costmodel.feature_meaning, costmodel.load_model("blend", "cpu").neural._feature_names))
