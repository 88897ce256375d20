"""Small logs of our own making, in each tool's format."""

import bz2
import gzip
import io
import json
import lzma
import math
import tarfile
import zipfile

import pandas as pd
import pytest

import costmodel
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.data.t4_export import export_t4
from costmodel.data.validation import validate
from costmodel.models.registry import model_class
from tests.support import command, row, store

CUDA = "cuda -keys=cuda,gpu -arch=sm_70"


def ansor(factor=4, costs=(1e-3, 3e-3), error=0, key=("matmul", 64, 32), version="v0.6"):
    steps = [["SP", 2, 0, 64, [factor, 2], 1], ["AN", 2, 0, 5], ["PR", 2, 0, "auto_unroll_max_step$16"]]
    return json.dumps({"i": [[json.dumps(key), CUDA], [[], steps]], "r": [costs, error, 1.5, 1700000000], "v": version})


def autotvm(costs=(2e-3,), error=0):
    config = {"index": 7, "entity": [["tile", "sp", [-1, 4, 2]], ["unroll", "ot", 512]]}
    task = [CUDA, "dense.cuda", [["TENSOR", [8, 16], "float32"]], {}]
    return json.dumps({"input": task, "config": config, "result": [costs, error, 0.5, 1700000000.5], "version": 0.2})


def meta_schedule(workload=0, costs=(1e-6, 2e-6, 6e-6)):
    trace = [[["SamplePerfectTile", ["l0"], [2, 64], ["v1", "v2"]]], [[0, [8, 2]]]]
    target = {"kind": "cuda", "keys": ["cuda", "gpu"], "arch": "sm_80"}
    return json.dumps([workload, [trace, costs, target, [["TENSOR", "float32", [16, 4]]]]])


def cache(*entries, **header):
    header = {"device_name": "Some GPU", "kernel_name": "add", "problem_size": 99, "tune_params_keys": ["b"], **header}
    return json.dumps({**header, "cache": {str(b): {"b": b, **entry} for b, entry in enumerate(entries)}}, indent=1)


def t4(unit="", value=2.0, name="time", **metadata):
    def result(block, invalidity, value):
        measurements = [{"name": "counter", "value": 7, "unit": ""}, {"name": name, "value": value, "unit": unit}]
        times = {"runtimes": [2.0], "compilation": 500}
        rest = {"timestamp": "2024-01-02 09:44:4 UTC", "objectives": [name], "measurements": measurements}
        return {"configuration": {"block": block}, "invalidity": invalidity, "times": times, **rest}

    return json.dumps({"results": [result(1, "correct", value), result(2, "compile", "Failed")], "metadata": metadata})


@pytest.fixture
def imported(tmp_path):
    def imported(content, name="log.json", **options):
        source = tmp_path / "logs" / name
        source.parent.mkdir(exist_ok=True)
        content = "\n".join(content) + "\n" if isinstance(content, list) else content
        source.write_bytes(content if isinstance(content, bytes) else content.encode())
        report = import_logs(source, tmp_path / "out", **options)
        if not report.statuses:
            return report, None
        assert validate(tmp_path / "out").faults == []
        return report, costmodel.read(tmp_path / "out")

    return imported


@pytest.mark.parametrize(
    ("lines", "family", "latency_us", "status", "knobs"),
    [
        ([ansor(), ansor(8, [1e10], 6)], "ansor", 2000, "build_timeout", {"step0.1": 4, "step2.0": 16}),
        ([autotvm(), autotvm([1e9], 4)], "autotvm", 2000, "run_error", {"tile.1": 4, "unroll": 512}),
        ([meta_schedule(), meta_schedule(0, [10**10])], "metaschedule", 3, "failed", {"step0.0": 8}),
    ],
)
def test_tvm_logs_give_the_mean_and_keep_failures(imported, tmp_path, lines, family, latency_us, status, knobs):
    report, records = imported(["# a comment", "", *lines], device="My V100")
    assert report.statuses == {"ok": 1, status: 1} and not report.problems
    assert records["latency_us"].dropna().tolist() == [latency_us]
    assert set(records["family"]) == {family} and set(records["device"]) == {"my-v100"}
    assert knobs.items() <= dict(load_groups(tmp_path / "out")[0].schedules[0]).items()


