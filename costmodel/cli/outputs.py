"""Checks, before any work is done, that writing to `out` destroys nothing."""

import os
from pathlib import Path

from collectors.errors import UserError
from collectors.shards import OWN_SHARD, is_hidden, list_shards
from costmodel.programs.export import LAUNCHER_FILE, require_no_users_files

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


def require_writable(path: Path) -> None:
    """Raises if nothing could be written at the path, which would otherwise show only once the work is done."""
    nearest = next(place for place in (path, *path.parents) if os.path.lexists(place))
    if not nearest.exists():
        raise UserError(f"{nearest} is a link that leads nowhere")
    if nearest != path and not nearest.is_dir():
        raise UserError(f"{path} cannot be made, since {nearest} is not a folder")
    folder = nearest if nearest.is_dir() else nearest.parent  # a file is replaced, not written to
    if not os.access(folder, os.W_OK | os.X_OK):
        raise UserError(f"cannot write to {folder}; set out= to a place where you can")


def require_no_users_source(folder: Path) -> None:
    """Raises if the folder has a file that a tuned kernel would replace, and no result that accounts for it."""
    require_no_users_files(folder, (*SOURCE_FILES, LAUNCHER_FILE))
