"""Feeds the importers damaged and odd files. Each must give a sound dataset or a short message, within caps.

Inputs are mutations of small logs, as bytes or as JSON, packed at random and then perhaps damaged again. An input
that fails is saved in `--out`, and the exit status is then 1. A seed always gives the same inputs.
"""

import argparse
import bz2
import gzip
import io
import itertools
import json
import lzma
import random
import resource
import shutil
import signal
import sys
import tarfile
import tempfile
import time
import traceback
import warnings
import zipfile
from collections import Counter
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa

import costmodel
from collectors.errors import DatasetError
from costmodel.cli.display import progress_bars
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.data.summary import summarise
from costmodel.data.t4_export import export_t4
from costmodel.data.validation import validate

SAMPLES = Path(__file__).parents[1] / "tests/data/released/logs"
MAX_CPU_S = 20  # for one input
MAX_RESIDENT_BYTES = 1 << 30
MAX_ADDRESS_SPACE_BYTES = 8 << 30  # a backstop; threads reserve much that they never use
MAX_MESSAGE_CHARACTERS = 1000
ODD_VALUES = [
    *(None, True, 0, -1, 2**31, 2**63, 10**400, 1e-60, 1e39, 1e308, float("nan"), float("inf")),
    *("", " ", "1", "nan", "a\ud800", "\0", "显卡", "../x", "[", "[1e999]", "linear-8x8x8", "expr-1", "x" * 5000),
    *("9999-99-99 UTC", "0001-01-01T00:00:00+23:59", "callable", "RuntimeFailedConfig"),
    *([], {}, [[]], [None], ["a", "a"], [{}], {"": {}}, {"task": [1, "a"]}, list(range(300))),
]
ODD_BYTES = [b"\0", b"\xff", b"\n", b"\r", b'"', b"\\", b",", b"{", b"}", b"[" * 3000, b"]", b"-nan", b"9" * 5000]


class Failure(Exception):
    """An input got neither a sound result nor a short message."""


def mutated_value(value: Any, rng: random.Random) -> Any:
    """Returns a JSON value with one part of it replaced, removed or doubled."""
    if not isinstance(value, list | dict) or not value or rng.random() < 0.1:
        return rng.choice(ODD_VALUES)
    value = value.copy()
    key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
    roll = rng.random()
    if roll < 0.1:
        del value[key]
    elif roll < 0.15 and isinstance(value, list):
        value.append(value[key])
    elif roll < 0.15:
        value[str(rng.choice(ODD_VALUES))] = value[key]
    else:
        value[key] = mutated_value(value[key], rng)
    return value


def mutated_json(data: bytes, rng: random.Random) -> bytes:
    try:
        values = [json.loads(data)]
    except ValueError:
        values = [json.loads(line) for line in data.splitlines()]
    for _ in range(rng.randint(1, 3)):
        position = rng.randrange(len(values))
        values[position] = mutated_value(values[position], rng)
    return "\n".join(map(json.dumps, values)).encode()


def mutated_bytes(data: bytes, rng: random.Random) -> bytes:
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        end = start + rng.choice([0, 1, 1, 1, 4, 40, len(data)])
        noise = rng.choice([rng.randbytes(min(end - start, 40)), rng.choice(ODD_BYTES), b""])
        data = data[:start] + noise + data[end:]
    return data


def as_tar(data: bytes, name: str) -> bytes:
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as archive:
        member = tarfile.TarInfo(name)
        member.size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue().rstrip(b"\0") + bytes(1024)  # with less padding, more mutations hit something


def as_zip(data: bytes, name: str, method: int) -> bytes:
    packed = io.BytesIO()
    with zipfile.ZipFile(packed, "w") as archive:
        archive.writestr(zipfile.ZipInfo(name), data, method)
    return packed.getvalue()


