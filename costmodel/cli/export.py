"""`costmodel export`"""

from pathlib import Path

from costmodel.cli.options import Options
from costmodel.cli.tune import tune_and_save
from costmodel.programs.export import RESULT_FILE, export


def run(options: Options) -> None:
    out = options.own_output()
    if options.given("result"):
        destinations = _destinations(options.path("result"), out)
    else:
        destinations = {folder: folder for folder in tune_and_save(options)}
    for saved, folder in destinations.items():
        export(saved, folder)
    each = ", a folder for each task" if len(destinations) > 1 else ""
    print(f"Wrote launcher.py and the kernel's source in {out}{each}")


def _destinations(given: Path, out: Path) -> dict[Path, Path]:
    """Where each saved result goes. `given` is a result's file, its folder, or a folder of such folders."""
    root = given.parent if given.is_file() else given
    several = sorted(path.parent for path in root.glob(f"*/{RESULT_FILE}"))
    if (root / RESULT_FILE).exists() or not several:
        return {root: out}
    return {folder: out / folder.name for folder in several}
