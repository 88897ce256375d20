"""`costmodel export`"""

import warnings
from pathlib import Path

from collectors.device import Target
from collectors.errors import UserError
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.selection import module_file, selected_dtype
from costmodel.cli.tune import tune_and_save
from costmodel.programs.errors import TuningError
from costmodel.programs.export import RESULT_FILE, export
from costmodel.search.runners import LiveRunner, open_runner
from costmodel.tasks.errors import TaskError


def run(options: Options) -> None:
    out = options.own_output()
    whole = options.choice("whole", ("auto", "true", "false"))
    target = None if whole == "false" else _network_target(options)
    if whole == "true" and target is None:
        raise UserError("whole=true needs module= and device=cpu, and takes no result=")
    if options.given("result"):
        destinations = _destinations(options.path("result"), out)
    else:
        destinations = {folder: folder for folder in tune_and_save(options, freezing=target is not None)}
    for saved, folder in destinations.items():
        export(saved, folder)
    each = ", a folder for each task" if len(destinations) > 1 else ""
    print(f"Wrote launcher.py and the kernel's source in {out}{each}")
    if target:
        _export_network(options, target, out, required=whole == "true")
    elif whole == "auto" and options.given("module"):
        print("Only the module's kernels are exported. The whole network is, too, with device=cpu.")


def _network_target(options: Options) -> Target | None:
    """Where the whole of a `module=` will run. None if only kernels can be exported."""
    if options.given("result") or not options.given("module"):
        return None
    dataset = options.dataset() if options.given("dataset") else None
    with open_runner(options.device(options.text("device")), options.settings(), dataset) as runner:
        return runner.collector.target if isinstance(runner, LiveRunner) and runner.device.kind == "cpu" else None


def _export_network(options: Options, target: Target, out: Path, required: bool) -> None:
    import torch

    from costmodel.cli.backend_tasks import moved
    from costmodel.graphs.exporting import FILES, export_network, holds_network

    found = module_file(options.path("module"))
    inputs = moved(found["MODULE"], found["INPUTS"], target, selected_dtype(options))
    torch.set_num_threads(target.device.units)
    try:
        with progress_bars() as progress:
            export_network(found["MODULE"], inputs, out, options=found.get("COMPILE_OPTIONS"), progress=progress)
    except (TaskError, TuningError) as refusal:
        if required or holds_network(out):  # an earlier network would be mistaken for this one
            raise
        warnings.warn(f"only single kernels were exported. {refusal}", stacklevel=1)
    else:
        print(f"Wrote the whole network in {out}: {', '.join(FILES)}")


def _destinations(given: Path, out: Path) -> dict[Path, Path]:
    """Where each saved result goes. `given` is a result's file, its folder, or a folder of such folders."""
    root = given.parent if given.is_file() else given
    several = sorted(path.parent for path in root.glob(f"*/{RESULT_FILE}"))
    if (root / RESULT_FILE).exists() or not several:
        return {root: out}
    return {folder: out / folder.name for folder in several}
