"""A tuned kernel as a folder that runs without costmodel."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import collectors
from collectors.builder import Builder
from collectors.files import replacing, write_text
from collectors.program import Program, Source, Value
from costmodel.kernels.parameters import Parameter
from costmodel.search.kept import FORMAT
from costmodel.search.loop import TuningError

RESULT_FILE = "result.json"
SOURCE_FILES = {"c": "kernel.c", "cuda": "kernel.cu"}
EXPORTED = ("format", "task", "dtype", "device", "replayed", "language", "entry", "options", "parameters", "launch")


def describe(program: Program, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """All that it takes to build and launch a source, as JSON."""
    arguments = [
        {"kind": type(a).__name__, **({"raw": a.raw.hex()} if isinstance(a, Value) else asdict(a))}
        for a in program.launch.arguments
    ]
    return {
        "source": SOURCE_FILES[program.source.language],
        "language": program.source.language,
        "entry": program.source.entry,
        "options": program.source.options,
        "parameters": [{"name": p.name, "role": p.role, "dtype": p.dtype.name, "shape": p.shape} for p in parameters],
        "launch": {**asdict(program.launch), "arguments": arguments},
    }


def export(saved: Path, out: Path) -> None:
    """`saved` is the folder of a result."""
    try:
        result = json.loads((saved / RESULT_FILE).read_bytes())
        if result["format"] != FORMAT:
            raise ValueError(f"it has format {result['format']}, and this release reads {FORMAT}; upgrade costmodel")
        about = {name: result[name] for name in EXPORTED}
        text = (saved / SOURCE_FILES[about["language"]]).read_text(encoding="utf-8")
    except KeyError as missing:
        raise TuningError(f"{saved / RESULT_FILE} has no {missing}, so there is no kernel to export") from None
    except (OSError, ValueError, TypeError) as error:
        raise TuningError(f"cannot read the result in {saved}: {error}") from None
    copies = {"launcher.py": Path(__file__).parent / f"launchers/{'cpu' if about['language'] == 'c' else 'cuda'}.py"}
    if about["language"] == "cuda":
        copies["kernel.cubin"] = Path(
            Builder().require(Source("cuda", text, tuple(about["options"]), about["entry"])).path
        )
    if any(argument["kind"] == "TensorMap" for argument in about["launch"]["arguments"]):
        copies["tensor_map.py"] = Path(collectors.__file__).parent / "cuda/tensor_map.py"
    for name, original in copies.items():
        with replacing(out / name) as temporary:
            temporary.write_bytes(original.read_bytes())
    write_text(out / SOURCE_FILES[about["language"]], text)
    write_text(out / "kernel.json", json.dumps(about, indent=1) + "\n")
