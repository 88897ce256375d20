"""What the torch.compile backend runs: tuned winners, its own searches, and PyTorch's operators where those win."""

import json
import runpy
import zlib
from collections import Counter

import pytest
import torch
from torch import nn
from torch.nn import functional

import costmodel
from collectors.measurement import CacheMode, Measurement, Status
from collectors.targets import find_targets
from costmodel.backends.cpu.backend import CpuBackend
from costmodel.backends.cuda.backend import CudaBackend
from costmodel.backends.registry import FAMILIES
from costmodel.cli.backend_tasks import backend_tasks
from costmodel.cli.selection import _module_tasks
from costmodel.graphs.compiling import target_of
from costmodel.kernels.schedule import Schedule
from costmodel.programs import catalog
from costmodel.search.database import TuningDatabase
from costmodel.search.in_process import InProcessRunner
from costmodel.search.loop import Trial
from costmodel.search.network import NetworkScheduler
from costmodel.search.ranking import rank

pytestmark = [pytest.mark.usefixtures("empty_database"), pytest.mark.filterwarnings("error:costmodel leaves")]

MODULE_FILE = """
import torch
from torch import nn

MODULE = nn.Sequential(nn.Linear(24, 40), nn.ReLU(), nn.LayerNorm(40)).eval()
INPUTS = (torch.randn(6, 24),)
"""


def arbitrary_us(task, schedule):
    return 1 + zlib.crc32(str(schedule).encode()) % 1000 / 1e4


def backend_device():
    return f"cpu:{target_of(torch.device('cpu')).device.units}"


@pytest.fixture
def compile_and_run(monkeypatch):
    """Compiles afresh, checks the outputs, and returns the schedule of each task that the compiled graph runs."""
    choose = NetworkScheduler.choose
    chosen = []
    monkeypatch.setattr(NetworkScheduler, "choose", lambda *a, **k: chosen.append(choose(*a, **k)) or chosen[-1])

    def run(module, inputs, **settings):
        torch._dynamo.reset()
        costmodel.compile_summary(clear=True)
        compiled = torch.compile(module, backend="costmodel", **settings)
        with torch.no_grad():
            compiled(*inputs)
            torch.testing.assert_close(compiled(*inputs), module(*inputs), atol=3e-5, rtol=1e-4)
        return chosen[-1]

    return run


def saved_winners(folder):
    results = [json.loads(path.read_text()) for path in folder.rglob("result.json")]
    return {(r["task"], r["dtype"]): Schedule.of(r["family"], **r["schedule"]) for r in results}


def test_the_backend_runs_what_the_tune_command_found(run_command, compile_and_run, tmp_path):
    (tmp_path / "net.py").write_text(MODULE_FILE)
    found = runpy.run_path(str(tmp_path / "net.py"))
    options = {"compare": False, "model": "analytic"}
    untuned = compile_and_run(found["MODULE"], found["INPUTS"], options=options)
    settings = ["trials=1", "search=random", "seed=3", "cache=warm", "reuse=false", f"device={backend_device()}"]
    run_command("tune", "module=net.py", "out=tuned", *settings)
    tuned = compile_and_run(found["MODULE"], found["INPUTS"], options=options)
    assert {(task.name, task.dtype): schedule for task, schedule in tuned.items()} == saved_winners(tmp_path / "tuned")
    assert len(tuned) == 2 and tuned != untuned


class Broken(nn.TransformerEncoderLayer):
    """torch.export traces this layer differently, and refuses the branch."""

    def forward(self, x):
        y = super().forward(x)
        return y.relu() if x.sum() > 0 else y


def test_the_listed_tasks_are_those_that_the_backend_asks_for(cpu, monkeypatch):
    module = Broken(8, 2, 16, batch_first=True).eval()
    x = torch.ones(2, 3, 8)
    listed = backend_tasks(module, x, cpu, None)
    asked = Counter()
    monkeypatch.setattr(NetworkScheduler, "choose", lambda _, counts, *settings: asked.update(counts) or 1 / 0)
    with torch.no_grad(), pytest.warns(UserWarning, match="ZeroDivisionError"):
        torch.compile(module, backend="costmodel")(x)
    assert Counter(listed) == asked and len(asked) > 4


def test_a_dtype_that_the_device_lacks_becomes_its_default(cpu):
    tasks = backend_tasks(nn.Linear(4, 4).half(), torch.ones(2, 4).half(), cpu, None)
    assert {task.dtype for task in tasks} == {"float32"}


@pytest.mark.gpu
@pytest.mark.parametrize(("given", "expected"), [(None, "bfloat16"), ("float16", "float16")])
def test_on_a_gpu_a_modules_tasks_have_its_dtype(given, expected):
    tasks = backend_tasks(nn.Linear(8, 8).bfloat16(), torch.ones(2, 8).bfloat16(), find_targets("cuda")[0], given)
    assert {task.dtype for task in tasks} == {expected}


def test_a_modules_file_may_give_the_backends_options(cpu, tmp_path):
    frozen = {}
    for freezing in (True, False):
        options = {"freezing": freezing, "passes": "all"}
        (tmp_path / "net.py").write_text(f"{MODULE_FILE}COMPILE_OPTIONS = {options}")
        frozen[freezing] = any(task.frozen for task in _module_tasks(tmp_path / "net.py", None, cpu))
    assert frozen == {True: True, False: False}


def test_a_module_that_the_backend_refuses_gives_its_layers_with_a_warning(cpu, tmp_path):
    noisy = "MODULE = MODULE[0]; MODULE.register_forward_hook(lambda _, x, y: y + torch.rand(()))"
    (tmp_path / "net.py").write_text(MODULE_FILE + noisy)
    with pytest.warns(UserWarning, match="its plain layers are tuned"):
        assert [task.name for task in _module_tasks(tmp_path / "net.py", None, cpu)] == ["linear-6x40x24"]