def test_both_key_forms_are_read_and_other_versions_are_counted(imported):
    old_autotvm = json.dumps({"i": ["cuda", "dense", [], {}, [], {}], "r": [[1], 0, 1, 1], "v": 0.1})
    report, records = imported([ansor(key=["h", 1, 2]), ansor(key=["h", [1, 2]]), old_autotvm, ansor(version="v9")])
    assert records["task"].nunique() == 2 and set(records["sizes"]) == {'{"size0": 1, "size1": 2}'}
    assert report.unsupported == {"AutoTVM 0.1": 1, "Ansor v9": 1} and not report.problems


def test_numbers_as_text_and_keys_of_any_form_are_read(imported):
    assert imported([ansor(costs=["0.002"], error="0", key=5)])[1]["latency_us"].tolist() == [2000]
    assert imported(cache({"time": "2.5"}, {"time": None}))[0].statuses == {"ok": 1, "invalid_time": 1}


def test_operators_with_equal_shapes_stay_apart(imported):
    assert imported([meta_schedule(0), meta_schedule(1)])[1]["task"].nunique() == 2


@pytest.mark.parametrize("form", ["python", "c++", "cache"])
def test_impossible_times_are_counted_and_give_no_label(imported, tmp_path, form):
    times = [0, -1, math.nan, math.inf, *range(1, 11)]
    lines = "\n".join(ansor(factor, [time]) for factor, time in enumerate(times))
    spelt = lines.replace("NaN", "-nan").replace("Infinity", "inf")
    report, _ = imported({"python": lines, "c++": spelt, "cache": cache(*({"time": time} for time in times))}[form])
    assert report.statuses == {"ok": 10, "invalid_time": 4}
    (group,) = load_groups(tmp_path / "out")
    assert len(group.latency_us) == 10 and group.latency_us.min() > 0


def test_a_cache_is_converted_once_and_missing_costs_stay_null(imported):
    full = {"time": 2, "times": [1, 1, 4], "compile_time": 500, "framework_time": 20, "strategy_time": 5, "watts": 9}
    _, records = imported(cache(full, {"time": 3}, {"time": "CompilationFailedConfig"}))
    assert records[["task", "device"]].iloc[0].tolist() == ["add-99", "some-gpu"]
    assert records["status"].tolist() == ["ok", "ok", "compile_error"]
    assert records.loc[0, ["latency_us", "compile_s", "overhead_s"]].tolist() == pytest.approx([2000, 0.5, 0.025])
    assert (records.loc[0, "schedule"], records.loc[0, "details"]) == ('{"b":0}', '{"watts":9}')
    assert records.loc[1, ["compile_s", "overhead_s"]].isna().all()


@pytest.mark.parametrize(
    ("content", "latency_us"),
    [
        (t4(timeunit="miliseconds"), 2000),
        (t4(timeunit="microseconds"), 2),
        (t4("Microseconds", name="TotalDuration"), 2),
    ],
)
def test_t4_finds_its_unit_and_its_objective(imported, content, latency_us):
    _, records = imported(content, "gemm.t4.json")
    assert records["status"].tolist() == ["ok", "compile_error"] and set(records["task"]) == {"gemm"}
    assert (records["latency_us"][0], records["measured_at"][0]) == (latency_us, pd.Timestamp("2024-01-02 09:44:04Z"))


@pytest.mark.parametrize("content", [t4(), t4(name="energy", timeunit="ms")])
def test_t4_never_guesses_that_a_number_is_a_time(imported, content):
    report, _ = imported(content)
    assert report.statuses == {"compile_error": 1} and report.unsupported.total() == 1


@pytest.mark.parametrize(
    ("content", "kept", "position"),
    [
        ("\n".join(map(ansor, (1, 2, 3)))[:-30], 2, "line 3 (a torn tail)"),
        ("\n".join([ansor(1), ansor(2)[:50], ansor(3)]), 2, "no whole record on line 2"),
        (cache({"time": 1}, {"time": 2}, {"time": 3})[:-12], 2, "torn tail from line 17"),
        (cache({"time": 1}, {"time": 2})[:-5] + ",\n", 2, "the 2 whole records were kept"),
    ],
    ids=["log", "middle", "cache", "unclosed"],
)
def test_a_cut_file_keeps_its_whole_records(imported, content, kept, position):
    report, records = imported(content)
    assert len(records) == kept and position in report.problems[0]


