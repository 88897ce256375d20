"""Reads the code blocks of a page of the manual, and runs them in the current folder as its reader would.

In a `console` block, a line that starts with `$ ` is a command, and the others are its output. A `python` block whose
first line is a comment with a file's name is saved as that file. The other `python` blocks run in one session.
"""

import re
import shlex
import subprocess
import sys
from pathlib import Path

from tests.command_line import succeed

CODE_BLOCK = re.compile(r"^```(console|python)\n(.*?)^```", re.MULTILINE | re.DOTALL)
FILE_NAME = re.compile(r"# (\w+\.py)\n")


def commands(console_block):
    lines = console_block.replace("\\\n", " ").splitlines()
    return [shlex.split(line.removeprefix("$ ")) for line in lines if line.startswith("$ ")]


def follow(page):
    """Runs every block of a page's text, and returns the variables of the Python session."""
    session = {}
    for language, code in CODE_BLOCK.findall(page):
        if language == "console":
            for command in commands(code):
                run(command)
        elif named := FILE_NAME.match(code):
            Path(named[1]).write_text(code)
        else:
            exec(code, session)
    return session


def run(command):
    """Returns what the command printed."""
    match command:
        case ["costmodel", *arguments]:
            return succeed(*arguments)
        case ["python", *arguments]:
            return subprocess.check_output([sys.executable, *arguments], text=True)
        case ["export", "PYTHONPATH=."]:
            sys.path.insert(0, str(Path.cwd()))
            return ""
    raise ValueError(f"a tutorial has a command that the tests cannot run: {shlex.join(command)}")
