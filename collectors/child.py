"""A helper process that can be given up on, and that never outlives its parent."""

import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Any

# Not multiprocessing's spawn, which would run the user's own script again in the child.
# A scheduler signals every process of a job, and that must not be taken for a program's crash.
BOOT = """
import importlib, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
sys.path.append(sys.argv[1])
from collectors.child import run
run(importlib.import_module(sys.argv[2]).serve, int(sys.argv[3]))
"""
MAX_STDERR_BYTES = 1000  # the end of it goes into the message when a child dies
EXIT_LIMIT_S = 2


class ChildDied(Exception):
    """Its message says how, and ends with what the child last wrote to standard error."""


class Child:
    """Runs `module.serve(connection)` in a process group of its own."""

    def __init__(self, module: str, environment: Mapping[str, str] | None = None) -> None:
        self._connection, theirs = Pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-c", BOOT, str(Path(__file__).parents[1]), module, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=self._stderr,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
                start_new_session=True,
            )

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # the next `receive` reports the death, after any answers sent before it
            self._connection.send(message)

    def receive(self, timeout_s: float) -> Any:
        if not self._connection.poll(timeout_s):
            raise TimeoutError
        try:
            return self._connection.recv()
        except (EOFError, ConnectionError):
            raise ChildDied(self._cause_of_death()) from None

    def close(self) -> None:
        if self._connection.closed:
            return
        with suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.communicate()
        self._connection.close()
        self._stderr.close()

    def _cause_of_death(self) -> str:
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(EXIT_LIMIT_S)
        code = self._process.returncode
        was_killed = code is not None and code < 0
        cause = f"killed by a signal: {signal.strsignal(-code)}" if was_killed else f"exited with status {code}"
        written_bytes = self._stderr.seek(0, os.SEEK_END)
        self._stderr.seek(max(0, written_bytes - MAX_STDERR_BYTES))
        return f"{cause}\n{self._stderr.read().decode(errors='replace')}".strip()


def run(serve: Callable[[Connection], None], descriptor: int) -> None:
    """The body of a child. `descriptor` is its end of the connection."""

    def die_with_parent() -> None:
        os.read(0, 1)  # returns when the parent's end closes, even while a kernel hangs the main thread
        os.killpg(0, signal.SIGKILL)

    threading.Thread(target=die_with_parent, daemon=True).start()
    with suppress(EOFError):
        serve(Connection(descriptor))
