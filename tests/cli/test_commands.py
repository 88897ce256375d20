import json
import subprocess
import sys
import zipfile
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import costmodel
from costmodel.cli.main import COMMANDS
from costmodel.models.library.model import GENERAL_SHARE
from tests.command_line import run_command
from tests.models.library_timings import GEMMS, slowdown, write_table
from tests.support import H100, ROOT, row, store


@pytest.fixture
def run(tmp_path, monkeypatch, quiet_host):
    """Runs a command in this process, in an empty folder."""
    monkeypatch.chdir(tmp_path)
    return run_command


def read_json(path):
    return json.loads(path.read_text())


def test_importing_and_help_load_neither_torch_nor_cupy():
    script = f"""
import sys, costmodel
from costmodel.cli.main import main
for name in {list(COMMANDS)}:
    sys.argv = ["costmodel", name, "--help"]
    main()
of_modules = {{"compile_summary", "extract_tasks", "predict_latency", "profile", "export_network"}}
of_modules |= {{"ModuleModel", "ProgramDataset", "GraphDataset"}}
[getattr(costmodel, name) for name in set(costmodel.__all__) - of_modules]
assert not {{"torch", "cupy"}} & set(sys.modules)
"""
    assert (
        "trials: null"
        in subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    )


@pytest.mark.usefixtures("short_epochs")
def test_the_whole_loop_on_our_kernels(run, tmp_path):
    (tmp_path / "my tasks.csv").write_text(
        "Task;Network\n" + "".join(f"linear-{m}x40x50;net{m % 2}\n" for m in range(30, 36))
    )
    assert run("collect", "tasks=my tasks.csv", "programs=12", "device=cpu", "out=données (1)")[0] == 0
    assert run("train", "dataset=données (1)", "model=gnn", "model.epochs=1", "test=net1", "out=model")[0] == 0
    status, printed = run("evaluate", "dataset=données (1)", "model=model", "out=scores")
    metrics = read_json(tmp_path / "scores/metrics.json")
    assert status == 0 and "3 unseen tasks" in printed
    assert [task["task"] for task in metrics["by_task"]] == read_json(tmp_path / "model/split.json")["test"]
    assert (tmp_path / "scores/predictions.png").read_bytes().startswith(b"\x89PNG")
    assert run("tune", "task=linear-30x40x50", "model=model", "trials=3", "device=cpu", "out=tuned")[0] == 0
    assert read_json(tmp_path / "tuned/result.json")["trials"] == 3
    assert {path.name for path in (tmp_path / "tuned").iterdir()} == {"result.json", "kernel.c", "search.png"}
    assert {path.name for path in tmp_path.iterdir()} == {"my tasks.csv", "données (1)", "model", "scores", "tuned"}


@pytest.mark.usefixtures("short_epochs")
def test_the_whole_loop_on_a_users_kernel(run, tmp_path):
    kernel = f"kernel={ROOT / 'examples/transpose.py'}"
    assert run("collect", kernel, "programs=5", "device=cpu", "out=data")[0] == 0
    for model in ("trees", "mlp", "transformer", "gnn"):
        settings = [] if model == "trees" else ["model.epochs=1"]
        assert run("train", "dataset=data", f"model={model}", *settings, f"out={model}")[0] == 0
        assert run("evaluate", "dataset=data", f"model={model}")[0] == 0
    assert run("predict", "programs=data", "device=cpu", "model=mlp", "out=out.parquet")[0] == 0
    assert pd.read_parquet("out.parquet")["predicted_us"].nunique() > 6
    assert run("tune", kernel, "model=trees", "trials=1", "device=cpu", "out=tuned")[0] == 0
    assert read_json(tmp_path / "tuned/transpose-columns300-rows100/result.json")["family"] == "transpose"


def test_a_users_model_is_trained_scored_and_joins_the_leaderboard(run, tmp_path):
    own = "examples.own_model.Ridge"
    tasks = [f"linear-{m}x64x64" for m in range(64, 74)]
    store(tmp_path / "data", [row(index, task=task) for task in tasks for index in range(8)])
    assert run("train", "dataset=data", f"+model._target_={own}", "+model.penalty=0.5", "out=model")[0] == 0
    assert costmodel.load_model(tmp_path / "model").penalty == 0.5
    board = ["only=mine", "+boards.mine.dataset=data", "+boards.mine.folds=2", "seeds=2", "page=page.md"]
    models = ["~models.mlp", "~models.transformer", "~models.gnn", f"+models.my_ridge._target_={own}"]
    assert run("leaderboard", *board, *models, "+models.trees.trees=3")[0] == 0
    page, kept = (tmp_path / "page.md").read_text(), sorted(tmp_path.glob("runs/leaderboard/scores/*.json"))
    assert "mine: 10 tasks, 80 programs" in page and "| my\\_ridge | 1.000 |" in page and len(kept) == 6
    written = [path.stat().st_mtime_ns for path in kept]
    assert run("leaderboard", *board, *models, "+models.trees.trees=3")[0] == 0
    assert [path.stat().st_mtime_ns for path in kept] == written


