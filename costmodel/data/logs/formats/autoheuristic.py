"""The logs of Inductor's AutoHeuristic, for any operator: a line of JSON, then a table with a row for each timing."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from collectors.measurement import Status
from collectors.schema import UNKNOWN
from costmodel.backends.cuda import triton_gemm
from costmodel.data.identity import AUTOHEURISTIC_PREFIX, VARIANT_SEPARATOR
from costmodel.data.logs.device_names import Hardware, file_stem
from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.json_lines import parse_line
from costmodel.data.logs.log_file import LogFile, printable
from costmodel.data.logs.records import table_rows
from costmodel.data.logs.rows import MALFORMED, US_PER_MS, Row, canonical, failure_columns, success_columns
from costmodel.data.logs.tables import Record, decimal, find_header, opening_text, table_records
from costmodel.devices.catalog import catalogued_gpu
from costmodel.devices.gpu import Gpu
from costmodel.tasks.dtypes import DTYPES

COLUMNS = ("choice", "feedback")
METADATA = re.compile(r'\{.*"numerical_features".*\}')
TRITON_CHOICE = re.compile(r"type=triton((_[A-Za-z-]+=-?\d{1,9})+)")
KNOB_NAMES = {"BLOCK-M": "bm", "BLOCK-N": "bn", "BLOCK-K": "bk", "numstages": "stages", "numwarps": "warps"}
ABSENT_KNOB = -1
DTYPE_COLUMNS = ("dtype", "mat1_dtype")
SIZE_FEATURE = re.compile(r"[a-z]|.*(stride|length).*")  # others, such as an intensity, may have decimals
GROUPED_DIGITS = re.compile(r"\d{1,3}[.,]\d{3}")  # a spreadsheet's 1.024 must not be read as about 1
NEARBY_FOLDERS = 2  # whose names may say which GPU it was
CACHED_CELLS = 1024  # a log repeats its choices, and a task's rows lie together


@dataclass(frozen=True)
class Metadata:
    operator: str
    arch: str
    numerical: tuple[str, ...]  # the columns that describe the task, in lower case
    categorical: tuple[str, ...]


class AutoHeuristicFormat:
    description = "AutoHeuristic log"

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def recognises(self, file: LogFile) -> bool:
        return find_header(file, COLUMNS) is not None

    def rows(self, file: LogFile) -> Iterator[Row]:
        report = self._context.report
        header = find_header(file, COLUMNS)
        assert header is not None
        metadata = _metadata(opening_text(file))
        if metadata is None:
            report.complain(file.place, "lacks AutoHeuristic's first line of JSON, which names its operator and GPU")
            return iter(())
        features = (*metadata.numerical, *metadata.categorical)
        if missing := set(features) - set(header.names):
            report.complain(file.place, f"lacks the column {min(missing)}, which its first line names")
            return iter(())
        device_columns = self._device_columns(file, metadata.arch)

        def row(record: Record) -> Row:
            return {
                **_task_columns(metadata, tuple(record[name] for name in features)),
                **_choice_columns(record["choice"]),
                **device_columns,
                **_outcome_columns(decimal(record["feedback"])),
            }

        return table_rows(file, table_records(file, header, report), row, report)

    def _device_columns(self, file: LogFile, arch: str) -> Row:
        """The log has only the compute capability. A GPU that its path names is taken if it has that capability."""
        nearby = " ".join([*file.location.parts[-1 - NEARBY_FOLDERS : -1], file_stem(file)])
        gpus = {word: gpu for word in re.split(r"[^a-z0-9]+", nearby.lower()) if (gpu := _gpu_with(word, arch))}
        word = next(iter(gpus)) if len(gpus) == 1 else ""
        hardware = Hardware(name=f"cuda {arch} {word}" if word else "", target="cuda", arch=arch)
        columns = self._context.devices.of_folder(file, hardware)
        if gpu := catalogued_gpu(columns["device"]) or gpus.get(word):
            columns["device_spec"] = replace(gpu.device, name=columns["device"]).json
        return columns


def _gpu_with(word: str, arch: str) -> Gpu | None:
    gpu = catalogued_gpu(word)
    return gpu if gpu and gpu.arch == arch else None


def _metadata(text: str) -> Metadata | None:
    found = METADATA.search(text.replace('""', '"'))  # a spreadsheet doubles its quotes
    try:
        fields = parse_line(found[0].encode()) if found else {}
        major, minor = fields["device_capa"]
        return Metadata(
            operator=printable(fields["name"]),
            arch=f"sm_{major:d}{minor:d}",
            numerical=tuple(name.lower() for name in fields["numerical_features"]),
            categorical=tuple(name.lower() for name in fields["categorical_features"]),
        )
    except MALFORMED:
        return None


@lru_cache(maxsize=CACHED_CELLS)
def _task_columns(metadata: Metadata, cells: Sequence[str]) -> Row:
    """A task's name has its sizes, and then its layout and dtypes, in which its twins differ."""
    count = len(metadata.numerical)
    numbers = {name: _number(name, cell) for name, cell in zip(metadata.numerical, cells[:count], strict=True)}
    categories = [cell.lower().removeprefix("torch.") for cell in cells[count:]]
    words = dict(zip(metadata.categorical, categories, strict=True))
    strides = {name: size for name, size in numbers.items() if "stride" in name}
    shape = {name: size for name, size in numbers.items() if name not in strides}
    name = f"{AUTOHEURISTIC_PREFIX}{metadata.operator} {_listed(shape)}{VARIANT_SEPARATOR}{_listed(strides | words)}"

    sizes = numbers | {f"{feature}={word}": 1 for feature, word in words.items()}
    dtype = next((words[column] for column in DTYPE_COLUMNS if words.get(column) in DTYPES), UNKNOWN)
    if dtype != UNKNOWN:
        sizes["item_bytes"] = DTYPES[dtype].item_bytes
    if "using_tf32" in words:
        sizes["tensor_cores"] = int(words["using_tf32"] != "false")
    return {"task": printable(name), "dtype": dtype, "sizes": canonical(sizes)}


def _number(feature: str, cell: str) -> float:
    number = decimal(cell)
    if not math.isfinite(number) or (SIZE_FEATURE.fullmatch(feature) and GROUPED_DIGITS.fullmatch(cell)):
        raise ValueError(f"{cell} is no size")
    return int(number) if number.is_integer() else number


def _listed(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={value}" for name, value in values.items())


@lru_cache(maxsize=CACHED_CELLS)
def _choice_columns(choice: str) -> Row:
    if not choice:
        raise ValueError("the choice is empty")
    triton = TRITON_CHOICE.fullmatch(choice)
    if not triton:
        return {"family": triton_gemm.OTHER_CHOICES, "schedule": canonical({"choice": choice})}
    settings = (setting.split("=") for setting in triton[1].split("_")[1:])
    knobs = {KNOB_NAMES.get(name, name): int(value) for name, value in settings if int(value) != ABSENT_KNOB}
    return {"family": triton_gemm.FAMILY if triton_gemm.is_plannable(knobs) else "triton", "schedule": canonical(knobs)}


def _outcome_columns(feedback_ms: float) -> Row:
    if feedback_ms == math.inf:  # Inductor's time for a choice that did not compile or run
        return failure_columns(Status.FAILED)
    return success_columns(US_PER_MS * feedback_ms, ())
