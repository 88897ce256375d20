"""A tuned kernel as a folder that runs without costmodel."""

import hashlib
import json
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np

from collectors.files import replacing, write_text
from collectors.program import Argument, Launch, Pointer, Program, Scratch, Source, Step, TensorMap, Value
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
    steps = describe_steps(program)
    return {
        "source": steps[0]["source"],
        "language": program.sources[0].language,
        "parameters": describe_parameters(parameters),
        "steps": steps,
    }


def describe_steps(program: Program) -> list[dict[str, Any]]:
    files = source_files(program)
    return [
        {
            "source": files[step.source],
            "entry": step.source.entry,
            "options": step.source.options,
            **asdict(step.launch),
            "arguments": list(map(_describe_argument, step.launch.arguments)),
        }
        for step in program.steps
    ]


def describe_parameters(parameters: Sequence[Parameter]) -> list[dict[str, Any]]:
    return [{"name": p.name, "role": p.role, "dtype": p.dtype.name, "shape": p.shape} for p in parameters]


def read_steps(steps: Sequence[Mapping[str, Any]], language: Any, texts: Mapping[str, str]) -> Program:
    """The inverse of `describe_steps`. `texts` holds the sources by file name."""
    return Program(tuple(Step(_read_source(s, language, texts[s["source"]]), _read_launch(s)) for s in steps))


def read_parameters(parameters: Sequence[Mapping[str, Any]], frozen: Collection[str]) -> list[Parameter]:
    """The inverse of `describe_parameters`. `frozen` names the frozen ones."""
    return [
        Parameter(p["name"], p["role"], np.dtype(p["dtype"]), tuple(p["shape"]), frozen=p["name"] in frozen)
        for p in parameters
    ]


def export(saved: Path, out: Path) -> None:
    """Writes the kernel of the result in `saved` to `out`, with a launcher that checks the files that it runs."""
    about, sources = _read_result(saved)
    files = {name: source.text.encode() for name, source in sources.items()}
    files |= backend_of_language(about["language"]).standalone_files(sources, about["steps"])
    require_no_users_files(out, files)
    _require_no_users_modules(out, files)
    for name, contents in files.items():
        with replacing(out / name) as temporary:
            temporary.write_bytes(contents)
    about["support"] = [name for name in files if name.endswith(".py") and name != LAUNCHER_FILE]
    # A later `tune` may save other sources to this folder, and they would not fit these arguments.
    about["sha256"] = {name: hashlib.sha256(files[name]).hexdigest() for name in files if not name.endswith(".py")}
    write_text(out / KERNEL_FILE, json.dumps(about, indent=1) + "\n")


def require_no_users_files(folder: Path, names: Iterable[str]) -> None:
    """Raises if writing a result and these files to the folder would replace anything but an earlier result."""
    descriptions = [name for name in (RESULT_FILE, KERNEL_FILE) if (folder / name).exists()]
    for name in descriptions:
        if not _description(folder / name):
            raise _would_be_lost(folder / name)
    for name in names:
        if not descriptions and (folder / name).exists():
            raise _would_be_lost(folder / name)


def _require_no_users_modules(folder: Path, files: Mapping[str, bytes]) -> None:
    """A result that was only saved accounts for no Python file, so one that lies beside it may be the user's."""
    exported = _description(folder / KERNEL_FILE).get("support", [])
    for name, contents in files.items():
        if name.endswith(".py") and name not in exported and (folder / name).exists():
            present = (folder / name).read_bytes()
            is_our_launcher = name == LAUNCHER_FILE and KERNEL_FILE.encode() in present
            if present != contents and not is_our_launcher:
                raise _would_be_lost(folder / name)


def _description(path: Path) -> dict[str, Any]:
    """What a saved result or an exported kernel says of itself. It is empty if the file is neither."""
    try:
        about = json.loads(path.read_bytes())
        return about if {"format", "task", "replayed"} <= about.keys() else {}
    except (OSError, ValueError, AttributeError, RecursionError):
        return {}


def _would_be_lost(path: Path) -> TuningError:
    return TuningError(f"{path} is of no tuning result, and could be lost; write to another folder")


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


def _read_source(step: Mapping[str, Any], language: Any, text: str) -> Source:
    return Source(language, text, tuple(step["options"]), step["entry"])


def _read_launch(step: Mapping[str, Any]) -> Launch:
    fields = {name: value for name, value in step.items() if name not in ("source", "entry", "options")}
    fields["arguments"] = list(map(_read_argument, step["arguments"]))
    return Launch(**_with_tuples(fields))


def _read_argument(described: Mapping[str, Any]) -> Argument:
    fields = _with_tuples(described)
    kind = fields.pop("kind")
    if kind == "Value":
        return Value(bytes.fromhex(fields["raw"]))
    if isinstance(fields.get("buffer"), dict):
        fields["buffer"] = Scratch(**fields["buffer"])
    return {"Pointer": Pointer, "Scratch": Scratch, "TensorMap": TensorMap}[kind](**fields)


def _with_tuples(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}


def _read_result(folder: Path) -> tuple[dict[str, Any], dict[str, Source]]:
    """What an exported kernel keeps of the result, and its sources by file name."""
    try:
        result = json.loads((folder / RESULT_FILE).read_bytes())
        if result["format"] != FORMAT:
            raise ValueError(f"it has format {result['format']}, and this release reads {FORMAT}; upgrade costmodel")
        about = {name: result[name] for name in EXPORTED_FIELDS}
        backend_of_language(about["language"])
        if not about["steps"] or not isinstance(about["parameters"], list):
            raise ValueError("it lacks the kernel's steps or parameters")
        sources = {}
        for step in about["steps"]:
            name = Path(step["source"]).name
            text = (folder / name).read_text(encoding="utf-8")
            sources[name] = _read_source(step, about["language"], text)
    except KeyError as missing:
        raise TuningError(f"{folder / RESULT_FILE} has no {missing}, so there is no kernel to export") from None
    except (OSError, ValueError, TypeError, RecursionError) as error:
        raise TuningError(f"cannot read the result in {folder}: {error}") from None
    return about, sources
