"""AutoHeuristic's logs. The times are made up."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import costmodel
from costmodel.data.groups import load_groups, task_index
from costmodel.data.logs.importer import import_logs
from costmodel.data.splits import split_tasks
from costmodel.data.validation import validate
from tests.data.samples import autoheuristic, triton_choice, write_files


@pytest.fixture
def imported(tmp_path):
    def imported(files, out="out", **options):
        report = import_logs(write_files(tmp_path / "logs", files), tmp_path / out, **options)
        if not report.statuses:
            return report, None
        assert validate(tmp_path / out).faults == []
        return report, costmodel.read(tmp_path / out).sort_values(["task", "family", "schedule"], ignore_index=True)

    return imported


def test_a_log_that_inductor_writes_is_read(tmp_path):
    from torch._inductor.autoheuristic.autoheuristic import AutoHeuristic
    from torch._inductor.autoheuristic.autoheuristic_utils import AHContext, AHMetadata

    context = AHContext()
    context.add_feature("m", 24)
    context.add_feature("arith_intensity", 1.5)
    context.add_feature("mat1_dtype", torch.bfloat16, is_categorical=True)
    writer = AutoHeuristic.__new__(AutoHeuristic)  # its constructor asks a GPU for these
    vars(writer).update(context=context, metadata=AHMetadata(101376, (8, 9), ["pad"], "pad_mm"), collected_feedback={})
    writer.log_path = str(tmp_path / "pad_mm.txt")
    writer.save_data("pad", 0.25)
    writer.save_data("orig", float("inf"))

    report = import_logs(tmp_path / "pad_mm.txt", tmp_path / "out", device="l4")
    failed, timed = (SimpleNamespace(**row) for row in costmodel.read(tmp_path / "out").to_dict("records"))
    assert not report.problems and (failed.status, failed.schedule) == ("failed", '{"choice":"orig"}')
    assert timed.task == "inductor pad_mm m=24 arith_intensity=1.5; mat1_dtype=bfloat16"
    assert (timed.dtype, timed.latency_us, json.loads(timed.device_spec)["units"]) == ("bfloat16", 250, 58)


def test_a_config_becomes_knobs_and_importing_again_adds_nothing(imported):
    log = autoheuristic([(triton_choice(bk=32), 0.5), (triton_choice(bk=32), 0.7), (triton_choice(bk=-1), 1)])
    _, rows = imported({"mm.txt": log})
    assert rows["family"].tolist() == ["triton", "triton_gemm", "triton_gemm"]
    assert json.loads(rows["schedule"][1]) == {"bm": 128, "bn": 64, "bk": 32, "stages": 3, "warps": 4}
    assert sorted(rows["latency_us"]) == [500, 700, 1000]
    assert len(imported({"mm.txt": log})[1]) == 3


def test_the_path_names_the_gpu_only_if_the_capability_agrees(imported):
    names = ["h100_mm.txt", "h100/hf.txt", "one/l4_mm.txt", "two/mm.txt"]
    report, rows = imported({name: autoheuristic(m=m, capability=(9, 0)) for m, name in enumerate(names, 1)})
    devices = dict(zip(rows["origin"], rows["device"], strict=True))
    assert devices["logs/h100_mm.txt"] == devices["logs/h100/hf.txt"] == "cuda-sm-90-h100"
    assert len(set(devices.values())) == 3 and len(report.made_up_devices) == 2
    units = {row.origin: json.loads(row.device_spec)["units"] for row in rows.itertuples()}
    assert (units["logs/h100_mm.txt"], units["logs/one/l4_mm.txt"]) == (132, 0)


@pytest.mark.parametrize(
    "saved",
    [
        lambda first, table: f"{first}\n{table.replace(',', ';').replace('0.5', '0,5')}".encode(),
        lambda first, table: f"My timings\n\n{first}\n\n{table}\n,,,\n".replace("\n", "\r\n").encode("utf-8-sig"),
        lambda first, table: ('"' + first.replace('"', '""') + '",,,\n' + table.replace("choice", "Choice")).encode(),
        lambda first, table: f"{first}\n{table.replace('True', 'TRUE')}".encode("utf-16"),
    ],
)
def test_a_log_as_a_spreadsheet_saves_it_reads_like_the_clean_one(imported, saved):
    log = autoheuristic([("extern_mm", 0.5)])
    _, clean = imported({"a100.txt": log})
    report, rows = imported({"a100.txt": saved(*log.split("\n", 1))}, out="saved")
    assert not report.problems and rows.equals(clean)


@pytest.mark.parametrize(
    ("damaged", "cause"),
    [
        (lambda log: log.split("\n", 1)[1], "lacks AutoHeuristic's first line"),
        (lambda log: log.replace("[8, 0]", '"8.0"'), "lacks AutoHeuristic's first line"),
        (lambda log: log.replace("\nm,", "\nrows,"), "lacks the column m"),
        (lambda log: log + "\n64,64", "malformed rows: 4"),
        (lambda log: log.replace("\n512,", "\nnan,"), "malformed rows: 3"),
        (lambda log: log.replace(",2048,", ",2.048,"), "malformed rows: 3"),
    ],
)
def test_damage_is_named(imported, damaged, cause):
    report, _ = imported({"mm.txt": damaged(autoheuristic())})
    assert cause in report.problems[0]


def test_a_shape_is_held_out_in_every_layout_and_dtype(imported, tmp_path):
    variants = {"a": {}, "b": {"dtype": "bfloat16"}, "c": {"stride": 1}, "d": {"m": 64}}
    _, rows = imported({f"{name}.txt": autoheuristic(**changes) for name, changes in variants.items()})
    split = split_tasks(task_index(tmp_path / "out"), [rows["task"][0]])
    assert (len(split.test), len(split.train)) == (3, 1)


def test_a_products_choices_have_plans_only_on_a_known_gpu(imported, tmp_path):
    choices = [triton_choice(16, 32, 16, warps=2), triton_choice(stages=2), triton_choice(), "extern_mm"]
    files = {"a100.txt": autoheuristic([(choice, 1) for choice in choices], m=4096)}
    imported(files)
    import_logs(write_files(tmp_path / "other", {"mm.txt": files["a100.txt"]}), tmp_path / "unknown")
    analytic = costmodel.load_model("analytic")
    (group,) = load_groups(tmp_path / "out")
    by_time = [group.schedules[row] for row in np.argsort(analytic.predict(group.task, group.device, group.schedules))]
    assert [each.get("stages") for each in by_time[:3]] == [None, 3, 2] and by_time[3]["bm"] == 16
    assert all(map(costmodel.feature_meaning, costmodel.plan_features(group.task, group.device, group.schedules)))
    (group,) = load_groups(tmp_path / "unknown")
    assert len(set(analytic.predict(group.task, group.device, group.schedules))) == 1
