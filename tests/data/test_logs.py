"""Each format's records, damaged files, and packing."""

import bz2
import gzip
import io
import json
import lzma
import math
import random
import tracemalloc
import zipfile

import pandas as pd
import pyarrow as pa
import pytest

import costmodel
from costmodel.data.groups import load_groups
from costmodel.data.logs import archives, importer, json_document, json_lines
from costmodel.data.logs.device_names import Hardware
from costmodel.data.logs.importer import import_logs
from costmodel.data.logs.rows import success_columns
from costmodel.data.t4_export import export_t4
from costmodel.data.validation import validate
from costmodel.models.registry import model_class
from tests.data.samples import ansor, autotvm, cache, meta_schedule, t4, tar, write_files, zipped
from tests.support import command, row, store


@pytest.fixture
def imported(tmp_path):
    def imported(content, name="log.json", **options):
        source = write_files(tmp_path / "logs", {name: content}) / name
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


def test_a_message_quotes_only_a_printable_part_of_what_a_log_says(imported):
    (version,) = imported([ansor(version="\ud800" + "x" * 5000)])[0].unsupported
    assert version.startswith(r"Ansor \ud800xxx") and len(version) < 400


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
    details = json.loads(records.loc[0, "details"])
    assert (
        records.loc[0, "schedule"] == '{"b":0}' and details.keys() == {"watts", "path_hash"} and details["watts"] == 9
    )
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


