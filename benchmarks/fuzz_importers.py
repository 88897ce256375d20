"""Feeds the importers damaged and odd files. Each must give a sound dataset or a short message, within caps.

Inputs are mutations of small logs, as bytes, JSON or cells, packed at random and then perhaps damaged again. An input
that fails is saved in `--out`, and the exit status is then 1. A seed always gives the same inputs.
"""

import argparse
import bz2
import gzip
import io
import json
import lzma
import random
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
from fuzzing import Failure, Input, add_fuzz_options, check_messages, fuzz

import costmodel
from collectors.errors import DatasetError
from costmodel.data.groups import load_groups
from costmodel.data.logs.importer import import_logs
from costmodel.data.summary import summarise
from costmodel.data.t4_export import export_t4
from costmodel.data.validation import validate
from costmodel.kernels.library import LIBRARY_FAMILY
from costmodel.models.analytic import Analytic

SAMPLES = Path(__file__).parents[1] / "tests/data/released/logs"
TABLES = Path(__file__).with_name("fuzz-samples")
TABLE_SUFFIXES = (".csv", ".txt")
ODD_VALUES = [
    *(None, True, 0, -1, 2**31, 2**63, 10**400, 1e-60, 1e39, 1e308, float("nan"), float("inf")),
    *("", " ", "1", "nan", "a\ud800", "\0", "显卡", "../x", "[", "[1e999]", "linear-8x8x8", "expr-1", "x" * 5000),
    *("9999-99-99 UTC", "0001-01-01T00:00:00+23:59", "callable", "RuntimeFailedConfig"),
    *([], {}, [[]], [None], ["a", "a"], [{}], {"": {}}, {"task": [1, "a"]}, list(range(300))),
]
ODD_BYTES = [b"\0", b"\xff", b"\n", b"\r", b'"', b"\\", b",", b"{", b"}", b"[" * 3000, b"]", b"-nan", b"9" * 5000]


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


def mutated_table(data: bytes, rng: random.Random) -> bytes:
    lines = data.splitlines()
    position = rng.randrange(len(lines))
    if lines[position].startswith(b"{"):
        lines[position] = mutated_json(lines[position], rng)
    else:
        cells = lines[position].split(b",")
        cells[rng.randrange(len(cells))] = str(rng.choice(ODD_VALUES)).encode(errors="replace")
        lines[position] = b",".join(cells)
    return b"\n".join(lines)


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


def random_input(samples: list[Path], rng: random.Random) -> Input:
    sample = rng.choice(samples)
    name = sample.name
    mutated_content = mutated_table if sample.suffix in TABLE_SUFFIXES else mutated_json
    data = rng.choice([mutated_content, mutated_content, mutated_content, mutated_bytes])(sample.read_bytes(), rng)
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
    return Input(name, data)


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
    records = costmodel.read(dataset)
    summarise(dataset).tables()
    export_t4(dataset, scratch / "t4")
    if (records["status"] == "ok").any() and not (records["family"] == LIBRARY_FAMILY).all():
        for group in load_groups(dataset):
            if not (Analytic().predict(group.task, group.device, group.schedules) > 0).all():
                raise Failure("a plan's estimate is not a positive number")
    return "imported"


def check_in_new_folder(given: Input) -> str:
    with tempfile.TemporaryDirectory() as scratch:
        source = Path(scratch, "logs", given.name)
        source.parent.mkdir()
        source.write_bytes(given.data)
        shutil.copy(SAMPLES / "first/database_workload.json", source.with_name("workloads.json"))
        return check(source, Path(scratch))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("samples", type=Path, nargs="*", help="small, whole, plain logs to mutate besides our own")
    add_fuzz_options(parser, out="runs/fuzz-importers")
    options = parser.parse_args()
    tables = sorted(path for path in TABLES.iterdir() if path.suffix in TABLE_SUFFIXES)
    samples = [*sorted(filter(Path.is_file, SAMPLES.rglob("*"))), *tables, *options.samples]
    fuzz(options, partial(random_input, samples), check_in_new_folder)


if __name__ == "__main__":
    main()