def test_the_model_of_library_kernels_is_trained_adapted_and_scored(run, tmp_path):
    write_table(tmp_path / "tables.csv", {"a100": 2, "l40s": 2, "h100": 2})
    assert run("import", "source=tables.csv", "out=tables")[0] == 0
    small = ["model=mlp", "model.epochs=1", "model.width=8", "general.epochs=1", "general.width=8"]
    assert run("train", "runtime=pytorch", "dataset=tables", "test=h100", *small, "out=base")[0] == 0
    assert {each["gpu"] for each in read_json(tmp_path / "base/library.json")["learned"]} == {"a100-80gb-sxm", "l40s"}
    assert slowdown(tmp_path / "base", "h100") == pytest.approx(2**GENERAL_SHARE, rel=0.1)

    write_table(tmp_path / "mine.csv", {"rtx-4090": 3}, GEMMS[::3], device="Prototype")
    (tmp_path / "gpu.yaml").write_text("name: prototype\nlike: rtx-4090\n")
    assert run("import", "source=mine.csv", "out=mine")[0] == 0
    adapt = ["transfer", "runtime=pytorch", "model=base", "dataset=mine", "steps=20", "out=adapted"]
    status, printed = run(*adapt)
    assert status == 2 and "device=FILE" in printed
    assert run(*adapt, "device=gpu.yaml")[0] == 0
    assert slowdown(tmp_path / "adapted", tmp_path / "gpu.yaml") == pytest.approx(3, rel=0.1)

    others = [f"~models.{name}" for name in ("trees", "mlp", "transformer", "gnn")]
    assert run("leaderboard", "only=kernels", "kernels=tables", *others, "page=page.md")[0] == 0
    page = (tmp_path / "page.md").read_text()
    assert (
        page.count("| analytic | 50.0% | 50.0% | 50.0% | 50.0% | 0.0% (0% to 0%) |") == page.count("| roofline |") == 2
    )


def test_the_report_stands_alone_and_keeps_names_as_text(run, tmp_path):
    device = replace(H100, name="<script>$a")
    store(tmp_path / "data", [row(index, device=device.name, device_spec=device.json) for index in range(9)])
    assert run("evaluate", "dataset=data", "model=mlp", "out=.")[0] == 0
    report = (tmp_path / "report.html").read_text()
    assert "&lt;script&gt;$a" in report and "<script" not in report and "Worst first picks" in report
    assert report.count("src=") == report.count('src="data:image/png') == 3 and "href" not in report


