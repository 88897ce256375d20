"""Turns a command's arguments, as a user types them, into what Hydra's override grammar takes."""

import re

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Quote, QuotedString
from hydra.errors import HydraException

from collectors.errors import UserError


def hydra_arguments(command: str, arguments: list[str]) -> list[str]:
    if command == "dataset" and arguments and arguments[0].isalpha():
        arguments = [f"action={arguments[0]}", *arguments[1:]]
    if any(argument.startswith("--e") for argument in arguments):  # Hydra takes any prefix of a flag
        raise UserError("Hydra's --experimental-rerun loads a pickle, and is not offered")
    # Hydra wants its overrides together, and users put --multirun anywhere.
    overrides = [_quoted_if_needed(argument) for argument in arguments if _is_override(argument)]
    return overrides + [argument for argument in arguments if not _is_override(argument)]


def out_varies_by_job(arguments: list[str]) -> bool:
    """Whether `out` is swept or interpolated, so that the jobs of a multirun already write apart."""
    return any(re.match(r"out=.*(,|\$\{)", argument) for argument in arguments)


def _is_override(argument: str) -> bool:
    return "=" in argument and not argument.startswith("-")


def _quoted_if_needed(override: str) -> str:
    """Hydra's grammar refuses letters and signs that are common in paths, unless they are quoted."""
    key, _, value = override.partition("=")
    if key == "expression" and value[:1] not in "'\"":  # its commas are no sweep
        return f"{key}={_quoted(value)}"
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException:
        return f"{key}={_quoted(value)}"
    return override


def _quoted(text: str) -> str:
    return QuotedString(text, Quote.single).with_quotes()
