"""Different tasks and devices never share a name, and a log is in a dataset once, whatever it was called before."""

import gzip
import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

import costmodel
from costmodel.data.groups import load_groups, task_index
from costmodel.data.identity import twins
from costmodel.data.logs.importer import import_logs
from costmodel.data.programs import programs_by_task
from costmodel.data.replay import recorded_devices
from costmodel.data.summary import summarise
from costmodel.data.validation import validate
from tests.command_line import run_command
from tests.data.samples import ansor, autotvm, cache, meta_schedule, t4, tar, workloads, write_files
from tests.support import row

RELEASED = Path(__file__).parent / "released"
RECORDS = "database_tuning_record.json"
WORKLOADS = "database_workload.json"


def counts(dataset):
    assert validate(dataset).faults == []
    records = costmodel.read(dataset, columns=["task", "device"])
    return {"rows": len(records), "tasks": records["task"].nunique(), "devices": records["device"].nunique()}


def names(dataset, column="task"):
    return sorted(set(costmodel.read(dataset, columns=[column])[column]))


@pytest.fixture(params=["together", "in turn"])
def import_twice(request, tmp_path):
    """Imports the files as a folder or one by one, and checks that doing so again changes nothing."""

    def import_twice(files, **options):
        logs = write_files(tmp_path / "logs", files)
        found = []
        for _ in range(2):
            for source in [logs] if request.param == "together" else [logs / name for name in files]:
                import_logs(source, tmp_path / "out", **options)
            found.append((counts(tmp_path / "out"), names(tmp_path / "out")))
        assert found[0] == found[1]
        return tmp_path / "out"

    return import_twice


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (["spmv_0.1.json", "spmv_0.5.json"], ["spmv_0.1", "spmv_0.5"]),
        (["conv/results.json", "gemm/results.json"], ["conv/results", "gemm/results"]),
        (["large/spmv.json", "small/spmv.json"], ["small/spmv", "spmv"]),
        (["a/x/results.json", "b/x/results.json"], ["b/x/results", "x/results"]),
    ],
)
def test_t4_files_of_one_device_are_different_tasks(import_twice, files, expected):
    dataset = import_twice({name: t4("ms", time, device="A100") for time, name in enumerate(files, 1)})
    assert names(dataset) == expected and counts(dataset)["rows"] == 4


def test_t4_files_of_one_name_on_named_devices_are_one_task(import_twice):
    dataset = import_twice({f"{gpu}/gemm.json": t4("ms", len(gpu), device=gpu) for gpu in ("k80", "v100")})
    assert counts(dataset) == {"rows": 4, "tasks": 1, "devices": 2}


@pytest.mark.parametrize("size", [None, "callable"])
def test_caches_that_state_no_size_are_different_tasks(import_twice, size):
    dataset = import_twice({f"run{time}.json": cache({"time": time}, problem_size=size) for time in (1, 2)})
    assert counts(dataset) == {"rows": 2, "tasks": 2, "devices": 1}


@pytest.mark.parametrize(
    ("second", "expected"),
    [
        (cache({"time": 1.1}, {"time": 2.1}), ["add-99"]),
        (cache({"time": 5}, {"time": 9}, device_name="Another GPU"), ["add-99"]),
        (cache({"time": 2}, {"time": 4}), ["add-99", "fp32/cache/add-99"]),
        (cache({"time": 1, "c": 0}, {"time": 2, "c": 0}, tune_params_keys=["b", "c"]), ["add-99", "fp32/cache/add-99"]),
    ],
    ids=["another run", "another device", "other times", "other knobs"],
)
def test_caches_of_one_name_and_size_are_one_task_unless_they_disagree(import_twice, second, expected):
    dataset = import_twice({"fp16/cache.json": cache({"time": 1}, {"time": 2}), "fp32/cache.json": second})
    assert names(dataset) == expected and counts(dataset)["rows"] == 4


