"""A program as plain data: its sources and how to launch them. Nothing here knows what it computes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Protocol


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
    """The address of one of the check data's buffers."""

    buffer: int


@dataclass(frozen=True, slots=True)
class Scratch:
    """Working memory. Steps and programs that use one name share it."""

    name: str
    size_bytes: int
    zeroed: bool = True  # when first used. Otherwise it is written before it is read, and a check poisons it


@dataclass(frozen=True, slots=True)
class Value:
    """An argument that is passed by value, as its bytes."""

    raw: bytes


@dataclass(frozen=True, slots=True)
class TensorMap:
    """A TMA descriptor of 16-bit values, for boxes of `rows` by `width` values."""

    buffer: int | Scratch
    shape: tuple[int, ...]
    width: int
    rows: int
    window: tuple[int, int, int] | None = None  # filter, stride and padding of an im2col view

    @property
    def memory(self) -> Pointer | Scratch:
        return self.buffer if isinstance(self.buffer, Scratch) else Pointer(self.buffer)


Argument = Pointer | Scratch | Value | TensorMap


@dataclass(frozen=True, slots=True)
class Launch:
    arguments: tuple[Argument, ...]
    grid: tuple[int, ...] = (1,)
    block: tuple[int, ...] = (1,)
    shared_bytes: int = 0
    persistent: bool = False  # launch no more blocks than fit on the device at once
    dependent: bool = False  # a programmatic dependent launch: it may start before the kernel ahead of it has ended
    once: bool = False  # it reads only what never changes, so it runs before the timed launches and not among them

    @property
    def memory(self) -> list[Pointer | Scratch]:
        """What it reads or writes."""
        arguments = (argument for argument in self.arguments if not isinstance(argument, Value))
        return list(dict.fromkeys(part.memory if isinstance(part, TensorMap) else part for part in arguments))

    @property
    def scratch(self) -> list[Scratch]:
        return [place for place in self.memory if isinstance(place, Scratch)]

    def moved(self, to: Callable[[Pointer | Scratch], Pointer | Scratch]) -> "Launch":
        """The same launch on other memory."""

        def move(argument: Argument) -> Argument:
            if isinstance(argument, Value):
                return argument
            if not isinstance(argument, TensorMap):
                return to(argument)
            place = to(argument.memory)
            return replace(argument, buffer=place if isinstance(place, Scratch) else place.buffer)

        return replace(self, arguments=tuple(map(move, self.arguments)))


class Launcher(Protocol):
    """One step of a built program, loaded in this process."""

    def bind(self, addresses: Sequence[int], scratch: Callable[[Scratch], int], stream: int) -> Callable[[], object]:
        """The launch on these buffers, with its arguments packed in advance. A CPU ignores the stream."""


@dataclass(frozen=True, slots=True)
class Step:
    source: Source
    launch: Launch


@dataclass(frozen=True, slots=True)
class Program:
    steps: tuple[Step, ...]  # they run in order, and pass results on in scratch

    @classmethod
    def of(cls, source: Source, launch: Launch) -> "Program":
        return cls((Step(source, launch),))

    @property
    def sources(self) -> tuple[Source, ...]:
        return tuple(dict.fromkeys(step.source for step in self.steps))

    @property
    def workspace_bytes(self) -> int:
        needs = {need for step in self.steps for need in step.launch.scratch}
        return sum(need.size_bytes for need in needs)
