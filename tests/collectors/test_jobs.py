"""Whatever ends a job, the folder opens and the same command finishes it without duplicates."""

import os
import random
import resource
import signal
import subprocess
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import pandas as pd
import pytest

import costmodel
from collectors.collector import Settings
from collectors.job import Job
from collectors.measurement import CacheMode
from collectors.schema import KEY
from collectors.shards import list_shards
from costmodel.data.validation import validate
from costmodel.sampling import SampledTask
from tests.support import COMMAND, command, doubling, processes_with, wait_until

HEADERS = "#include <fcntl.h>\n#include <stdlib.h>\n#include <unistd.h>"
TASKS = f"task=[{','.join(f'linear-{m}x100x260' for m in range(40, 52))}]"


def collect(out, *more):
    return ["collect", TASKS, "programs=25", "device=cpu", f"out={out}", *more]


def assert_whole(out, rows=300):
    records = pd.read_parquet(out)
    assert len(records) == len(records.drop_duplicates(list(KEY))) == rows
    assert set(records["status"]) == {"ok"}
    assert validate(out).faults == []


def job(cpu, out, programs=5, **options):
    return Job(
        [SampledTask(task=costmodel.task("linear-40x48x64", "float32"), programs=programs)], [cpu], out, **options
    )


def test_a_row_says_how_it_was_measured(cpu, tmp_path):
    job(cpu, tmp_path).run()
    first = costmodel.read(tmp_path).iloc[0]
    assert first[["task", "dtype", "device", "status", "timing", "cache", "sampling", "family_version"]].tolist() == [
        "linear-40x48x64", "float32", cpu.device.name, "ok", "native-median", "cold", "uniform", 2,
    ]  # fmt: skip
    assert first["latency_us"] == pytest.approx(pd.Series(first["runs_us"]).median())
    assert 0 < first["error"] < 1e-5 and first["probe_us"] > 0
    assert first[["compiler", "driver", "compile_s", "measured_at", "isa", "kc"]].notna().all()


def test_more_programs_repeats_or_modes_only_add_rows(cpu, tmp_path):
    jobs = [{}, {}, {"programs": 8}, {"programs": 8, "repeats": 2}, {"settings": Settings(cache=CacheMode.WARM)}]
    assert [job(cpu, tmp_path, **options).run().statuses.total() for options in jobs] == [5, 0, 3, 8, 5]
    assert_whole(tmp_path, 21)


def test_failures_are_stored_and_not_tried_again(cpu, tmp_path):
    faulty = Job([SampledTask(task=doubling(["", "y[0] = 9;", "oops", "*(volatile int*)8 = 1;"]))], [cpu], tmp_path)
    assert faulty.run().statuses == {"ok": 1, "wrong_result": 1, "compile_error": 1, "crashed": 1}
    assert not faulty.run().statuses
    records = pd.read_parquet(tmp_path)
    assert records["latency_us"].notna().tolist() == (records["status"] == "ok").tolist()


def test_another_driver_is_reported(cpu, tmp_path):
    job(cpu, tmp_path).run()
    with pytest.warns(UserWarning, match="will mix rows.*a newer driver"):
        job(replace(cpu, driver="a newer driver"), tmp_path, programs=6).run()
    assert "mixes drivers" in validate(tmp_path).notes[0]


def test_a_damaged_shard_is_named_kept_and_measured_again(cpu, tmp_path):
    job(cpu, tmp_path).run()
    shard = list_shards(tmp_path)[0]
    shard.write_bytes(shard.read_bytes()[:-100])
    with pytest.warns(UserWarning, match=f"{shard.name} is damaged"):
        job(cpu, tmp_path).run()
    assert_whole(tmp_path, 5)
    assert (tmp_path / f"_damaged-{shard.name}").exists()


def test_a_task_that_does_not_fit_is_reported_and_the_rest_is_collected(tmp_path):
    done = command(
        "collect", "task=[linear-1000000x1000000x8,linear-8x8x8]", "programs=2", "device=cpu", f"out={tmp_path}"
    )
    assert done.returncode and "linear-1000000x1000000x8 needs about" in done.stderr
    assert_whole(tmp_path, 2)


