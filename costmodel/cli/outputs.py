"""Checks, before any work is done, that writing to `out` destroys nothing."""

from pathlib import Path

from collectors.errors import UserError
from collectors.shards import OWN_SHARD, is_hidden, list_shards
from costmodel.programs.export import KERNEL_FILE, LAUNCHER_FILE, RESULT_FILE

SOURCE_FILES = ("kernel.c", "kernel.cu")  # the first that a result has


def require_outside_datasets(folder: Path, launch_folder: Path) -> None:
    """Raises if files in the folder would lie in a dataset, whose readers would take them for shards.

    The search upwards stops below the launch folder, so that `collect out=.` leaves room for later commands.
    """
    folder = folder.resolve()
    launch_folder = launch_folder.resolve()
    for place in (folder, *folder.parents):
        if place != folder and launch_folder.is_relative_to(place):
            return
        if any(OWN_SHARD.fullmatch(shard.name) for shard in list_shards(place)):
            raise UserError(f"other files in the dataset {place} would keep pandas from opening it; write outside it")
        if is_hidden(place):  # readers pass over it
            return


def require_no_users_source(folder: Path) -> None:
    """Raises if the folder has a file that a tuned kernel would replace, and no result that accounts for it."""
    if (folder / RESULT_FILE).exists() or (folder / KERNEL_FILE).exists():
        return
    for name in (*SOURCE_FILES, LAUNCHER_FILE):
        if (folder / name).exists():
            raise UserError(f"{folder / name} is of no tuning result, and could be lost; set out= to another folder")
