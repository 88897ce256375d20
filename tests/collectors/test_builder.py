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


def test_the_key_covers_source_options_architecture_and_compiler(monkeypatch):
    sources = [
        C,
        replace(C, text=C.text + " "),
        replace(C, options=("-O3",)),
        CUDA,
        replace(CUDA, options=("-arch=sm_90",)),
    ]
    keys = {cache_key(source) for source in sources}
    monkeypatch.setattr(compilers, "version", lambda compiler: "another release")
    assert len(keys | {cache_key(C), cache_key(CUDA)}) == 7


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


@pytest.mark.parametrize(
    ("name", "cause"), [("tpu", "unknown device"), ("cpu:0", "may use 1 to"), ("cuda:99", "cuda:99")]
)
def test_a_missing_device_is_named(name, cause):
    with pytest.raises(DeviceError, match=cause):
        find_targets(name)
