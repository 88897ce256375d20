import json

import numpy as np
import pytest

import costmodel
from costmodel.backends.cuda.backend import CudaBackend
from costmodel.models.registry import adapted_folder, load_model
from costmodel.programs import catalog
from costmodel.search.config import SearchConfig
from costmodel.search.ranking import choose_predictor, rank
from costmodel.search.space import SearchSpace
from tests.support import H100


def describe_model(folder, families, dtypes):
    load_model("analytic").save(folder)
    description = json.loads((folder / "model.json").read_text())
    description["provenance"] |= {"id": folder.name, "families": families, "dtypes": dtypes}
    (folder / "model.json").write_text(json.dumps(description))


def test_the_first_default_model_that_has_seen_the_families_and_the_dtype_answers(empty_database, monkeypatch):
    def answering(name, dtype):
        task = costmodel.task(name, dtype)
        return choose_predictor(task, H100, None, catalog.space(task, H100)).model_id

    gemm_families = list(CudaBackend.gemm_tiers[0])
    describe_model(empty_database / "first", gemm_families, ["float16"])
    describe_model(empty_database / "second", list(catalog.VERSIONS), ["float16", "bfloat16"])
    monkeypatch.setattr(CudaBackend, "default_models", (empty_database / "first", empty_database / "second"))
    assert answering("linear-64x64x64", "float16") == "first"
    assert answering("linear-64x64x64", "bfloat16") == answering("softmax-64x64", "float16") == "second"
    assert answering("linear-64x64x64", "float32") == "analytic"
    describe_model(adapted_folder(H100), gemm_families, ["bfloat16"])
    assert answering("linear-64x64x64", "bfloat16") == H100.name
    assert answering("linear-64x64x64", "float16") == "first"


def test_a_requested_model_answers_whatever_it_has_seen_and_warns():
    task = costmodel.task("softmax-64x64", "float16")
    with pytest.warns(costmodel.FarFromTraining):
        ranking = rank(task, H100, "trees")
    np.testing.assert_allclose(ranking.predicted_us, load_model("trees").predict(task, H100, ranking.schedules))
    assert (np.diff(ranking.predicted_us) >= 0).all() and set(ranking.schedules) == set(catalog.space(task, H100))


def test_a_guided_search_plans_its_candidates_once(monkeypatch):
    task = costmodel.task("linear-64x64x64", "float16")
    space = SearchSpace.listed(catalog.space(task, H100))
    planned = []
    plans = catalog.plans
    monkeypatch.setattr(catalog, "plans", lambda *arguments: planned.append(len(arguments[1])) or plans(*arguments))
    assert len(SearchConfig(model="analytic").strategy(task, H100, space).ask(2)) == 2
    assert planned == [len(space.candidates)]
