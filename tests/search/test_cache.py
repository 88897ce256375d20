"""A cache folder that cannot be written, or that is over its size limit."""

import errno
import os
import re
import time
from pathlib import Path

import numpy as np
import pytest

import costmodel
from collectors import cache
from collectors.builder import Builder
from collectors.program import Source
from costmodel.kernels.schedule import Schedule
from costmodel.search.shapes import Problem, ShapeSearch


@pytest.fixture(params=["no folder can be made", "full"])
def unwritable(request, tmp_path, monkeypatch):
    """Permissions would not stop a test that runs as root."""
    folder = tmp_path / "parent" / "cache"
    monkeypatch.setenv("COSTMODEL_CACHE", str(folder))
    if request.param == "full":
        sync = os.fsync

        def sync_unless_in_cache(descriptor):
            if Path(f"/proc/self/fd/{descriptor}").readlink().is_relative_to(folder):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", sync_unless_in_cache)
    else:
        folder.parent.touch()
    return folder


def test_tuning_gives_its_result_and_warns_with_the_path(unwritable):
    with pytest.warns(cache.CacheWarning) as caught:
        result = costmodel.tune("linear-3x5x7", 0, device="cpu", model="analytic")
    messages = [str(warning.message) for warning in caught if warning.category is cache.CacheWarning]
    assert all(f"cannot write to {unwritable}" in message for message in messages)
    assert result.kernel(np.ones((3, 7), np.float32), np.ones((5, 7), np.float32)).tolist() == [[7] * 5] * 3


def test_a_plug_in_gives_its_result(unwritable):
    problem = Problem({"n": 1}, {Schedule.of("triton", BLOCK=block): 1 for block in (1, 2)})
    with pytest.warns(cache.CacheWarning, match=re.escape(str(unwritable))):
        assert len(ShapeSearch("kernel").search(problem, 2, lambda _: 1.0, np.random.default_rng(0))) == 2


def old_file(path, hours):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(bytes(1000))
    os.utime(path, (time.time() - 3600 * hours,) * 2)
    return path


def test_the_least_recently_used_binaries_go_first_and_only_what_we_wrote(tmp_path, monkeypatch):
    oldest, older, in_use = (old_file(tmp_path / "binaries" / f"{hours:032x}.so", hours) for hours in (3, 2, 0))
    search = old_file(tmp_path / "results/v1" / f"{0:024x}.json", 9)
    others = [old_file(tmp_path / name, 9) for name in ("results/notes.json", f"adapted/cpu/{0:024x}.json")]

    def left_under(limit_bytes):
        monkeypatch.setenv("COSTMODEL_CACHE_GB", str(limit_bytes / 1e9))
        cache.trim_cache(tmp_path)
        return [path for path in (oldest, older, in_use, search, *others) if path.exists()]

    assert left_under(3500) == [older, in_use, search, *others]
    assert left_under(0) == [older, in_use, search, *others]  # it has only just looked
    monkeypatch.setattr(cache, "TRIM_INTERVAL_S", -1)
    assert left_under(2500) == [in_use, search, *others]
    assert left_under(0) == [in_use, *others]


def test_compiling_trims_the_cache_and_an_evicted_binary_is_built_again(tmp_path, monkeypatch):
    monkeypatch.setenv("COSTMODEL_CACHE", str(tmp_path))
    monkeypatch.setenv("COSTMODEL_CACHE_GB", "0")
    stale = old_file(tmp_path / "binaries" / f"{0:032x}.cubin", 1)
    builder = Builder()
    source = Source("c", "void kernel(void** arguments) {}")
    binary = Path(builder.require(source).path)
    assert not stale.exists()
    os.utime(binary, (0, 0))
    assert Path(builder.require(source).path).stat().st_mtime > 0
    binary.unlink()
    assert Path(builder.require(source).path).exists()
