import platform
from dataclasses import replace
from pathlib import Path

import pytest

from collectors import compilers
from collectors.builder import Builder, cache_key
from collectors.errors import DeviceError
from collectors.program import Source
from collectors.targets import find_targets

C = Source("c", "void kernel(void** arguments) {}")
CUDA = Source("cuda", 'extern "C" __global__ void kernel() {}', ("-arch=sm_80",))


def test_the_key_covers_source_options_architecture_and_compiler():
    sources = [
        C,
        replace(C, text=C.text + " "),
        replace(C, options=("-O3",)),
        CUDA,
        replace(CUDA, options=("-arch=sm_90",)),
    ]
    keys = {cache_key(source, "one release") for source in sources}
    assert len(keys | {cache_key(C, "another release"), cache_key(CUDA, "another release")}) == 7


def test_only_a_native_binary_is_kept_apart_for_each_kind_of_cpu(monkeypatch):
    sources = [C, replace(C, options=("-march=native",))]
    here = [cache_key(source, "one release") for source in sources]
    monkeypatch.setattr("collectors.builder.cpu_flags", lambda: {"another"})
    there = [cache_key(source, "one release") for source in sources]
    assert here[0] == there[0] and here[1] != there[1]


def test_a_source_is_compiled_once():
    compiled = []
    for _ in range(2):
        Builder().build([replace(C, text=C.text + "// once")] * 3, lambda *report: compiled.append(report))
    assert compiled == [("Compiling", 1, 1)]


@pytest.mark.parametrize("suffix", [".so", ".json"])
def test_a_cut_cache_entry_is_a_miss(suffix):
    binary = Path(Builder().require(C).path)
    size, damaged = binary.stat().st_size, binary.with_suffix(suffix)
    damaged.write_bytes(damaged.read_bytes()[:40])
    compiled = []
    Builder().build([C], lambda *report: compiled.append(report))
    assert compiled and binary.stat().st_size == size


def test_nvrtcs_complaint_is_kept():
    (failure,) = Builder().build([replace(CUDA, text="__global__ void kernel() { missing(); }")]).values()
    assert failure.status == "compile_error" and '"missing" is undefined' in failure.message


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-cc")
    with pytest.raises(DeviceError, match="no C compiler runs as 'no-such-cc'"):
        Builder().build([C])


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Starts with an empty cache. Call it with the version that the compiler then reports, or None to remove it."""
    compiler = tmp_path / "cc"
    monkeypatch.setenv("CC", str(compiler))
    monkeypatch.setenv("COSTMODEL_CACHE", str(tmp_path / "cache"))

    def change(version):
        compilers.version.cache_clear()
        compiler.unlink(missing_ok=True)
        if version:
            compiler.write_text(f'#!/bin/sh\ncase "$*" in *--version) echo {version};; *) cc "$@";; esac\n')
            compiler.chmod(0o755)

    return change


def test_another_compiler_builds_again_and_none_finds_the_binaries_of_both(install):
    other = replace(C, text=C.text + "// other")
    install("first")
    only_first = Builder().build([C, other])[other]
    install("second")
    second = Builder().require(C)
    assert second.report.compiler == "second"
    install(None)
    assert Builder().build([C, other]) == {C: second, other: only_first}
    with pytest.raises(DeviceError, match="no C compiler runs as"):
        Builder().build([C, replace(C, text=C.text + "// new")])


def test_a_host_without_a_compiler_takes_no_binary_of_another_c_library(install, monkeypatch):
    install("first")
    Builder().require(C)
    install(None)
    monkeypatch.setattr("collectors.compiler_notes._host_kind", lambda: (platform.machine(), "glibc", "2.17"))
    with pytest.raises(DeviceError, match="no C compiler runs as"):
        Builder().require(C)


@pytest.mark.parametrize(
    ("name", "cause"), [("tpu", "unknown device"), ("cpu:0", "may use 1 to"), ("cuda:99", "cuda:99")]
)
def test_a_missing_device_is_named(name, cause):
    with pytest.raises(DeviceError, match=cause):
        find_targets(name)
