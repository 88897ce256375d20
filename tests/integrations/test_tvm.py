import json
import sys
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest

tvm = pytest.importorskip("tvm")
from tvm import te  # noqa: E402
from tvm.s_tir import meta_schedule as ms  # noqa: E402

from costmodel.integrations.tvm import MetaScheduleModel  # noqa: E402


def tile(schedule):
    block = schedule.get_sblock("y")
    i, j, k = (
        schedule.split(loop, schedule.sample_perfect_tile(loop, parts))
        for loop, parts in zip(schedule.get_loops(block), (4, 4, 2), strict=True)
    )
    schedule.reorder(i[0], j[0], i[1], j[1], k[0], i[2], j[2], k[1], i[3], j[3])
    schedule.parallel(schedule.fuse(i[0], j[0]))
    schedule.vectorize(j[3])


@pytest.fixture(scope="module")
def tuning():
    sys.modules.setdefault("tvm.s_tir.tensor_intrin", ModuleType("unused"))  # which takes a minute to import
    x, w, k = te.placeholder((64, 64), name="x"), te.placeholder((64, 64), name="w"), te.reduce_axis((0, 64), "k")
    y = te.compute((64, 64), lambda i, j: te.sum(x[i, k] * w[k, j], axis=k), name="y")
    context = ms.TuneContext(
        te.create_prim_func([x, w, y]),
        target=tvm.target.Target({"kind": "llvm", "num-cores": 2}),
        space_generator=ms.space_generator.ScheduleFn(tile, sch_rules=[], postprocs=[], mutator_probs={}),
        search_strategy="replay-trace",
        rand_state=1,
        num_threads=1,
    )
    context.pre_tuning(80, 80)
    return context, list(context.generate_measure_candidates())


def factors(candidate):
    return [decision for _, decision in candidate.sch.trace.as_json()[1]]


def test_it_prefers_whole_vectors_before_anything_is_measured(tuning):
    context, candidates = tuning
    scores, widths = MetaScheduleModel().predict(context, candidates), np.array([factors(c)[1][3] for c in candidates])
    assert scores.max() == 1 and np.median(scores[widths >= 8]) > 2 * np.median(scores[widths == 1])


def test_it_learns_through_tvms_own_interface_and_survives_saving(tuning, tmp_path):
    context, candidates = tuning
    times = np.array([1e-3 * factors(candidate)[1][3] for candidate in candidates])  # made up, against the estimate
    results = [ms.runner.RunnerResult([time], None) for time in times[:49]] + [ms.runner.RunnerResult(None, "failed")]
    model, restored = MetaScheduleModel(), MetaScheduleModel()
    ms.cost_model.CostModel.update(model, context, candidates[:50], results)
    scores = ms.cost_model.CostModel.predict(model, context, candidates[50:])
    assert np.corrcoef(np.log(scores), np.log(times[50:]))[0, 1] < -0.7
    model.save(str(tmp_path / "model"))
    restored.load(str(tmp_path / "model"))
    np.testing.assert_allclose(restored.predict(context, candidates[50:]), scores)
    (tmp_path / "model").write_text("{")
    with pytest.raises(RuntimeError, match="cannot read"):  # as which TVM passes every error on
        restored.load(str(tmp_path / "model"))


def test_workloads_of_one_name_and_signature_are_kept_apart_and_older_files_are_read(tuning, tmp_path):
    context, candidates = tuning
    x, w = te.placeholder((64, 64), name="x"), te.placeholder((64, 64), name="w")
    addition = te.create_prim_func([x, w, te.compute((64, 64), lambda i, j: x[i, j] + w[i, j], name="y")])
    other = SimpleNamespace(task_name=context.task_name, target=context.target, mod=tvm.IRModule({"main": addition}))
    model = MetaScheduleModel()
    for tuned in (context, other):
        model._inst.update(tuned, candidates[:1], [ms.runner.RunnerResult([1e-3], None)])
    assert len(model._inst.measured) == 2
    key, timings = next(iter(model._inst.measured.items()))
    (tmp_path / "old").write_text(json.dumps({"format": 1, "measured": {key.rpartition(" ")[0]: timings}}))
    restored = MetaScheduleModel()
    restored.load(str(tmp_path / "old"))
    np.testing.assert_allclose(restored.predict(context, candidates[:9]), model.predict(context, candidates[:9]))
