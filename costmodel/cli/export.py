"""`costmodel export`"""

from pathlib import Path

from collectors.device import Target
from costmodel.cli.display import progress_bars
from costmodel.cli.options import Options
from costmodel.cli.selection import module_file, selected_dtype
from costmodel.cli.tune import tune_and_save
from costmodel.programs.export import RESULT_FILE, export
from costmodel.search.runners import LiveRunner, open_runner


def run(options: Options) -> None:
    out = options.own_output()
    target = None
    if options.given("result"):
        destinations = _destinations(options.path("result"), out)
    else:
        target = _network_target(options, out)
        destinations = {folder: folder for folder in tune_and_save(options, freezing=target is not None)}
    for saved, folder in destinations.items():
        export(saved, folder)
    each = ", a folder for each task" if len(destinations) > 1 else ""
    print(f"Wrote launcher.py and the kernel's source in {out}{each}")
    if target:
        _export_network(options, target, out)


def _network_target(options: Options, out: Path) -> Target | None:
    """Where the whole of a `module=` will run. None if only kernels are exported."""
    if not options.given("module"):
        return None
    dataset = options.dataset() if options.given("dataset") else None
    with open_runner(options.device(options.text("device")), options.settings(), dataset) as runner:
        if not isinstance(runner, LiveRunner) or runner.device.kind != "cpu":
            print("Only the module's kernels are exported. The whole network is, too, with device=cpu.")
            return None
        from costmodel.graphs.exporting import require_no_users_network  # it loads torch

        require_no_users_network(out)
        return runner.collector.target


def _export_network(options: Options, target: Target, out: Path) -> None:
    import torch

    from costmodel.cli.backend_tasks import moved
    from costmodel.graphs.exporting import FILES, export_network

    found = module_file(options.path("module"))
    inputs = moved(found["MODULE"], found["INPUTS"], target, selected_dtype(options))
    torch.set_num_threads(target.device.units)
    with progress_bars() as progress:
        export_network(found["MODULE"], inputs, out, options=found.get("COMPILE_OPTIONS"), progress=progress)
    print(f"Wrote the whole network in {out}: {', '.join(FILES)}")


def _destinations(given: Path, out: Path) -> dict[Path, Path]:
    """Where each saved result goes. `given` is a result's file, its folder, or a folder of such folders."""
    root = given.parent if given.is_file() else given
    several = sorted(path.parent for path in root.glob(f"*/{RESULT_FILE}"))
    if (root / RESULT_FILE).exists() or not several:
        return {root: out}
    return {folder: out / folder.name for folder in several}
