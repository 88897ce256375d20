"""Turns a command's arguments, as a user types them, into what Hydra's override grammar takes.

That grammar reads `2024_01` and `1.10` as numbers, and refuses letters and signs that are common in paths. So a path
or a name is quoted wherever it would not reach the command as it was typed.
"""

import difflib
import re
from collections.abc import Mapping
from typing import Any

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override, Quote, QuotedString
from hydra.errors import HydraException
from omegaconf.errors import ConfigAttributeError

from collectors.errors import UserError

MULTIRUN_FLAGS = ("-m", "--multirun")
# The options that take numbers although their default is null. Any other whose default is no number takes text.
OPTIONAL_NUMBERS = ("trials", "seconds", "steps", "batch", "tokens", "context", "workspace_bytes", "shapes")
NESTED_TEXT_OPTION = re.compile(r"boards\..+\.(dataset|logs|device|test|title)|hydra\.(run|sweep)\.dir")
# Hydra's punctuation has no meaning in quotes, after a backslash, or inside `${...}`.
QUOTED = r"""'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*["]"""
PROTECTED = r"\\.|\$\{[^}]*\}"
BETWEEN_COMMAS = re.compile(rf"\s*({QUOTED}|(?:{PROTECTED}|[^,])+)")
BETWEEN_PUNCTUATION = re.compile(rf"\s*({QUOTED}|(?:{PROTECTED}|[^,()\[\]])+)")
INTERPOLATION = re.compile(r"\$\{([^${}]+)")
JOB_PROPERTY = re.compile(r"hydra[:.](?!runtime\.cwd)")  # such as ${hydra:job.num}
DEVELOPERS_ADVICE = re.compile(r"\n+(?:To append|Config search path|See https|\s+full_key)")


def hydra_arguments(command: str, arguments: list[str], defaults: Mapping[str, Any]) -> list[str]:
    """`defaults` has the command's options, as its configuration file sets them."""
    if command == "dataset" and arguments and arguments[0].isalpha():
        arguments = [f"action={arguments[0]}", *arguments[1:]]
    if any(argument.startswith("--e") for argument in arguments):  # Hydra takes any prefix of a flag
        raise UserError("Hydra's --experimental-rerun loads a pickle, and is not offered")
    multirun = any(flag in arguments for flag in MULTIRUN_FLAGS)
    overrides = []
    for key, value in _overrides(arguments):
        overrides.append(f"{key}={_spelled(key, value, defaults, multirun)}")
    # Hydra wants its overrides together, and users put --multirun anywhere.
    return overrides + [argument for argument in arguments if not _is_override(argument)]


def out_varies_by_job(arguments: list[str]) -> bool:
    """Whether `out` depends on every option that is swept, so that the jobs of a multirun already write apart."""
    values = {key.lstrip("+"): value for key, value in _overrides(arguments)}
    swept = {key for key, value in values.items() if _is_sweep(value)}
    sources = _interpolated_keys("out", values)
    if any(map(JOB_PROPERTY.match, sources)):
        return True
    if not swept:  # a sweeper's own configuration makes the jobs
        return sources != {"out"}
    return all(any(source == key or source.startswith(f"{key}.") for source in sources) for key in swept)


def hydra_error_cause(error: Exception) -> str:
    """What is wrong with the options, without the advice that Hydra adds for those who develop with it."""
    unknown = error.__cause__
    if not (isinstance(unknown, ConfigAttributeError) and unknown.full_key and unknown.parent_node):
        return DEVELOPERS_ADVICE.split(str(error))[0]
    group, dot, name = unknown.full_key.rpartition(".")
    options = [str(option) for option in unknown.parent_node if option != "hydra"]
    if similar := difflib.get_close_matches(name, options, n=1):
        return f"there is no option {unknown.full_key}; did you mean {group}{dot}{similar[0]}?"
    owner = f"those of {group}" if group else "the options"
    return f"there is no option {unknown.full_key}; {owner} are {', '.join(options)}"


def _is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


def _overrides(arguments: list[str]) -> list[tuple[str, str]]:
    parts = (argument.partition("=") for argument in arguments if _is_override(argument))
    return [(key, value) for key, _, value in parts]


def _interpolated_keys(key: str, values: Mapping[str, str]) -> set[str]:
    """The key, and all whose values go into its own."""
    found = {key}
    waiting = [key]
    while waiting:
        named = set(INTERPOLATION.findall(values.get(waiting.pop(), "")))
        waiting += named - found
        found |= named
    return found


def _spelled(key: str, value: str, defaults: Mapping[str, Any], multirun: bool) -> str:
    """The value as Hydra must be given it."""
    name = key.lstrip("+")
    if name == "expression" and value[:1] not in "'\"":  # its commas are no sweep
        return _quoted(value)
    is_list = value.startswith("[") and value.endswith("]")
    if name == "model" and is_list and not _takes_text(name, defaults):  # Hydra would merge their settings
        raise UserError(f"model takes one value, not {value}; for several, use --multirun model={value[1:-1]}")
    parsed = _parsed(value)
    if not _takes_text(name, defaults):
        return value if parsed else _quoted(value)
    if value.startswith("{") or (is_list and name == "out" and not _is_sweep(value)):  # the brackets are in the path
        return _quoted(value)
    if parsed:
        return BETWEEN_PUNCTUATION.sub(lambda item: _kept_as_typed(item[1].rstrip()), value)
    if is_list:
        return f"[{_each_quoted(value[1:-1])}]"
    return _each_quoted(value) if multirun else _quoted(value)


def _takes_text(name: str, defaults: Mapping[str, Any]) -> bool:
    if name not in defaults:
        return bool(NESTED_TEXT_OPTION.fullmatch(name))
    return name not in OPTIONAL_NUMBERS and isinstance(defaults[name], str | None)


def _each_quoted(items: str) -> str:
    """For a list or a sweep that Hydra refuses as it stands, such as `~/a,~/b`."""
    stripped = [item.rstrip() for item in BETWEEN_COMMAS.findall(items)]
    return ",".join(_kept_as_typed(item) if _parsed(item) else _quoted(item) for item in stripped)


def _kept_as_typed(item: str) -> str:
    """Quotes what Hydra would read as a number or a truth value, and so write otherwise."""
    parsed = _parsed(item)
    if parsed and isinstance(parsed.value(), int | float) and str(parsed.value()) != item:
        return _quoted(item)
    return item


def _is_sweep(value: str) -> bool:
    parsed = _parsed(value)
    return parsed is not None and parsed.is_sweep_override()


def _parsed(value: str) -> Override | None:
    """None if Hydra's grammar refuses the value."""
    try:
        return OverridesParser.create().parse_override(f"key={value}")
    except HydraException:
        return None


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