@pytest.mark.parametrize(
    ("files", "devices"),
    [
        (["v100/logs/m.log", "k80/logs/m.log"], 2),
        (["a/runs/logs/m.log", "b/runs/logs/m.log"], 2),
        (["v100.log", "k80.log"], 2),
        (["显卡一/m.log", "显卡二/m.log"], 2),
        (["host/m.log", "host/n.log"], 1),
        (["a100_conv.log", "a100_gemm.log"], 1),
    ],
)
def test_logs_that_name_no_device_are_told_apart_by_where_they_lie(import_twice, files, devices):
    dataset = import_twice({name: [ansor(costs=[time]), ansor(8, error=4)] for time, name in enumerate(files, 1)})
    assert counts(dataset)["devices"] == devices and len(names(dataset, "status")) == 2
    assert len(costmodel.read(dataset).query("status != 'ok'")) == devices


def test_folders_in_one_archive_are_different_devices_with_their_figures(import_twice):
    packed = tar(ansor().encode(), "v100/logs/m.log", [("k80/logs/m.log", ansor().encode())])
    assert sorted(device.units for device in recorded_devices(import_twice({"all.tar": packed})).values()) == [13, 80]


def test_cleaning_a_devices_name_loses_only_case_and_separators(import_twice):
    given = ["GPU (1)", "gpu-1", "GPU 1+", "显卡一", "显卡二"]
    dataset = import_twice({f"{n}.json": cache({"time": n}, device_name=name) for n, name in enumerate(given, 1)})
    assert counts(dataset)["devices"] == 4 and "gpu-1" in names(dataset, "device")


def test_an_amd_gpu_is_shown_as_one_and_offered_no_cuda_kernel(tmp_path):
    given = ["AMD Radeon RX 7900", "MI50", "NVIDIA L4", "Some GPU", "V100"]
    files = {f"{name}.json": cache({"time": 1}, device_name=name) for name in given}
    import_logs(write_files(tmp_path / "logs", files), tmp_path / "out")
    summary = summarise(tmp_path / "out")
    assert summary.tables()["Devices"]["platform"].tolist() == ["rocm", "rocm", "cuda", "gpu", "cuda"]
    with pytest.raises(costmodel.DatasetError, match="mi50 is an AMD GPU"):
        programs_by_task(pd.DataFrame([row(0)]), summary.devices["mi50"])


def test_autotvms_keyword_arguments_tell_tasks_apart(import_twice):
    assert counts(import_twice({"a.log": [autotvm(), autotvm(layout="NHWC")]}))["tasks"] == 2


def test_a_workload_has_one_name_in_every_database(import_twice):
    first = [meta_schedule(0, [1]), meta_schedule(1, [2])]
    second = [meta_schedule(0, [20]), meta_schedule(1, [10]), meta_schedule(2, [30])]
    third = tar(meta_schedule(0, [100]).encode(), "db/runs.json", [("db/modules.json", workloads(11).encode())])
    files = {
        f"a/{RECORDS}": first,
        f"a/{WORKLOADS}": workloads(11, 22),
        f"b/{RECORDS}": second,
        f"b/{WORKLOADS}.gz": gzip.compress(workloads(22, 11, 33).encode()),
        "c.tgz": gzip.compress(third),
    }
    records = costmodel.read(import_twice(files, device="a100"))
    seconds = records.groupby("task")["latency_us"].agg(lambda times: sorted(times / 1e6))
    assert seconds.tolist() == [[1, 10, 100], [2, 20], [30]]


def test_records_are_never_paired_with_another_databases_workloads(tmp_path):
    files = {RECORDS: meta_schedule(0, [1]), WORKLOADS: workloads(11), "other_records.json": meta_schedule(0, [2])}
    report = import_logs(write_files(tmp_path / "logs", files), tmp_path / "out")
    assert counts(tmp_path / "out")["tasks"] == 2 and "other_records.json are in no file" in report.notes[0]


def test_a_kernel_named_like_an_operator_of_ours_is_still_the_other_tools(import_twice):
    (group,) = load_groups(import_twice({"a.json": cache({"time": 1}, kernel_name="softmax", problem_size=[8, 4])}))
    assert (group.task.name, group.task.extents) == ("softmax-8x4", (8, 4))


def test_a_name_of_the_users_that_pools_is_pointed_out(tmp_path):
    files = {f"{n}.json": cache({"time": n}, device_name=f"GPU {n}", problem_size=n) for n in (1, 2)}
    notes = import_logs(write_files(tmp_path / "logs", files), tmp_path / "out", device="d", task="t").notes
    assert "pools the logs of gpu-1, gpu-2" in notes[0] and "add-1, add-2" in notes[1]