@pytest.mark.parametrize("what", ["task=conv2d-b2-9x7x3-o5-f3s2", "result=tuned"])
def test_an_exported_kernel_runs_without_costmodel(run, tmp_path, what):
    assert run("tune", "task=conv2d-b2-9x7x3-o5-f3s2", "trials=1", "device=cpu", "out=tuned")[0] == 0
    assert run("export", what, "trials=1", "device=cpu", "out=my kernel")[0] == 0
    task = costmodel.task("conv2d-b2-9x7x3-o5-f3s2")
    x, w = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in task.input_shapes.values())
    np.savez("arrays", x=np.asfortranarray(x), w=w, y=task.reference(x, w))
    script = """
import sys; sys.modules.update(costmodel=None, collectors=None); sys.path.append("my kernel")
import numpy as np; from launcher import kernel
arrays = np.load("arrays.npz"); np.testing.assert_allclose(kernel(arrays["x"], arrays["w"]), arrays["y"], atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_replayed_hopper_kernel_is_exported_with_its_binary_and_descriptors(run, tmp_path):
    assert run("export", "task=linear-1576x3072x1024", "device=h100", "trials=0", "out=.")[0] == 0
    assert (tmp_path / "kernel.cubin").read_bytes().startswith(b"\x7fELF") and read_json(tmp_path / "kernel.json")[
        "replayed"
    ]
    assert "collectors" not in (tmp_path / "tensor_map.py").read_text() + (tmp_path / "launcher.py").read_text()


def test_a_networks_budget_can_be_shared(run, tmp_path):
    tasks = "task=[linear-8x2048x1536,linear-1576x3072x1024]"
    status, printed = run("tune", tasks, "device=h100", "budget=shared", "trials=9", "seconds=99", "out=.")
    assert status == 0 and "the records lack the cost of" in printed
    assert sum(read_json(path)["trials"] for path in tmp_path.glob("*/result.json")) == 9


@pytest.mark.usefixtures("short_validation")
@pytest.mark.parametrize("method", ["moses", "auto"])
def test_a_transferred_model_is_scored_on_the_tasks_that_it_has_not_seen(run, tmp_path, method):
    store(tmp_path / "data", [row(index, task=f"linear-{m}x64x64") for m in range(64, 74) for index in range(8)])
    assert run("transfer", "model=mlp", "dataset=data", f"method={method}", "steps=10", "out=model")[0] == 0
    note = read_json(tmp_path / "model/model.json")["provenance"]["note"]
    assert f"Adapted by {method.replace('auto', 'joint')}" in note
    assert "2 unseen tasks" in run("evaluate", "dataset=data", "model=model")[1]


def test_scoring_a_model_on_its_training_tasks_says_so(run, tmp_path):
    assert "so this is no test of it" in run("evaluate", "dataset=h100", "model=mlp", "test=vgg-16", "out=.")[1]
    assert len(read_json(tmp_path / "metrics.json")["tasks_seen_in_training"]) == 5


@pytest.mark.parametrize("chdir", [[], ["hydra.job.chdir=true"]])
def test_jobs_of_a_multirun_read_one_dataset_and_write_apart(run, tmp_path, chdir):
    store(tmp_path / "data/x", [row(index) for index in range(30)])
    train = ["train", "dataset=data/x", "model=trees", "model.trees=2", *chdir]
    assert run(*train, "out=single", "hydra.run.dir=elsewhere")[0] == 0
    assert run(*train, "--multirun", "seed=4,5", "out=models")[0] == 0
    assert run(*train, "seed=6,7", "out=seed${seed}", "-m")[0] == 0
    folders = ("single", "models/0", "models/1", "seed6", "seed7")
    assert [read_json(tmp_path / folder / "model.json")["provenance"]["seed"] for folder in folders] == [0, 4, 5, 6, 7]


def test_the_dataset_actions(run, tmp_path):
    store(tmp_path / "a", [row(0, network="[bold]x")])
    store(tmp_path / "b", [row(1)])
    store(tmp_path / "b", [row(1)])
    assert run("dataset", "validate", "dataset=b")[0] == 2
    assert run("dataset", "compact", "dataset=b")[0] == run("dataset", "action=validate", "dataset=b")[0] == 0
    assert "now has 2 records" in run("dataset", "merge", "dataset=[a,b]", "out=c")[1]
    assert "[bold]x" in run("dataset", "dataset=c")[1]
    assert run("dataset", "card", "dataset=c")[0] == 0 and "2 records" in (tmp_path / "c/_CARD.md").read_text()


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("frobnicate", "unknown command"),
        ("tune", "say what to work on"),
        ("tune task=[]", "there is no task"),
        ("tune task=linear-8x8x8 ~out", "out= is needed"),
        ("tune task=linear-8x2048x1536 device=h100 dataset=h100 dtype=bfloat16", "linear-8x2048x1536 in bfloat16"),
        ("train dataset=h100 model=[mlp,gnn] out=m", "--multirun model=mlp,gnn"),
        ("tune task=linear-8x8", "not a task name"),
        ("tune task=linear-8x8x8 trials=-1", "trials is -1"),
        ("tune task=linear-8x8x8 trials=many", "trials is 'many'"),
        ("tune task=linear-8x8x8 trails=3", "did you mean trials?"),
        ("train dataset=h100 model=trees model.width=2 out=m", "those of model are kind, trees"),
        ("tune task=linear-8x8x8 trials=1,2", "--multirun"),
        ("tune linear-8x8x8", "linear-8x8x8"),
        ("tune task=linear-8x8x8 device=tpu", "unknown device 'tpu'"),
        ("tune task=linear-8x8x8 search=genetic", "one of guided, evolution"),
        ("tune task=linear-8x8x8 model=nowhere", "neither a folder"),
        ("collect task=linear-8x8x8", "out= is needed"),
        ("collect network=bert out=d", "unknown network"),
        ("collect tasks=none.csv out=d", "there is no file"),
        ("collect task=linear-8x8x8 out=d programs=0", "programs is 0"),
        ("collect task=linear-8x8x8 out=d shard=1", "must be below shards"),
        ("collect task=linear-8x8x8 out=/dev/null/d device=cpu", "/dev/null is not a folder"),
        ("train dataset=nowhere out=m", "no dataset at"),
        ("train dataset=. out=m", "must first become a dataset"),
        ("train dataset=h100 model.epoch=2 out=m", "model.epochs"),
        ("tune task=linear-8x8x8 trials=1.5", "trials is 1.5, but must be a whole number"),
        ("train dataset=h100 model=forest out=m", "trees"),
        ("train dataset=h100 model=mlp model.epochs=0 out=m", "epochs is 0"),
        ("train dataset=h100 +model._target_=no.Such out=m", "cannot make no.Such"),
        ("train dataset=h100 +model._target_=builtins.dict out=m", "must be a subclass"),
        ("leaderboard only=tpu", "no board 'tpu'"),
        ("export result=nowhere out=k", "cannot read the result"),
        ("export task=linear-8x8x8 whole=true out=k", "whole=true needs module="),
        ("tune task=linear-8x8x8 seconds=-1", "seconds is -1"),
        ("transfer model=trees dataset=h100 max_rows=99 out=m", "not the trees model"),
        ("transfer dataset=h100 ratio=0 out=m", "ratio must be above 0"),
        ("train runtime=pytorch dataset=h100 out=m", "no timings of library kernels"),
        ("adapt device=h100", "measures on this host"),
        ("predict programs=none.parquet device=h100 out=o.parquet", "there is no file"),
        ("dataset shuffle dataset=h100", "one of summary"),
    ],
)
def test_bad_input_gets_a_short_message(run, line, cause):
    status, printed = run(*line.split())
    assert status == 2 and cause in printed and len(printed.splitlines()) < 15


def test_a_wheel_built_from_the_sdist_tunes_from_another_folder(tmp_path):
    subprocess.run(
        [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT], check=True, capture_output=True
    )
    zipfile.ZipFile(next(tmp_path.glob("*.whl"))).extractall(tmp_path / "site")
    script = f"""
