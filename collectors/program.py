"""A program as plain data: its source and how to launch it. Nothing here knows what it computes."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True, slots=True)
class Source:
    """All that decides a binary, the compiler aside.

    A C entry point is `void entry(void** arguments)`, which gets the address of each buffer and of each value's bytes.
    """

    language: Literal["c", "cuda"]
    text: str
    options: tuple[str, ...] = ()
    entry: str = "kernel"


@dataclass(frozen=True, slots=True)
class Pointer:
    """The address of one of the workload's buffers."""

    buffer: int


@dataclass(frozen=True, slots=True)
class Scratch:
    """Working memory, zero when first used. Programs that use one name share it."""

    name: str
    size_bytes: int


@dataclass(frozen=True, slots=True)
class Value:
    raw: bytes


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor of a float16 buffer, for boxes of `rows` by `width` values."""

    buffer: int
    shape: tuple[int, ...]
    width: int
    rows: int
    window: tuple[int, int, int] | None = None  # filter, stride and padding of an im2col view


Argument = Pointer | Scratch | Value | TensorMap


@dataclass(frozen=True, slots=True)
class Launch:
    arguments: tuple[Argument, ...]
    grid: tuple[int, ...] = (1,)
    block: tuple[int, ...] = (1,)
    shared_bytes: int = 0
    persistent: bool = False  # launch no more blocks than fit on the device at once

    @property
    def workspace_bytes(self) -> int:
        return sum(argument.size_bytes for argument in self.arguments if isinstance(argument, Scratch))


@dataclass(frozen=True, slots=True)
class Program:
    source: Source
    launch: Launch
