"""`costmodel export`"""

from costmodel.cli.options import Options
from costmodel.cli.tune import tune_and_save
from costmodel.programs.export import RESULT_FILE, export


def run(options: Options) -> None:
    out = options.own_output()
    if options.given("result"):
        given = options.path("result")
        root = given.parent if given.is_file() else given
        inner = [] if (root / RESULT_FILE).exists() else sorted(path.parent for path in root.glob(f"*/{RESULT_FILE}"))
        pairs = [(folder, out / folder.name) for folder in inner] or [(root, out)]
    else:
        pairs = [(folder, folder) for folder in tune_and_save(options)]
    for saved, folder in pairs:
        export(saved, folder)
    print(f"Wrote launcher.py and the kernel's source in {out}{', a folder for each task' * (len(pairs) > 1)}")
