"""How long work reports where it is. Only the command line draws anything."""

from collections.abc import Callable

Progress = Callable[[str, int, int], None]  # what is being done, how much is done, and of how much (0 if unknown)


def silent(label: str, done: int, total: int) -> None:
    pass