def random_input(samples: list[Path], rng: random.Random) -> tuple[str, bytes]:
    """Returns a file's name and content."""
    sample = rng.choice(samples)
    name = sample.name
    data = rng.choice([mutated_json, mutated_json, mutated_json, mutated_bytes])(sample.read_bytes(), rng)
    for _ in range(rng.choice([0, 0, 0, 1, 1, 2, 3])):
        member = rng.choice([name, f"../{name}", f"/a/{name}", f"显卡/{name}", "..", "/"])
        method = rng.choice([zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
        packers: dict[str, Callable[[bytes], bytes]] = {
            ".gz": partial(gzip.compress, mtime=0),
            ".bz2": bz2.compress,
            ".xz": partial(lzma.compress, preset=0),
            ".zst": partial(pa.compress, codec="zstd", asbytes=True),
            ".lz4": partial(pa.compress, codec="lz4", asbytes=True),
            ".tar": partial(as_tar, name=member),
            ".zip": partial(as_zip, name=member, method=method),
        }
        suffix = rng.choice([*packers, ".tar", ".zip", ".zip"])
        name += suffix
        data = packers[suffix](data)
        if rng.random() < 0.5:
            data = mutated_bytes(data, rng)
    return name, data


def check(source: Path, scratch: Path) -> str:
    """Imports a file twice and uses the dataset. Returns what became of it, or raises."""
    dataset = scratch / "dataset"
    try:
        report = import_logs(source, dataset)
    except DatasetError as refusal:
        check_messages([str(refusal)])
        return "refused"
    check_messages([*report.problems, *report.notes, *report.unsupported])
    if not report.statuses:
        return "no records"
    if faults := validate(dataset).faults:
        raise Failure(f"the dataset is unsound: {faults[0]}")
    if import_logs(source, dataset).rows_in_dataset != report.rows_in_dataset:
        raise Failure("importing again changed the number of rows")
    costmodel.read(dataset)
    summarise(dataset).tables()
    export_t4(dataset, scratch / "t4")
    if report.statuses["ok"]:
        load_groups(dataset)
    return "imported"


def check_messages(messages: list[str]) -> None:
    for message in messages:
        if len(message.encode()) > MAX_MESSAGE_CHARACTERS:
            raise Failure("a message is too long")


def check_within_caps(name: str, data: bytes) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "logs", name)
        source.parent.mkdir()
        source.write_bytes(data)
        shutil.copy(SAMPLES / "first/database_workload.json", source.with_name("workloads.json"))
        peak_before = peak_resident_bytes()
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        try:
            outcome = check(source, Path(scratch))
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)
    if peak_resident_bytes() > max(peak_before, MAX_RESIDENT_BYTES):
        raise Failure("it took too much memory")
    return outcome


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10


def out_of_time(*_: object) -> None:
    raise Failure("it took too long")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, nargs="*", help="small, whole, plain logs to mutate besides our own")
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--out", type=Path, default=Path("runs/fuzz-importers"))
    arguments = parser.parse_args()
    samples = [*sorted(filter(Path.is_file, SAMPLES.rglob("*"))), *arguments.samples]
    resource.setrlimit(resource.RLIMIT_AS, (MAX_ADDRESS_SPACE_BYTES, MAX_ADDRESS_SPACE_BYTES))
    signal.signal(signal.SIGPROF, out_of_time)
    warnings.simplefilter("ignore")

    outcomes: Counter[str] = Counter()
    failed_places = set()
    seconds = round(60 * arguments.minutes)
    start_s = time.monotonic()
    with progress_bars() as progress:
        for number in itertools.count():
            elapsed_s = time.monotonic() - start_s
            if elapsed_s > seconds:
                break
            progress("Fuzzing", int(elapsed_s), seconds)
            name, data = random_input(samples, random.Random(f"{arguments.seed}-{number}"))
            try:
                outcomes[check_within_caps(name, data)] += 1
            except Exception as error:
                outcomes["failed"] += 1
                frames = traceback.extract_tb(error.__traceback__)
                place = tuple((frame.filename, frame.lineno) for frame in frames)
                if place not in failed_places:  # one example of each is enough
                    failed_places.add(place)
                    arguments.out.mkdir(parents=True, exist_ok=True)
                    saved = arguments.out / f"{arguments.seed}-{number}-{name}"
                    saved.write_bytes(data)
                    print(f"{saved} failed:\n{traceback.format_exc()}", flush=True)
    counts = ", ".join(f"{count:,} {outcome}" for outcome, count in outcomes.most_common())
    print(f"{outcomes.total():,} inputs: {counts}. At most {peak_resident_bytes() >> 20} MiB were resident")
    sys.exit(1 if outcomes["failed"] else 0)


if __name__ == "__main__":
    main()
