"""NeuSight's tables of eager PyTorch operators in float32."""

import re
from collections.abc import Iterator
from functools import partial

from costmodel.data.logs.formats.interface import ImportContext
from costmodel.data.logs.formats.library_tables import library_rows
from costmodel.data.logs.log_file import LogFile, printable
from costmodel.data.logs.rows import Row, Unsupported
from costmodel.data.logs.tables import Record, find_header, table_records, whole_number
from costmodel.kernels.library import SINGLE_CALLS, Convolution, Elementwise, Gemm, LibraryKernel, RowWise

COLUMNS = ("opname", "latency", "device", "b")
DTYPE = "float32"
VERSION_FOLDER = re.compile(r"p[0-9]+(\.[0-9]+)+")  # AMD's tables give PyTorch's version only as their folder's name
ROW_OPERATORS = {"softmax": "softmax", "ln": "layernorm"}
# Each one's operator and the tensors that it reads. A name that ends in `u` has a scalar for its second operand.
ELEMENTWISE_OPERATORS = {
    **{name: (name, 2) for name in ("add", "mul", "div", "pow")},
    **{f"{name}u": (name, 1) for name in ("add", "mul", "div", "pow")},
    **{name: (name, 1) for name in ("relu", "gelu", "tanh")},
}


class NeuSightFormat:
    description = "NeuSight operator table"

    def __init__(self, context: ImportContext) -> None:
        self._context = context

    def recognises(self, file: LogFile) -> bool:
        return find_header(file, COLUMNS) is not None

    def rows(self, file: LogFile) -> Iterator[Row]:
        header = find_header(file, COLUMNS)
        assert header is not None
        folder = file.location.parent.name
        describe = partial(_described, folder if VERSION_FOLDER.fullmatch(folder) else "")
        return library_rows(file, table_records(file, header, self._context.report), describe, self._context)


def _described(folder_version: str, record: Record) -> tuple[LibraryKernel, Row]:
    version = (record.get("torch version") or folder_version).lower().removeprefix("p")
    library = printable(f"pytorch {version}".strip())
    return _kernel(record), {"timing": SINGLE_CALLS, "cache": "warm", "compiler": library}


def _kernel(record: Record) -> LibraryKernel:
    def size(column: str) -> int:
        return whole_number(record[column])

    operator = record["opname"].lower()
    # NeuSight's N is the reduced axis, which is our k.
    if operator == "linear":
        return Gemm(dtype=DTYPE, m=size("b") * size("m"), n=size("k"), k=size("n"), bias=True)
    if operator == "bmm":
        return Gemm(dtype=DTYPE, batch=size("b"), m=size("m"), n=size("k"), k=size("n"), layout="nn")
    if operator == "conv":
        filter_side = size("kernel_szie" if "kernel_szie" in record else "kernel_size")  # the first is as published
        return Convolution(
            dtype=DTYPE,
            batch=size("b"),
            height=size("input_size"),
            width=size("input_size"),
            channels=size("input_channel"),
            outputs=size("output_channel"),
            filter=(filter_side, filter_side),
            stride=(size("stride"), size("stride")),
            padding=(size("padding"), size("padding")),
        )
    if operator in ROW_OPERATORS:
        return RowWise(dtype=DTYPE, operator=ROW_OPERATORS[operator], rows=size("b"), columns=size("h"))
    if operator in ELEMENTWISE_OPERATORS:
        name, inputs = ELEMENTWISE_OPERATORS[operator]
        return Elementwise(dtype=DTYPE, operator=name, rows=size("b"), columns=size("h"), inputs=inputs)
    raise Unsupported(f"NeuSight's operator {operator!r}")
