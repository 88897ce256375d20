"""The entry point: picks the command, hands its options to Hydra, and reports bad input without a traceback.

Hydra and the commands are imported only when one runs, so that `--help` stays instant.
"""

import atexit
import gc
import importlib
import os
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn

from costmodel.shipped import shipped

# Each command has its options in conf/COMMAND/config.yaml, and a module here with a function `run(options)`.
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
    "latency": "Predict the latency of a module, a Hugging Face model or a task, and compare devices",
    "profile": "Compile a PyTorch module, and measure each of its kernels beside the predictions",
    "devices": "List the GPUs that latencies can be predicted for",
    "passes": "Measure a PyTorch module under sequences of graph passes, for the selector to learn from",
    "export": "Write a tuned kernel, or a whole network, in a form that runs without costmodel",
    "doctor": "Check that this machine can build, check and time kernels, and print the fix where it cannot",
}
MODULE_NAMES = {"import": "importing"}  # where the command's own name is a keyword of Python
HELP_FLAGS = ("-h", "--help")
BAD_INPUT_STATUS = 2
SIGNAL_STATUS = 128  # plus the signal's number, as shells report it
OBJECTS_BETWEEN_COLLECTIONS = 50_000  # at Python's usual pace, collecting cycles takes a third of a command's imports


def main() -> None:
    gc.set_threshold(OBJECTS_BETWEEN_COLLECTIONS)
    atexit.register(_spare_last_collection)
    command, *arguments = sys.argv[1:] or ["--help"]
    if command in HELP_FLAGS:
        _print_commands()
    elif command not in COMMANDS:
        _fail(f"unknown command {command!r}; the commands are {', '.join(COMMANDS)}")
    elif any(argument in HELP_FLAGS for argument in arguments):
        _print_options(command)
    else:
        with _reporting_errors(command):
            _launch(command, arguments)


def _spare_last_collection() -> None:
    if "triton" not in sys.modules:  # its bindings would list every object that is left as a leak
        gc.freeze()


def _print_commands() -> None:
    print("usage: costmodel COMMAND [option=value ...] [--multirun]\n")
    for command, purpose in COMMANDS.items():
        print(f"  {command:<13}{purpose}")
    print("\n`costmodel COMMAND --help` lists the options.")


def _print_options(command: str) -> None:
    """The command's configuration file is its help, without the first paragraph, which is Hydra's `defaults`."""
    _, _, options = (shipped("conf") / command / "config.yaml").read_text(encoding="utf-8").partition("\n\n")
    print(f"costmodel {command}: {COMMANDS[command]}.\n\nSet these as option=value:\n\n{options}")


def _launch(command: str, arguments: list[str]) -> None:
    """Has Hydra compose the options, and call `run_job` once, or once for each job of a multirun."""
    import hydra

    from costmodel.cli.overrides import hydra_arguments, out_varies_by_job

    arguments = hydra_arguments(command, arguments, _default_options(command))
    sys.argv = [f"costmodel {command}", *arguments]
    os.environ["HYDRA_FULL_ERROR"] = "1"  # Hydra then raises, instead of printing a traceback
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(SIGNAL_STATUS + number))  # so that waiting rows are saved
    _register_shared_configs()
    job = partial(run_job, command, out_varies_by_job(arguments))
    job.__module__ = __name__  # Hydra asks a task function where it lives
    hydra.main(config_path=str(shipped("conf") / command), config_name="config", version_base="1.3")(job)()


def _default_options(command: str) -> dict[str, Any]:
    """As the command's configuration file has them, with those of `tune` if it takes them."""
    from omegaconf import OmegaConf

    options: Any = OmegaConf.to_container(OmegaConf.load(shipped("conf") / command / "config.yaml"))
    return _default_options("tune") | options if "tuning" in options["defaults"] else options


def _register_shared_configs() -> None:
    """Lets a command's `defaults` name `shared` and `tuning`, whose files lie outside its own folder."""
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    store = ConfigStore.instance()
    store.store("shared", OmegaConf.load(shipped("conf") / "shared.yaml"), package="_global_")
    tuning: Any = OmegaConf.load(shipped("conf") / "tune/config.yaml")
    del tuning["defaults"]
    store.store("tuning", tuning, package="_global_")


def run_job(command: str, out_varies: bool, config: Any) -> None:
    """Runs one job, here or on a cluster's node."""
    from costmodel.cli.options import Options

    options = Options(config, out_varies)
    # In a multirun an error travels back to the launcher, after Hydra has said which job it was.
    reporting = nullcontext() if options.multirun else _reporting_errors(command)
    with warnings.catch_warnings(), reporting:
        warnings.showwarning = lambda message, *_: print(f"warning: {message}", file=sys.stderr)
        module = importlib.import_module(f"costmodel.cli.{MODULE_NAMES.get(command, command)}")
        module.run(options)


@contextmanager
def _reporting_errors(command: str) -> Iterator[None]:
    """Turns what the user can mend into a short message and an exit status. A fault of ours keeps its traceback."""
    from hydra.errors import HydraException
    from omegaconf.errors import OmegaConfBaseException

    from collectors.errors import UserError
    from costmodel.cli.overrides import hydra_error_cause
    from costmodel.tasks.errors import TaskError

    try:
        yield
    except KeyboardInterrupt:
        _fail("interrupted", SIGNAL_STATUS + signal.SIGINT)
    except (HydraException, OmegaConfBaseException) as error:
        _fail(f"{hydra_error_cause(error)}\nSee `costmodel {command} --help`.")
    except (UserError, TaskError, OSError) as error:
        _fail(str(error))


def _fail(message: str, status: int = BAD_INPUT_STATUS) -> NoReturn:
    print(f"costmodel: {message}", file=sys.stderr)
    sys.exit(status)
