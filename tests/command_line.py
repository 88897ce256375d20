"""Runs a command in this process, which spares a second or more of imports."""

import io
import sys
from contextlib import redirect_stderr, redirect_stdout
from typing import NamedTuple
from unittest import mock

from hydra.core.hydra_config import HydraConfig

from costmodel.cli.main import main


class CommandOutcome(NamedTuple):
    status: int
    printed: str  # standard output and standard error together


def run_command(*arguments):
    printed = io.StringIO()
    status = 0
    with (
        mock.patch.object(sys, "argv", ["costmodel", *map(str, arguments)]),
        mock.patch("signal.signal"),
        redirect_stdout(printed),
        redirect_stderr(printed),
    ):
        try:
            main()
        except SystemExit as stop:
            status = stop.code
        finally:
            HydraConfig.instance().cfg = None
    return CommandOutcome(status, printed.getvalue())


def succeed(*arguments):
    """Returns what the command printed."""
    status, printed = run_command(*arguments)
    assert status == 0, printed
    return printed