def test_kills_at_random_moments(tmp_path):
    moments, arguments = random.Random(0), collect(tmp_path, "programs=80")
    for _ in range(4):
        before = len(list_shards(tmp_path))
        with subprocess.Popen([*COMMAND, *arguments], env={**os.environ, "MARK": str(tmp_path)}) as process:
            wait_until(lambda before=before: len(list_shards(tmp_path)) > before or process.poll() is not None)
            time.sleep(moments.uniform(0, 0.2))
            process.kill()
        assert not pd.read_parquet(tmp_path).duplicated(list(KEY)).any()
        wait_until(lambda: not processes_with(f"MARK={tmp_path}"))
    assert command(*arguments).returncode == 0
    assert_whole(tmp_path, 12 * 80)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda ending: ending.name)
def test_finished_rows_survive_the_end_of_a_job_that_hangs(tmp_path, ending):
    out, script, started = tmp_path / "data", tmp_path / "kernel.py", tmp_path / "started"
    # Whichever of the two programs runs second hangs.
    hang = f"""static int first; if (!first && getenv("SEEN")) {{ creat("{started}", 0600); for (;;) {{}} }}
      first = 1, setenv("SEEN", "1", 1);"""
    script.write_text(f"from tests.support import doubling\nTASKS = [doubling([{hang!r}] * 2, prelude={HEADERS!r})]")
    environment = {**os.environ, "MARK": str(tmp_path), "PYTHONPATH": str(Path(__file__).parents[2])}
    arguments = [*COMMAND, "collect", f"kernel={script}", f"out={out}", "device=cpu", "run_limit_s=100"]
    listen = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)  # a shell's background jobs inherit it ignored
    with subprocess.Popen(arguments, env=environment, stderr=subprocess.PIPE, text=True, preexec_fn=listen) as process:
        wait_until(started.exists)
        if ending is signal.SIGKILL:
            wait_until(lambda: list_shards(out), 30)
        process.send_signal(ending)
        assert "Traceback" not in process.communicate(timeout=30)[1]
    assert process.returncode in (128 + ending, -ending)
    assert_whole(out, 1)
    wait_until(lambda: not processes_with(f"MARK={tmp_path}"))


def test_a_disk_that_refuses_a_shard_loses_nothing_written(tmp_path):
    assert command(*collect(tmp_path, "shards=12")).returncode == 0
    full = command(
        *collect(tmp_path, "shards=12", "programs=26"),
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},  # the limit would cut bytecode short too
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (4000, 4000)),
    )
    assert full.returncode == 2 and "Traceback" not in full.stderr and "File too large" in full.stderr
    assert_whole(tmp_path, 25)
    assert not list(tmp_path.glob(".*.tmp"))
    assert command(*collect(tmp_path, "shards=12", "programs=26")).returncode == 0
    assert_whole(tmp_path, 26)


def test_several_jobs_write_to_one_dataset(tmp_path):
    jobs = [subprocess.Popen([*COMMAND, *collect(tmp_path)]) for _ in range(3)]
    assert [process.wait() for process in jobs] == [0, 0, 0]
    assert_whole(tmp_path)


@pytest.mark.parametrize("launcher", ["local", pytest.param("slurm", marks=pytest.mark.slurm)])
def test_shards_run_as_submitted_jobs(tmp_path, launcher):
    resources = ["hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]
    done = command(
        *collect("data", "--multirun", f"launcher={launcher}", "shards=3", "shard=range(3)", *resources), cwd=tmp_path
    )
    assert done.returncode == 0, done.stderr
    assert_whole(tmp_path / "data")
    logs = [path.read_text() for path in tmp_path.glob("runs/multirun/*/.submitit/*/*.out")]
    assert sum("100 new records" in log for log in logs) == 3


@pytest.mark.slurm
def test_a_pre_empted_job_is_requeued_and_resumes(tmp_path):
    resources = ["hydra.launcher.gpus_per_node=null", "hydra.launcher.cpus_per_task=1"]
    arguments = collect("data", "--multirun", "launcher=slurm", "programs=130", *resources)
    with subprocess.Popen([*COMMAND, *arguments], cwd=tmp_path) as submitter:
        wait_until(lambda: list_shards(tmp_path / "data"))
        subprocess.run(["srun", "--partition=urgent", "--exclusive", "true"], check=True, timeout=120)
        interrupted_at = len(pd.read_parquet(tmp_path / "data"))
    assert submitter.returncode == 0 and 0 < interrupted_at < 12 * 130
    assert_whole(tmp_path / "data", 12 * 130)