def test_logs_that_moved_or_got_a_device_are_not_stored_twice(tmp_path):
    write_files(tmp_path / "here/logs", {"m.log": [ansor(), ansor(), ansor(error=4)], "gemm.json": t4("ms")})
    import_logs(tmp_path / "here", tmp_path / "out")
    tasks = names(tmp_path / "out")
    (tmp_path / "here").rename(tmp_path / "there")
    assert import_logs(tmp_path / "there", tmp_path / "out").rows_in_dataset == 5
    assert import_logs(tmp_path / "there", tmp_path / "out", device="mine").rows_in_dataset == 5
    assert names(tmp_path / "out", "device") == ["mine"] and names(tmp_path / "out") == tasks


@pytest.mark.parametrize("one_by_one", [False, True])
@pytest.mark.parametrize(("dataset", "device"), [("unnamed", None), ("named", "a100")])
def test_importing_again_into_a_released_dataset_corrects_its_names(tmp_path, dataset, device, one_by_one):
    old = shutil.copytree(RELEASED / dataset, tmp_path / "old")
    timings = costmodel.read(old)["latency_us"].dropna()
    trained_on = set(task_index(old)["task"])
    logs = RELEASED / "logs"
    for source in sorted(logs.rglob("*.*")) if one_by_one else [logs]:
        import_logs(source, old, device=device)
    import_logs(logs, tmp_path / "new", device=device)

    columns = ["task", "device", "schedule", "status", "latency_us"]
    corrected, fresh = (costmodel.read(each, columns=columns).sort_values(columns) for each in (old, tmp_path / "new"))
    assert corrected.reset_index(drop=True).equals(fresh.reset_index(drop=True))
    assert sorted(corrected["latency_us"].dropna()) == sorted(timings)
    assert twins(trained_on, names(old)) == names(old) != sorted(trained_on)


def test_a_log_that_grew_since_a_released_import_adds_only_its_new_records(tmp_path):
    old = shutil.copytree(RELEASED / "unnamed", tmp_path / "old")
    log = shutil.copytree(RELEASED / "logs", tmp_path / "logs") / "v100/logs/m.log"
    timings = costmodel.read(old)["latency_us"].count()
    log.write_text(log.read_text() + ansor(32) + "\n")
    import_logs(log, old)
    assert costmodel.read(old)["latency_us"].count() == timings + 1


def test_another_file_does_not_join_a_task_of_a_released_dataset(tmp_path):
    old = shutil.copytree(RELEASED / "named", tmp_path / "old")
    import_logs(write_files(tmp_path / "other", {"spmv_0.json": t4("ms", 99)}), old, device="a100")
    assert costmodel.read(old, task="other/spmv_0")["latency_us"].max() == 99_000
    assert json.loads(costmodel.read(old, task="spmv_0")["details"][0]) == {"counter": 7}


def imported_apart(tmp_path, times, **options):
    for name, time in zip("ab", times, strict=True):
        logs = write_files(tmp_path / f"logs-{name}", {"spmv.json": t4("ms", time, device="A100")})
        import_logs(logs, tmp_path / name, **options)
    return tmp_path / "a", tmp_path / "b"


def test_different_tasks_that_separate_imports_named_alike_are_not_pooled(tmp_path):
    first, second = imported_apart(tmp_path, (1, 50))
    with pytest.raises(costmodel.DatasetError, match="both have a task called spmv"):
        load_groups([first, second])
    status, printed = run_command("dataset", "merge", f"dataset={first}", f"out={second}")
    assert status == 2 and "both have a task" in printed and counts(second)["rows"] == 2


@pytest.mark.parametrize(("times", "task"), [((1, 1.1), None), ((1, 50), "mine")])
def test_runs_that_agree_or_that_the_user_named_alike_may_be_joined(tmp_path, times, task):
    (group,) = load_groups(imported_apart(tmp_path, times, task=task))
    assert group.latency_us.item() == pytest.approx(500 * sum(times))


def test_a_kernel_named_like_an_operator_of_ours_can_be_replayed(tmp_path):
    logs = write_files(tmp_path / "logs", {"a.json": cache({"time": 1}, kernel_name="softmax", problem_size=[8, 4])})
    import_logs(logs, tmp_path / "out")
    assert costmodel.tune("softmax-8x4", device="some-gpu", dataset=tmp_path / "out").latency_us == 1000
