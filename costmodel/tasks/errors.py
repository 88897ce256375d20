"""What a bad task raises."""

import re
import reprlib

MAX_SHOWN_CHARACTERS = 80
LONG_WORD = re.compile(r"(\S{60})\S+")


class TaskError(ValueError):
    """A task is misspelt, impossible, or not supported on the device."""


def printable(text: str) -> str:
    """Users' text as a message may hold it: with no control characters, and its long words cut."""
    short = LONG_WORD.sub(r"\1...", text)
    return "".join(letter if letter.isprintable() else "?" for letter in short)


def shown(value: object) -> str:
    """The start of a user's name or value, for a message."""
    return printable(value[:MAX_SHOWN_CHARACTERS] if isinstance(value, str) else reprlib.repr(value))