def test_the_fastest_legal_winner_of_todays_code_is_taken(cpu, monkeypatch):
    task = costmodel.task("linear-9x10x11", "float32")
    first, second, third = catalog.space(task, cpu.device)[1:4]
    database = TuningDatabase()

    def add(schedule, latency_us, cache=CacheMode.COLD):
        trial = Trial(schedule, Measurement(status=Status.OK, runs_us=(latency_us,)))
        database.add_winner(task, cpu.device, trial, cache, trials=4)

    def chosen():
        return NetworkScheduler(InProcessRunner(cpu, None), "analytic").choose({task: 1}, timed=False)[task]

    untuned = chosen()
    add(first, 1.0, CacheMode.WARM)
    assert chosen() == first != untuned
    add(second, 9.0)
    add(third.with_fixed_sizes(), 8.0)
    add(Schedule.of(first.family, **{**first, "mr": 999}), 0.1)
    assert chosen() == third.with_fixed_sizes()
    monkeypatch.setattr(FAMILIES[first.family], "version", 99)
    assert chosen() == untuned


@pytest.mark.parametrize(
    ("settings", "trials"), [({"options": {"trials": 3, "model": "analytic"}}, 3), ({"mode": "max-autotune"}, 16)]
)
def test_trials_run_a_search_whose_winner_is_used_and_remembered(compile_and_run, made_up_times, settings, trials):
    measured = made_up_times(arbitrary_us)
    module = nn.Linear(24, 40)
    inputs = (torch.randn(6, 24),)
    ((task, winner),) = compile_and_run(module, inputs, **settings).items()
    tried = {schedule for _, schedule in measured}
    assert len(tried) == trials and winner == min(tried, key=lambda schedule: arbitrary_us(task, schedule))
    measured.clear()
    assert compile_and_run(module, inputs, **settings) == compile_and_run(module, inputs) == {task: winner}
    assert not measured


def test_the_tune_pass_takes_the_fastest_of_the_first_picks(cpu, monkeypatch):
    task = costmodel.task("linear-33x34x35", "float32")
    timed = []

    def measure(runner, task, schedules):
        timed.extend(schedules)
        return [Measurement(status=Status.OK, runs_us=(arbitrary_us(task, schedule),)) for schedule in schedules]

    monkeypatch.setattr(InProcessRunner, "measure", measure)
    monkeypatch.setattr(InProcessRunner, "build", lambda *_: [])
    chosen = NetworkScheduler(InProcessRunner(cpu, None), "analytic").choose({task: 1}, timed=True)[task]
    first_picks = set(rank(task, cpu.device, "analytic").schedules[:7])
    assert first_picks <= set(timed)

    def method(schedule):
        return schedule.family, schedule.get("swap"), schedule.get("column_threads")

    other_methods = [method(schedule) for schedule in set(timed) - first_picks]
    assert len(other_methods) == len(set(other_methods) - set(map(method, first_picks)))
    assert chosen == min(timed, key=lambda schedule: arbitrary_us(task, schedule))


class Block(nn.Module):
    """Adds of one shape appear twice: in a GEMM's epilogue, and alone."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(8, 8)

    def forward(self, x):
        y = self.layer(x) + x
        attended = functional.scaled_dot_product_attention(y, y, y)
        return attended, attended + x


@pytest.mark.parametrize(
    ("losing", "left_to_pytorch"),
    [
        ("nothing", []),
        ("attention", ["attention"]),
        ("the lone add", ["add"]),
        ("everything", ["add", "attention", "mm"]),
    ],
)
def test_under_a_gpus_rule_each_operator_stays_with_pytorch_unless_ours_is_faster(
    compile_and_run, monkeypatch, losing, left_to_pytorch
):
    for name in ("compares_every_operator", "library_time_ratio", "min_compared_us"):
        monkeypatch.setattr(CpuBackend, name, getattr(CudaBackend, name))
    monkeypatch.setattr("costmodel.graphs.routines.registry.WRITERS", {})  # a GPU has no routines
    monkeypatch.setattr("costmodel.graphs.compiling.use_attention_routine", lambda graph: graph)

    def program_sampler(runner, task, program):
        if losing == "everything":
            return lambda: 9.0
        # PyTorch takes 1 µs for each operation, and a tie is its win.
        kind = {1: "attention", 2: "the lone add"}.get(len(task.input_shapes))
        return lambda: 1.0 if kind == losing else 0.99

    monkeypatch.setattr(InProcessRunner, "program_sampler", program_sampler)
    monkeypatch.setattr(InProcessRunner, "call_sampler", lambda _, call: lambda: len(call()))
    options = {"passes": ["fuse_epilogues"], "model": "analytic"}
    kernels = compile_and_run(Block(), (torch.randn(1, 1, 4, 8),), options=options)
    (report,) = costmodel.compile_summary().itertuples()
    labels = report.pytorch.partition(" (")[0].split(", ")
    kinds = [kind for kind in ("attention", "mm") if any(kind in label for label in labels)]
    assert ["add"] * ("add" in labels) + kinds == left_to_pytorch
    assert len(kernels) == 3 - len(left_to_pytorch)


def test_a_bad_number_of_trials_is_named():
    torch._dynamo.reset()
    with pytest.raises(Exception, match=r"trials is 1\.5"):
        torch.compile(lambda x: x + 1, backend="costmodel", options={"trials": 1.5})(torch.ones(2))