def test_a_cut_compressed_log_keeps_what_can_be_unpacked(imported):
    packed = gzip.compress("\n".join(map(ansor, range(3000))).encode())
    report, records = imported(packed[: len(packed) // 2], "log.gz")
    assert 1000 < len(records) < 2000 and "cut short" in report.problems[0]


def tar(data, name="inner/a b, (c).log"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for member, content in ((name, data), ("LICENSE", b"words\n")):
            info = tarfile.TarInfo(member)
            info.size = len(content)
            archive.addfile(info, io.BytesIO(content))
    return packed.getvalue()


def zipped(data, name="a.log"):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return packed.getvalue()


PACKINGS = {
    "a.LOG": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "a.gz": gzip.compress,
    "a.json.BZ2": bz2.compress,
    "a.tar.xz": lambda data: lzma.compress(tar(data)),
    "a.tgz": lambda data: gzip.compress(tar(gzip.compress(data), "../../a.gz")),
    "a.zip": zipped,
    "b.tar": lambda data: tar(zipped(data), "a.zip"),
}


@pytest.mark.parametrize("name", PACKINGS)
def test_any_packing_reads_like_the_plain_file(imported, name):
    report, records = imported(PACKINGS[name](f"{ansor(1)}\n{ansor(2)}\n".encode()), name)
    assert records["latency_us"].tolist() == [2000, 2000] and not report.problems


def test_endless_nesting_is_refused(imported):
    data = ansor().encode()
    for _ in range(6):
        data = tar(data, "a.tar")
    assert "packed more than 4 times" in imported(data, "a.tar")[0].problems[0]


def test_repeats_are_kept_and_importing_again_adds_only_what_is_new(imported):
    lines = [ansor(), ansor(), ansor(error=4), ansor(error=4)]
    assert [len(imported(log)[1]) for log in (lines, lines, [*lines, ansor(2)])] == [4, 4, 5]


def test_logs_with_equal_targets_are_not_taken_for_one_device(imported):
    imported(tar(ansor().encode()), "k80.tar")
    report, records = imported(tar(ansor().encode()), "v100.tar")
    assert set(records["device"]) == {"cuda-sm-70-k80", "cuda-sm-70-v100"} and report.made_up_devices


@pytest.mark.parametrize("kind", ["trees", "mlp", "transformer", "gnn"])
def test_every_model_learns_from_an_imported_log(imported, tmp_path, kind):
    imported([ansor(f, [1e-3 * f * size], key=("op", size)) for f in range(1, 33) for size in (1, 2, 4)])
    first, held_out, last = load_groups(tmp_path / "out")
    model = model_class(kind)(**({} if kind == "trees" else {"epochs": 3}))
    model.fit([first, last])
    predicted = model.predict(held_out.task, held_out.device, held_out.schedules)
    assert pd.Series(predicted).rank().corr(pd.Series(held_out.latency_us).rank()) > 0.9


def test_exported_t4_reads_back(tmp_path):
    store(tmp_path / "ours", [row(0), row(-1), row(1, status="wrong_result", latency_us=None), row(2, flags="busy")])
    assert export_t4(tmp_path / "ours", tmp_path / "t4") == 1
    import_logs(tmp_path / "t4", tmp_path / "back")
    back = pd.read_parquet(tmp_path / "back")
    assert sorted(back["status"]) == ["ok", "ok", "wrong_result"] and set(back["device"]) == {"h100"}
    assert sorted(back["latency_us"].dropna()) == pytest.approx([9, 10])
    assert {json.loads(text)["family"] for text in back["schedule"]} == {"mma", "wgmma"}


def test_the_command_reports_what_it_could_not_read(tmp_path):
    (tmp_path / "a.log").write_text(f"{ansor()}\n{ansor()[:40]}")
    (tmp_path / "notes.txt").write_text("nothing to see")
    done = command("import", "source=.", "out=data", cwd=tmp_path)
    assert "Read 1 records" in done.stdout and "a torn tail" in done.stderr and "notes.txt" in done.stderr
    refused = command("import", "source=notes.txt", "out=other", cwd=tmp_path)
    assert refused.returncode == 2 and "has no record of any" in refused.stderr and not (tmp_path / "other").exists()
