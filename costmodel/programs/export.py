"""A tuned kernel as a folder that runs without costmodel."""

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from collectors.files import replacing, write_text
from collectors.program import Argument, Program, Source, Value
from costmodel.backends.registry import backend_of_language
from costmodel.kernels.parameters import Parameter
from costmodel.programs.errors import TuningError

FORMAT = 1  # of a saved result, and of an exported kernel
RESULT_FILE = "result.json"
KERNEL_FILE = "kernel.json"
LAUNCHER_FILE = "launcher.py"
EXPORTED_FIELDS = ("format", "task", "dtype", "device", "replayed", "language", "parameters", "steps")


def source_files(program: Program) -> dict[Source, str]:
    """The file name of each source: `kernel.cu`, `kernel2.cu` and so on."""
    names = {}
    for number, source in enumerate(program.sources, 1):
        stem = "kernel" if number == 1 else f"kernel{number}"
        names[source] = f"{stem}.{backend_of_language(source.language).source_suffix}"
    return names


def describe(program: Program, parameters: Sequence[Parameter]) -> dict[str, Any]:
    """All that it takes to build and launch a program, as JSON."""
    files = source_files(program)
    steps = [
        {
            "source": files[step.source],
            "entry": step.source.entry,
            "options": step.source.options,
            **asdict(step.launch),
            "arguments": list(map(_describe_argument, step.launch.arguments)),
        }
        for step in program.steps
    ]
    return {
        "source": steps[0]["source"],
        "language": program.sources[0].language,
        "parameters": [{"name": p.name, "role": p.role, "dtype": p.dtype.name, "shape": p.shape} for p in parameters],
        "steps": steps,
    }


def export(saved: Path, out: Path) -> None:
    """Writes the kernel of the result in `saved` to `out`, with a launcher that checks the files that it runs."""
    about, sources = _read_result(saved)
    files = {name: source.text.encode() for name, source in sources.items()}
    files |= backend_of_language(about["language"]).standalone_files(sources, about["steps"])
    for name, contents in files.items():
        with replacing(out / name) as temporary:
            temporary.write_bytes(contents)
    about["support"] = [name for name in files if name.endswith(".py") and name != LAUNCHER_FILE]
    # A later `tune` may save other sources to this folder, and they would not fit these arguments.
    about["sha256"] = {name: hashlib.sha256(files[name]).hexdigest() for name in files if not name.endswith(".py")}
    write_text(out / KERNEL_FILE, json.dumps(about, indent=1) + "\n")


def disable_unchecked_launcher(folder: Path, sources: Mapping[str, str]) -> None:
    """Called before these sources, by file name, are written to the folder.

    A launcher of the first release checks nothing, and would run them with its old arguments. It cannot without its
    description.
    """
    try:
        about = json.loads((folder / KERNEL_FILE).read_bytes())
        names = {step["source"] for step in about["steps"]} & sources.keys()
        changes = any((folder / name).read_text(encoding="utf-8") != sources[name] for name in names)
    except (OSError, ValueError, LookupError, TypeError):
        return  # no kernel was exported there
    if changes and "sha256" not in about:
        (folder / KERNEL_FILE).unlink()


def _describe_argument(argument: Argument) -> dict[str, Any]:
    fields = {"raw": argument.raw.hex()} if isinstance(argument, Value) else asdict(argument)
    return {"kind": type(argument).__name__, **fields}


def _read_result(folder: Path) -> tuple[dict[str, Any], dict[str, Source]]:
    """What an exported kernel keeps of the result, and its sources by file name."""
    try:
        result = json.loads((folder / RESULT_FILE).read_bytes())
        if result["format"] != FORMAT:
            raise ValueError(f"it has format {result['format']}, and this release reads {FORMAT}; upgrade costmodel")
        about = {name: result[name] for name in EXPORTED_FIELDS}
        backend_of_language(about["language"])
        sources = {}
        for step in about["steps"]:
            name = Path(step["source"]).name
            text = (folder / name).read_text(encoding="utf-8")
            sources[name] = Source(about["language"], text, tuple(step["options"]), step["entry"])
    except KeyError as missing:
        raise TuningError(f"{folder / RESULT_FILE} has no {missing}, so there is no kernel to export") from None
    except (OSError, ValueError, TypeError) as error:
        raise TuningError(f"cannot read the result in {folder}: {error}") from None
    return about, sources