PACKINGS = {
    "a.LOG": lambda data: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n"),
    "a.gz": gzip.compress,
    "a.json.BZ2": bz2.compress,
    "a.tar.xz": lambda data: lzma.compress(tar(data)),
    "a.tgz": lambda data: gzip.compress(tar(gzip.compress(data), "../../a.gz")),
    "a.txz": lambda data: lzma.compress(tar(data)),
    "a.tbz2": lambda data: bz2.compress(tar(data)),
    "a.tar.zst": lambda data: pa.compress(tar(data), "zstd", asbytes=True),
    "a.lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
    "a.lzma": lambda data: lzma.compress(data, lzma.FORMAT_ALONE),
    "no-suffix": lambda data: gzip.compress(tar(data)),
    "not-packed.gz": lambda data: data,
    "a.zip": zipped,
    "bzip2.zip": lambda data: zipped(data, method=zipfile.ZIP_BZIP2),
    "lzma.zip": lambda data: zipped(data, method=zipfile.ZIP_LZMA),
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


BOMBS = {
    "log.bz2": bz2.compress,
    "log.gz": gzip.compress,
    "deflate.zip": zipped,
    "bzip2.zip": lambda data: zipped(data, method=zipfile.ZIP_BZIP2),
    "nested.tgz": lambda data: gzip.compress(tar(zipped(data, method=zipfile.ZIP_STORED), "a.zip")),
}


@pytest.mark.parametrize("start", [ansor() + "\n", '{"results": [{"configuration": "'], ids=["log", "document"])
@pytest.mark.parametrize("name", BOMBS)
def test_a_bomb_is_refused_and_nothing_is_imported(imported, tmp_path, monkeypatch, name, start):
    monkeypatch.setattr(archives, "FREE_BYTES", 0)
    with pytest.raises(costmodel.DatasetError, match="unpacks to over 500 times its size"):
        imported(BOMBS[name](start.encode() + bytes(2 << 20)), name)
    assert not (tmp_path / "out").exists()


def test_a_gibibyte_line_is_refused_after_a_few_mebibytes(imported):
    packed = bz2.compress(b'{"results": [{"configuration": "') + bz2.compress(b"a" * (1 << 20)) * 1024
    tracemalloc.start()
    with pytest.raises(costmodel.DatasetError, match="unpacks to over"):
        imported(packed, "log.bz2")
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak_bytes < 50 << 20


def test_a_bomb_is_judged_by_the_part_of_it_that_has_been_read(imported, monkeypatch):
    monkeypatch.setattr(archives, "FREE_BYTES", 0)
    incompressible = random.Random(0).randbytes(100_000)
    with pytest.raises(costmodel.DatasetError, match="unpacks to over"):
        imported(bz2.compress(ansor().encode() + b"\n" + bytes(8 << 20)) + bz2.compress(incompressible), "log.bz2")


def test_endless_blank_lines_end_the_reading(imported):
    report, records = imported(ansor(1) + "\n" * 200_000 + ansor(2))
    assert len(records) == 1 and "was read no further" in report.problems[0]


@pytest.mark.parametrize(("filler", "cause"), [("[],", "little but brackets"), ("0,", "more than 50 records")])
def test_a_document_of_tiny_values_is_refused(imported, monkeypatch, filler, cause):
    monkeypatch.setattr(json_document, "MAX_ENTRIES", 50)
    assert cause in imported('{"results": [{"configuration": {}},' + filler * 100)[0].problems[0]


def test_an_overlong_line_costs_only_itself(imported, monkeypatch):
    monkeypatch.setattr(json_lines, "MAX_LINE_BYTES", 1000)
    report, records = imported([ansor(1), "x" * 5000, ansor(2), "{"])
    assert len(records) == 2 and report.problems == ["log.json has no whole record on line 2, 4"]


@pytest.mark.parametrize(("field", "value", "cause"), [(8, 1, "is encrypted"), (10, 9, "is compressed with Deflate64")])
def test_a_zip_member_that_cannot_be_opened_is_named_and_the_rest_is_read(imported, field, value, cause):
    with zipfile.ZipFile(packed := io.BytesIO(), "w") as archive:
        archive.writestr("first.log", ansor(1))
        archive.writestr("second.log", ansor(2))
    data = bytearray(packed.getvalue())
    data[data.index(b"PK\x01\x02") + field] = value  # in the first member's entry of the index
    report, records = imported(bytes(data), "a.zip")
    assert len(records) == 1 and report.problems[0].startswith(f"a.zip/first.log {cause}")


def test_a_packing_that_cannot_be_read_is_named(imported):
    assert "packed with 7-Zip" in imported(b"7z\xbc\xaf\x27\x1c" + bytes(30), "a.7z")[0].problems[0]


def test_more_repeats_than_a_dataset_can_number_are_left_out(imported):
    report, records = imported([ansor()] * 33_000)
    assert len(records) == 32_768 and "more than 32,768 times" in report.problems[0]
    with pytest.raises(costmodel.DatasetError, match="more than 32,768 repeats; nothing was changed"):
        imported([ansor(costs=[5e-3])])


def test_a_new_format_needs_only_its_class_and_the_registry(imported, monkeypatch):
    class Csv:
        def __init__(self, context):
            self.devices = context.devices

        def recognises(self, file):
            return file.head.startswith(b"tile,us")

        def rows(self, file):
            shared = {"task": "t", "sizes": "{}", "family": "csv", **self.devices.of_file(file, Hardware(name="A100"))}
            for tile, time in pd.read_csv(file.stream).itertuples(index=False):
                yield shared | success_columns(time, []) | {"schedule": json.dumps({"tile": tile})}

    monkeypatch.setattr(importer, "LOG_FORMATS", (*importer.LOG_FORMATS, Csv))
    _, records = imported("tile,us\n8,2.5\n", "a.csv")
    assert records[["device", "tile", "latency_us"]].to_numpy().tolist() == [["a100", 8, 2.5]]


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
    model = model_class(kind)(**({} if kind == "trees" else {"epochs": 3, "batch_size": 64}))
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


def test_exported_cache_modes_and_versions_stay_apart(tmp_path):
    store(tmp_path / "ours", [row(0), row(0, family_version=0), row(0, cache="warm")])
    export_t4(tmp_path / "ours", tmp_path / "t4")
    import_logs(tmp_path / "t4", tmp_path / "back")
    assert sorted(len(group.schedules) for group in load_groups(tmp_path / "back")) == [1, 2]


@pytest.mark.parametrize("out", ["ours", "ours/t4", "other", "link"])
def test_export_never_writes_into_a_dataset(tmp_path, out):
    store(tmp_path / "ours", [row(0)])
    store(tmp_path / "other", [row(0)])
    (tmp_path / "link").symlink_to(tmp_path / "ours")
    with pytest.raises(costmodel.DatasetError, match="set out= outside it"):
        export_t4(tmp_path / "ours", tmp_path / out)
    assert not list(tmp_path.rglob("*.json"))


def test_export_replaces_an_earlier_export_but_not_what_the_user_wrote(tmp_path):
    for index in range(2):
        store(tmp_path / "ours", [row(index)])
        export_t4(tmp_path / "ours", tmp_path / "t4")
    (path,) = (tmp_path / "t4").iterdir()
    assert len(json.loads(path.read_text())["results"]) == 2
    for edited in (path.read_text().replace('"correct"', '"runtime"', 1), "my notes"):
        path.write_text(edited)
        with pytest.raises(costmodel.DatasetError, match="that this export would lose"):
            export_t4(tmp_path / "ours", tmp_path / "t4")
        assert path.read_text() == edited


def test_the_command_reports_what_it_could_not_read(tmp_path):
    (tmp_path / "a.log").write_text(f"{ansor()}\n{ansor()[:40]}")
    (tmp_path / "notes.txt").write_text("nothing to see")
    done = command("import", "source=.", "out=data", cwd=tmp_path)
    assert "Read 1 records" in done.stdout and "a torn tail" in done.stderr and "notes.txt" in done.stderr
    refused = command("import", "source=notes.txt", "out=other", cwd=tmp_path)
    assert refused.returncode == 2 and "has no record of any" in refused.stderr and not (tmp_path / "other").exists()
