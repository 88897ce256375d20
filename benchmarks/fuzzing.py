"""What the fuzzers share: a seeded loop over inputs, with caps on each one's time, memory and messages."""

import argparse
import itertools
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from costmodel.cli.display import progress_bars

MAX_CPU_S = 20  # for one input
MAX_RESIDENT_BYTES = 1 << 30
MAX_ADDRESS_SPACE_BYTES = 8 << 30  # a backstop; threads reserve much that they never use
MAX_MESSAGE_CHARACTERS = 1000


class Failure(Exception):
    """An input got neither a sound result nor a short message."""


class Input(NamedTuple):
    name: str  # of the file that it is saved as
    data: bytes


def add_fuzz_options(parser: argparse.ArgumentParser, out: str) -> None:
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path(out), help="where inputs that fail are saved")


def fuzz(options: argparse.Namespace, draw: Callable[[random.Random], Input], check: Callable[[Input], str]) -> None:
    """Checks random inputs until the time is up, prints what became of them, and exits with 1 if any failed.

    Args:
        draw: Makes an input.
        check: Returns a word for what became of an input, or raises.
    """
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    signal.signal(signal.SIGPROF, _out_of_time)
    warnings.simplefilter("ignore")

    outcomes: Counter[str] = Counter()
    failed_places = set()
    seconds = round(60 * options.minutes)
    start_s = time.monotonic()
    with progress_bars() as progress:
        for number in itertools.count():
            elapsed_s = time.monotonic() - start_s
            if elapsed_s > seconds:
                break
            progress("Fuzzing", int(elapsed_s), seconds)
            given = draw(random.Random(f"{options.seed}-{number}"))
            try:
                outcomes[_within_caps(check, given)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                place = frozenset((frame.filename, frame.lineno) for frame in frames)
                if place not in failed_places:  # one example of each is enough
                    failed_places.add(place)
                    options.out.mkdir(parents=True, exist_ok=True)
                    saved = options.out / f"{options.seed}-{number}-{given.name}"
                    saved.write_bytes(given.data)
                    trace = traceback.format_exc().encode(errors="backslashreplace").decode()
                    print(f"{saved} failed:\n{trace}", flush=True)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{outcomes.total():,} inputs: {counts}. At most {_peak_resident_bytes() >> 20} MiB were resident")
    sys.exit(1 if outcomes["failed"] else 0)


def check_messages(messages: Iterable[str]) -> None:
    for message in messages:
        if len(message.encode()) > MAX_MESSAGE_CHARACTERS:
            raise Failure("a message is too long")


def _within_caps(check: Callable[[Input], str], given: Input) -> str:
    peak_before = _peak_resident_bytes()
    signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
    try:
        outcome = check(given)
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
    if _peak_resident_bytes() > max(peak_before, MAX_RESIDENT_BYTES):
        raise Failure("it took too much memory")
    return outcome


def _peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def _out_of_time(*_: object) -> None:
    raise Failure("it took too long")
