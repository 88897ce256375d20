"""The entry point: picks the command, hands its overrides to Hydra, and reports bad input without a traceback."""

import importlib
import os
import re
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any

from costmodel.shipped import shipped

COMMANDS = {
    "collect": "Sample programs, measure them, and store the records; the same command resumes",
    "import": "Add another tuner's logs to a dataset",
    "dataset": "Summarise, validate, merge, compact or export datasets, or write a card",
    "train": "Train a cost model on a dataset",
    "evaluate": "Score a model on tasks that it has not seen",
    "leaderboard": "Train and score models alike over several seeds, and write the table",
    "predict": "Add predicted latencies to a table of programs",
    "transfer": "Adapt a neural model to another device's records",
    "adapt": "Measure this machine for a minute, adapt the shipped model, and keep it if it is better",
    "tune": "Search for a task's fastest kernel",
    "latency": "Predict a PyTorch module's latency on a device, layer by layer",
    "passes": "Measure a PyTorch module under sequences of graph passes, for the selector to learn from",
    "export": "Write a tuned kernel's source and a launcher that run without costmodel",
}
BAD_INPUT = 2


def main() -> None:
    name, *arguments = sys.argv[1:] or ["--help"]
    if name in ("-h", "--help"):
        lines = "".join(f"  {command:<13}{purpose}\n" for command, purpose in COMMANDS.items())
        print(
            f"usage: costmodel COMMAND [option=value ...] [--multirun]\n\n{lines}\n"
            "`costmodel COMMAND --help` lists the options."
        )
    elif name not in COMMANDS:
        _fail(f"unknown command {name!r}; the commands are {', '.join(COMMANDS)}")
    elif {"-h", "--help"} & set(arguments):
        options = (shipped("conf") / name / "config.yaml").read_text().partition("\n\n")[2]
        print(f"costmodel {name}: {COMMANDS[name]}.\n\nSet these as option=value:\n\n{options}")
    else:
        with _reporting(name):
            _run(name, arguments)


@contextmanager
def _reporting(name: str) -> Iterator[None]:
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from collectors.errors import UserError
    from costmodel.tasks.errors import TaskError

    try:
        yield
    except KeyboardInterrupt:
        _fail("interrupted", 128 + signal.SIGINT)
    except (HydraException, OmegaConfBaseException) as error:
        cause = re.split(r"\n+(?:To append|Config search path|See https|\s+full_key)", str(error))[0]
        _fail(f"{cause}\nSee `costmodel {name} --help`.")
    except (UserError, TaskError, OSError) as error:
        _fail(str(error))


def _run(name: str, arguments: list[str]) -> None:
    import hydra
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    if name == "dataset" and arguments and arguments[0].isalpha():
        arguments = [f"action={arguments[0]}", *arguments[1:]]
    if any(argument.startswith("--e") for argument in arguments):
        _fail("Hydra's --experimental-rerun loads a pickle, and is not offered")
    # Hydra wants its overrides together, and users put --multirun anywhere.
    ordered = sorted(arguments, key=lambda argument: argument.startswith("-") or "=" not in argument)
    sys.argv = [f"costmodel {name}", *map(_quoted_if_needed, ordered)]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a traceback
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # so that waiting rows are saved
    ConfigStore.instance().store("shared", OmegaConf.load(shipped("conf") / "shared.yaml"), package="_global_")
    tuning: Any = OmegaConf.load(shipped("conf") / "tune/config.yaml")
    del tuning["defaults"]
    ConfigStore.instance().store("tuning", tuning, package="_global_")
    varies = any(re.match(r"out=.*(,|\$\{)", argument) for argument in arguments)
    job = partial(run_job, name, varies)
    job.__module__ = __name__  # Hydra asks a task function where it lives
    hydra.main(str(shipped("conf") / name), "config", "1.3")(job)()


def run_job(name: str, out_varies: bool, config: Any) -> None:
    """One job, here or on a cluster's node."""
    from costmodel.cli.options import Options

    options = Options(config, out_varies)
    # In a multirun an error travels back to the launcher, after Hydra has said which job it was.
    with warnings.catch_warnings(), nullcontext() if options.multirun else _reporting(name):
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        importlib.import_module(f"costmodel.cli.{'importing' if name == 'import' else name}").run(options)


def _quoted_if_needed(argument: str) -> str:
    """Hydra's grammar refuses letters and signs that are common in paths, unless they are quoted."""
    from hydra.core.override_parser.overrides_parser import OverridesParser
    from hydra.core.override_parser.types import Quote, QuotedString
    from hydra.errors import HydraException

    key, equals, value = argument.partition("=")
    if key == "expression" and value[:1] not in "'\"":  # its commas are no sweep
        return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    if equals and not key.startswith("-"):
        try:
            OverridesParser.create().parse_overrides([argument])
        except HydraException:
            return f"{key}={QuotedString(value, Quote.single).with_quotes()}"
    return argument


def _fail(message: str, status: int = BAD_INPUT) -> None:
    print(f"costmodel: {message}", file=sys.stderr)
    sys.exit(status)
