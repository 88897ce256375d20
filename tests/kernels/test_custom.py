import runpy
from dataclasses import replace

import numpy as np
import pytest

import costmodel
from costmodel.programs import catalog
from costmodel.search.config import SearchConfig
from costmodel.search.ranking import ANALYTIC, choose_predictor
from tests.command_line import run_command
from tests.support import H100, ROOT, measure

TRANSPOSE = runpy.run_path(str(ROOT / "examples/transpose.py"))["transpose"]
TOTAL = runpy.run_path(str(ROOT / "examples/total.py"))["total"]


def test_constraints_see_knobs_and_sizes(cpu):
    space = catalog.space(TRANSPOSE.task(rows=10, columns=9), cpu.device)
    assert len(space) == 20 and {schedule["TILE_ROWS"] for schedule in space} == {1, 8}


def test_an_edited_source_is_another_version():
    assert replace(TRANSPOSE, source=TRANSPOSE.source + " ").version != TRANSPOSE.version
    assert replace(TRANSPOSE, knobs={"PARALLEL": [0]}).version == TRANSPOSE.version


def test_an_operand_is_updated_in_place_once_a_call():
    twice = costmodel.CustomKernel(
        name="twice",
        language="c",
        source="void twice(int* x, int n) { for (TYPE i = 0; i < n; i++) x[i] *= 2; }",
        knobs={"TYPE": ["int", "long"]},
        arguments=lambda random, n: [costmodel.InOut(random.integers(9, size=n, dtype=np.int32)), np.int32(n)],
        reference=lambda x, n: 2 * x,
    )
    result = costmodel.tune(twice.task(n=3), device="cpu")
    assert [trial.status for trial in result.history] == ["ok", "ok"]
    x = np.ones(6, np.int32)
    result.kernel(x[::2])
    assert x.tolist() == [2, 1, 2, 1, 2, 1]


@pytest.mark.parametrize("name", ["rows", "nest", "winograd", "chain"])
def test_models_do_not_take_a_users_kernel_for_the_family_of_its_name(cpu, name):
    task = replace(TRANSPOSE, name=name).task(rows=10, columns=9)
    space = catalog.space(task, cpu.device)
    assert choose_predictor(task, cpu.device, None, space).model == ANALYTIC
    assert f"family.{name}" not in costmodel.plan_features(task, cpu.device, space)


def test_a_reference_that_changes_its_inputs_does_no_harm(collector):
    def reference(x, rows, columns):
        answer = x.T.copy()
        x[:] = 0
        return answer

    task = replace(TRANSPOSE, reference=reference).task(rows=4, columns=5)
    assert measure(collector, task, catalog.space(task, collector.target.device)[:1])[0].status == "ok"


@pytest.mark.parametrize("batch", [65_535, 65_536, 70_000])
def test_a_grid_past_cudas_limit_is_refused_up_front(batch):
    task = replace(TOTAL, grid=lambda p: (1, 1, p.n)).task(n=batch)
    if batch == 65_535:
        assert len(catalog.space(task, H100)) == 16
    else:
        with pytest.raises(costmodel.TaskError, match=rf"grid of \(1, 1, {batch}\), past CUDA's limit"):
            catalog.space(task, H100)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"name": "f(); int g"}, "not a C identifier"),
        ({"name": "mma"}, "built-in"),
        ({"knobs": {"A\n#include <x>": [1]}}, "not a C identifier"),
        ({"knobs": {"A": ["1\nint x;"]}}, "neither a number nor a C identifier"),
        ({"knobs": {"A": []}}, "needs a list of values"),
        ({"knobs": {"A": 4}}, "needs a list of values"),
        ({"knobs": {"A": [1, "one"]}}, "mixes numbers and words"),
        ({"knobs": {"rows": [1]}}, "both a size and a knob"),
        ({"language": "cuda"}, "needs grid= and block="),
        ({"constraints": [lambda p: False]}, "no combination of knobs"),
        ({"constraints": [lambda p: p.TILE]}, "no knob or size TILE"),
        ({"arguments": lambda random, size: []}, "do not suit transpose"),
        ({"arguments": lambda random, rows, columns: [np.ones(3)]}, "no Output or InOut"),
        ({"arguments": lambda random, rows, columns: [costmodel.Output(3), rows]}, r"argument 1 is a int.*np.int32"),
        ({"arguments": lambda random, rows, columns: [costmodel.Output(2**45)]}, "GiB to be checked"),
        ({"reference": lambda x, rows, columns: x}, r"returns shape \(4, 5\) for an argument of shape \(5, 4\)"),
        ({"reference": lambda x, rows, columns: None}, "returns nothing"),
        ({"reference": lambda x, rows, columns: x.T * np.nan}, "NaN or infinity"),
    ],
)
def test_a_faulty_definition_is_named(changes, cause):
    with pytest.raises((costmodel.TaskError, costmodel.DeviceError), match=cause):
        costmodel.tune(replace(TRANSPOSE, **changes).task(rows=4, columns=5), trials=1, device="cpu")


