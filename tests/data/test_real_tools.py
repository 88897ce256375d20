"""Imports files that the installed TVM and Kernel Tuner write. The times that they are given are made up."""

import numpy as np
import pytest

import costmodel
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.data.validation import validate

# Kernel Tuner's C back end takes the time that a function returns.
SOURCE = 'extern "C" float softmax(float* x) { return 0.5f * block_size_x; }'
PARAMETERS = {"block_size_x": [1, 2, 3, 4]}


def imported(source, out, **options):
    report = import_logs(source, out, **options)
    assert not (report.problems or report.unsupported or report.notes or validate(out).faults)
    return costmodel.read(out)


def write_database(folder, sizes):
    """Each workload gets a success, a failure, and a record that has neither times nor a target."""
    tvm = pytest.importorskip("tvm")
    from tvm import te
    from tvm.s_tir import Schedule
    from tvm.s_tir import meta_schedule as ms

    def doubling(size):
        x = te.placeholder((size,), name="x")
        y = te.compute((size,), lambda i: x[i] * 2, name="y")
        return tvm.IRModule({"main": te.create_prim_func([x, y])})

    folder.mkdir(parents=True)
    database = ms.database.JSONDatabase(work_dir=str(folder))
    target = tvm.target.Target("nvidia/nvidia-a100")
    for size in sizes:
        module = doubling(size)
        workload = database.commit_workload(module)
        arguments = ms.arg_info.ArgInfo.from_prim_func(module["main"])
        for width, times_s, on in ((2, [size * 1e-6, len(sizes) * 1e-6], target), (4, [1e10], target), (8, None, None)):
            schedule = Schedule(module)
            (loop,) = schedule.get_loops(schedule.get_sblock("y"))
            blocks, threads = schedule.split(loop, schedule.sample_perfect_tile(loop, 2, 64, [size // width, width]))
            schedule.bind(blocks, "blockIdx.x")
            schedule.bind(threads, "threadIdx.x")
            database.commit_tuning_record(ms.database.TuningRecord(schedule.trace, workload, times_s, on, arguments))


def test_two_of_tvms_databases_share_their_workloads(tmp_path):
    write_database(tmp_path / "logs/first", [16, 32])
    write_database(tmp_path / "logs/second", [64, 32, 16, 8])
    records = imported(tmp_path / "logs", tmp_path / "out", device="a100")
    assert records["status"].value_counts().to_dict() == {"failed": 8, "ok": 6}
    groups = {group.task.extents[0]: group for group in load_groups(tmp_path / "out")}
    assert {size: group.latency_us.item() for size, group in groups.items()} == {8: 6, 16: 9.5, 32: 17.5, 64: 34}
    assert list(groups[16].schedules[0].values()) == [8, 2] and groups[16].device.units == 108


@pytest.fixture(scope="module")
def kernel_tuner_files(tmp_path_factory):
    """A cache and a T4 file of a run whose objective is no time, with both failures that Kernel Tuner survives."""
    kernel_tuner = pytest.importorskip("kernel_tuner")
    from kernel_tuner.backends.compiler import CompilerFunctions
    from kernel_tuner.file_utils import store_output_file

    compile_kernel, run_kernel = CompilerFunctions.compile, CompilerFunctions.run_kernel

    def compile_or_fail(self, instance):
        if instance.params["block_size_x"] == 3:
            raise RuntimeError("uses too much shared data")
        return compile_kernel(self, instance)

    def run_or_fail(self, function, arguments, threads, *others, **options):
        if threads[0] == 4:
            raise RuntimeError("too many resources requested for launch")
        return run_kernel(self, function, arguments, threads, *others, **options)

    folder = tmp_path_factory.mktemp("kernel_tuner")
    objective = {
        "objective": "speed",
        "objective_higher_is_better": True,
        "metrics": {"speed": lambda r: 1 / r["time"]},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(CompilerFunctions, "compile", compile_or_fail)
        patch.setattr(CompilerFunctions, "run_kernel", run_or_fail)
        results, _ = kernel_tuner.tune_kernel(
            "softmax", SOURCE, (8, 8), [np.zeros(4, np.float32)], PARAMETERS, lang="C", cache="cache.json", **objective
        )
        store_output_file("softmax.json", results, PARAMETERS, "speed")
    return folder


@pytest.mark.parametrize(("name", "task"), [("cache.json", "softmax-8x8"), ("softmax.json", "softmax")])
def test_kernel_tuners_files_give_every_record_with_its_status(kernel_tuner_files, tmp_path, name, task):
    records = imported(kernel_tuner_files / name, tmp_path).sort_values("block_size_x")
    assert records["status"].tolist() == ["ok", "ok", "compile_error", "run_error"]
    (group,) = load_groups(tmp_path)
    assert (group.task.name, group.latency_us.tolist()) == (task, [500, 1000])
