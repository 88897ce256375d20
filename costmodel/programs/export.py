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
from costmodel.kernels.family import BACKENDS_FOLDER
from costmodel.kernels.parameters import Parameter
from costmodel.programs.errors import TuningError

FORMAT = 1  # of a saved result, and of an exported kernel
RESULT_FILE = "result.json"
EXTENSIONS = {"c": "c", "cuda": "cu"}
EXPORTED = ("format", "task", "dtype", "device", "replayed", "language", "parameters", "steps")


def source_files(program: Program) -> dict[Source, str]:
    return {s: f"kernel{at + 1 if at else ''}.{EXTENSIONS[s.language]}" for at, s in enumerate(program.sources)}


def describe(program: Program, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """All that it takes to build and launch a program, as JSON."""
    files = source_files(program)
    steps = []
    for step in program.steps:
        arguments = [
            {"kind": type(a).__name__, **({"raw": a.raw.hex()} if isinstance(a, Value) else asdict(a))}
            for a in step.launch.arguments
        ]
        built = {"source": files[step.source], "entry": step.source.entry, "options": step.source.options}
        steps.append({**built, **asdict(step.launch), "arguments": arguments})
    return {
        "source": steps[0]["source"],
        "language": program.sources[0].language,
        "parameters": [{"name": p.name, "role": p.role, "dtype": p.dtype.name, "shape": p.shape} for p in parameters],
        "steps": steps,
    }


def export(saved: Path, out: Path) -> None:
    """`saved` is the folder of a result."""
    try:
        result = json.loads((saved / RESULT_FILE).read_bytes())
        if result["format"] != FORMAT:
            raise ValueError(f"it has format {result['format']}, and this release reads {FORMAT}; upgrade costmodel")
        about = {name: result[name] for name in EXPORTED}
        steps = {Path(step["source"]).name: step for step in about["steps"]}
        texts = {name: (saved / name).read_text(encoding="utf-8") for name in steps}
    except KeyError as missing:
        raise TuningError(f"{saved / RESULT_FILE} has no {missing}, so there is no kernel to export") from None
    except (OSError, ValueError, TypeError) as error:
        raise TuningError(f"cannot read the result in {saved}: {error}") from None
    copies = {"launcher.py": BACKENDS_FOLDER / ("cpu" if about["language"] == "c" else "cuda") / "standalone.py"}
    for name, step in steps.items() if about["language"] == "cuda" else ():
        binary = Builder().require(Source("cuda", texts[name], tuple(step["options"]), step["entry"]))
        copies[f"{Path(name).stem}.cubin"] = Path(binary.path)
    if any(argument["kind"] == "TensorMap" for step in about["steps"] for argument in step["arguments"]):
        copies["tensor_map.py"] = Path(collectors.__file__).parent / "cuda/tensor_map.py"
    for name, original in copies.items():
        with replacing(out / name) as temporary:
            temporary.write_bytes(original.read_bytes())
    for name, text in texts.items():
        write_text(out / name, text)
    write_text(out / "kernel.json", json.dumps(about, indent=1) + "\n")