def filling(source="void fill(int* y) { *y = VALUE; }", **changes):
    definition = {
        "name": "fill",
        "language": "c",
        "source": source,
        "knobs": {"UNUSED": [0]},
        "arguments": lambda random: [costmodel.Output(1, "int32")],
        "reference": lambda: np.ones(1, np.int32),
    }
    return costmodel.CustomKernel(**definition | changes)


def test_an_edited_header_is_built_again(tmp_path):
    (tmp_path / "outer.h").write_text('#include "inner.h"')
    (tmp_path / "inner.h").write_text("#define VALUE 1")
    task = filling("#include <outer.h>\nvoid fill(int* y) { *y = VALUE; }", options=["-I", str(tmp_path)]).task()
    assert costmodel.tune(task, device="cpu").kernel() == 1
    (tmp_path / "inner.h").write_text("#define VALUE 22")
    with pytest.raises(costmodel.TuningError, match="wrong_result"):
        costmodel.tune(task, device="cpu")


@pytest.mark.parametrize(
    ("line", "options"),
    [
        ('#include "{}/a.h"', []),
        (" # include <a.h>", ["-I{}"]),
        ('#include "a.h"', ["--include-path={}"]),
        ("", ["-include", "{}/a.h"]),
        ("", ["--pre-include={}/a.h"]),
    ],
)
def test_the_version_follows_a_header_however_it_is_named(tmp_path, line, options):
    kernel = filling(line.format(tmp_path), options=[option.format(tmp_path) for option in options])
    versions = set()
    for text in ('#include "a.h"', "#pragma once"):
        (tmp_path / "a.h").write_text(text)
        versions.add(kernel.version)
    assert len(versions) == 2


def test_a_stored_search_answers_only_for_the_same_arguments():
    source = "void fill(int* y, int n) { while (n--) y[n] = 1; }"

    def is_reused(size):
        kernel = filling(
            source,
            arguments=lambda random: [costmodel.Output(size, "int32"), np.int32(size)],
            reference=lambda n: np.ones(n, np.int32),
        )
        return costmodel.tune(kernel.task(), device="cpu").reused

    assert [is_reused(size) for size in (1, 1, 1000)] == [False, True, False]


def test_a_search_that_the_first_release_stored_still_answers(monkeypatch):
    task = filling(options=["-DVALUE=1"]).task()
    key = SearchConfig.key
    with monkeypatch.context() as released:
        released.setattr(SearchConfig, "key", lambda *given: dict(list(key(*given).items())[:-1]))
        costmodel.tune(task, device="cpu")
    assert costmodel.tune(task, device="cpu").reused


def test_two_tasks_that_records_could_not_tell_apart_are_refused(tmp_path):
    (tmp_path / "two.py").write_text(
        f"import dataclasses, runpy\nfirst = runpy.run_path({str(ROOT / 'examples/transpose.py')!r})['transpose']\n"
        "TASKS = [kernel.task(rows=2, columns=3) for kernel in (first, dataclasses.replace(first))]"
    )
    status, printed = run_command("collect", f"kernel={tmp_path}/two.py", "device=cpu", f"out={tmp_path}/out")
    assert status == 2 and "would be pooled" in printed