import sys; sys.path.insert(0, {str(tmp_path / "site")!r})
from costmodel.cli.main import main
from costmodel.shipped import shipped
assert shipped("datasets").is_relative_to(sys.path[0]) and shipped("conf").is_relative_to(sys.path[0])
main()
"""
    subprocess.run([sys.executable, "-c", script, "tune", "task=linear-16x16x16", "trials=1"], cwd=tmp_path, check=True)
    assert read_json(tmp_path / "runs/tuning/result.json")["latency_us"] > 0


def test_an_expression_is_collected_learned_predicted_and_replayed(run, tmp_path):
    text = "H[i,j] = sum(X[i,k] * W[j,k]); Y[i,j] = H[i,j] - max(H[i,k])"
    given = f"expression={text}", "shapes={X:[8,16],W:[8,16]}", "device=cpu"
    assert run("collect", *given, "programs=3", "out=data")[0] == 0
    assert run("train", "dataset=data", "model=trees", "out=model")[0] == 0
    records, task = costmodel.read("data"), costmodel.expression(text, {"X": (8, 16), "W": (8, 16)})
    assert set(zip(records["task"], records["family"], records["status"], strict=True)) == {(task.name, "chain", "ok")}
    records[["task", "sizes", "family", "schedule"]].to_parquet("programs.parquet")
    assert run("predict", "programs=programs.parquet", "device=cpu", "model=model", "out=out.parquet")[0] == 0
    assert (pd.read_parquet("out.parquet")["predicted_us"] > 0).all()
    replayed = costmodel.tune(task.name, 3, device=records["device"][0], dataset=tmp_path / "data")
    assert replayed.latency_us == pytest.approx(records["latency_us"].min())
    status, printed = run("tune", "expression=Y[i,j] = X[i,k]", "shapes={X:[8,16]}")
    assert status == 2 and "line 1, column 14: k is not on the left" in printed


def test_a_module_is_collected_predicted_and_measured_under_passes(run, tmp_path):
    module = f"module={ROOT / 'examples/network.py'}"
    assert run("collect", module, "programs=1", "device=cpu", "out=data")[0] == 0
    assert {"conv2d-b2-32x32x3-o16-f3s2", "linear-2x10x16"} < set(costmodel.read("data")["task"])
    status, printed = run("latency", module, "device=h100", "out=latency")
    assert status == 0 and "Predicted for h100" in printed
    assert pd.read_csv("latency/layers.csv")["layer"].str.contains("convolution").sum() == 2
    assert run("passes", module, "sequences=2", "out=passes")[0] == 0
    records = pd.read_parquet("passes")
    assert records["passes"].map(len).tolist() == [11, 0] and (records[["compile_s", "latency_us"]] > 0).all(axis=None)
    (tmp_path / "empty.py").write_text("")
    assert "must set MODULE" in run("latency", "module=empty.py")[1]
