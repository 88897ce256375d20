import sys

import pytest
from hydra.core.hydra_config import HydraConfig

from collectors.files import cache_folder
from collectors.measurement import Measurement, Status
from costmodel.cli.main import main
from costmodel.search.runners import LiveRunner


@pytest.fixture
def empty_database(tmp_path, monkeypatch):
    """A cache folder of this test's own, which shares only the session's binaries."""
    binaries = cache_folder() / "binaries"
    binaries.mkdir(parents=True, exist_ok=True)
    folder = tmp_path / "cache"
    folder.mkdir()
    (folder / "binaries").symlink_to(binaries)
    monkeypatch.setenv("COSTMODEL_CACHE", str(folder))
    return folder


@pytest.fixture
def run_command(tmp_path, monkeypatch, capsys):
    """Runs a command that must succeed in this process, in an empty folder, and returns what it printed."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("signal.signal", lambda *_: None)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["costmodel", *map(str, arguments)])
        main()
        return capsys.readouterr().out

    yield run
    HydraConfig.instance().cfg = None


@pytest.fixture
def made_up_times(monkeypatch):
    """Replaces the worker. Call it with a function of a task and a schedule; it returns the list of all measured."""

    def install(latency_us):
        measured = []

        def measure(runner, task, schedules):
            measured.extend((task, schedule) for schedule in schedules)
            return [Measurement(status=Status.OK, runs_us=(latency_us(task, schedule),)) for schedule in schedules]

        monkeypatch.setattr(LiveRunner, "measure", measure)
        return measured

    return install
