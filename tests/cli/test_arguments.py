"""Paths and names reach a command as they were typed."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser

import costmodel
from costmodel.cli.main import COMMANDS, _default_options
from costmodel.cli.overrides import hydra_arguments, out_varies_by_job
from tests.command_line import succeed
from tests.support import row, store

ODD_NAMES = [
    "2024_01",
    "1.10",
    "1e3",
    "+7",
    "-0",
    "007",
    "TRUE",
    "inf",
    "NaN",
    "~results",
    "a=b",
    "é (1)",
    "it's",
    "{a:1}",
]
TEXT_OPTIONS = {"out", "page", "source", "dataset", "model", "draft", "result", "module", "tasks", "kernel", "roller"}
TEXT_OPTIONS |= {"task", "network", "device", "test", "only"}


def parsed(command, argument, *flags):
    override = hydra_arguments(command, [argument, *flags], _default_options(command))[0]
    return OverridesParser.create().parse_override(override)


def text_of(value):
    return list(map(text_of, value)) if isinstance(value, list) else str(getattr(value, "text", value))


@pytest.mark.parametrize("command", COMMANDS)
def test_no_path_or_name_of_any_command_is_read_as_a_number(command):
    for option in TEXT_OPTIONS & _default_options(command).keys():
        assert text_of(parsed(command, f"{option}=1.10").value()) == "1.10"


@pytest.mark.parametrize("name", ODD_NAMES)
def test_a_name_stays_as_typed_alone_in_a_list_and_in_a_sweep(name):
    assert text_of(parsed("predict", f"programs={name}").value()) == name
    assert text_of(parsed("leaderboard", f"+boards.mine.dataset={name}").value()) == name
    if not name.startswith("{"):
        assert text_of(parsed("train", f"dataset=[a, {name}]").value()) == ["a", name]
        assert text_of(list(parsed("train", f"out={name},b", "-m").sweep_iterator())) == [name, "b"]


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("programs=1_000", 1000),
        ("run_limit_s=1e-1", 0.1),
        ("batch=[1_024,8]", [1024, 8]),
        ("out=null", None),
        ("out=runs/${seed}", "runs/${seed}"),
        ("out=${oc.env:RUNS,1.10}", "${oc.env:RUNS,1.10}"),
        (r"out=a\,1.10", "a,1.10"),
        ("shapes={X:[8,1_6]}", {"X": [8, 16]}),
    ],
)
def test_the_rest_of_hydras_grammar_stands(argument, value):
    assert parsed("collect", argument).value() == value


def test_sweeps_of_lists_and_ranges_stand():
    assert text_of(list(parsed("train", "dataset=[1.10,b],[c]", "-m").sweep_iterator())) == [["1.10", "b"], ["c"]]
    assert list(parsed("train", "dataset=range(1,6,2)", "-m").sweep_iterator()) == [1, 3, 5]


@pytest.mark.parametrize(
    ("line", "varies"),
    [
        ("seed=1,2 out=runs", False),
        ("out=a,b", True),
        ("seed=range(3) out=s${seed}", True),
        ("model=mlp,gnn out=${model.kind}", True),
        ("seed=1,2 +tag=s${seed} out=${tag}", True),
        ("seed=1,2 max_rows=3,4 out=${hydra:job.num}", True),
        ("seed=1,2 out=a,b", False),
        ("seed=1,2 out='a,b'", False),
        ("seed=1,2 max_rows=3,4 out=s${seed}", False),
        ("seed=1,2 out=${oc.env:HOME}/runs", False),
        ("seed=1,2 out=${hydra:runtime.cwd}/runs", False),
    ],
)
def test_jobs_are_numbered_unless_out_tells_them_all_apart(line, varies):
    assert out_varies_by_job(line.split()) == varies


@pytest.mark.parametrize("name", ["2024_01", "~results", "[1]"])
def test_a_folder_is_written_and_read_under_the_name_that_was_typed(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store(tmp_path / "1.10", [row(index) for index in range(4)])
    succeed("train", "dataset=1.10", "model=analytic", f"out={name}")
    assert {path.name for path in tmp_path.iterdir()} == {"1.10", name}
    assert costmodel.load_model(name).kind == "analytic"
