"""Builds the source of a cubin for the host. `keep_sources` leaves each source where the cubin's hash finds it."""

import ctypes
import hashlib
import re
import subprocess
from functools import cache
from pathlib import Path

from inline_ptx import for_host

from collectors.builder import Binary, Builder
from collectors.files import cache_folder, replacing, write_text

FOLDER = Path(__file__).parent
KERNEL = re.compile(r"__global__\s+void\s+(\w+)\s*\(")
BOUNDARY = "int kernel_starts_here;"
MAX_PARAMETERS = 256
COMPILER = (
    *("c++", "-std=c++17", "-Og", "-w", "-shared", "-fPIC", "-fno-gnu-unique", "-fno-strict-aliasing"),
    "-fcf-protection=none",  # threads switch stacks
    *("-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"),  # a misaligned wide access faults on a GPU
)


class HostKernel:
    def __init__(self, library, name):
        self._launch = library[f"launch_{name}"]
        sizes = (ctypes.c_long * MAX_PARAMETERS)()
        count = library[f"parameters_{name}"](sizes)
        self.parameter_bytes = sizes[:count]

    def run(self, grid, block, shared_bytes, arguments):
        assert grid[1:] == block[1:] == (1, 1), "only the x dimension is emulated"
        self._launch(grid[0], block[0], shared_bytes, (ctypes.c_char_p * len(arguments))(*arguments))


def keep_sources(set_attribute):
    """Makes `Builder` keep the source of each cubin, by `setattr` or a function like it."""
    build = Builder.build

    def build_and_keep(*arguments):
        outcomes = build(*arguments)
        for source, binary in outcomes.items():
            if source.language == "cuda":
                assert isinstance(binary, Binary), binary.message
                path = _source_path(Path(binary.path).read_bytes())
                if not path.exists():
                    write_text(path, source.text)
        return outcomes

    set_attribute(Builder, "build", build_and_keep)


def host_library(cubin):
    """The cubin's kernels, by name."""
    return _load(_source_path(cubin))


def _source_path(cubin):
    return cache_folder() / "emulated" / f"{hashlib.sha256(cubin).hexdigest()}.cu"


@cache
def _load(source_path):
    path = source_path.with_suffix(".so")
    if not path.exists():
        with replacing(path) as temporary:
            code = _host_code(source_path.read_text())
            subprocess.run([*COMPILER, "-xc++", "-", "-o", temporary], input=code, text=True, check=True)
    library = ctypes.CDLL(str(path))
    names = ctypes.c_char_p.in_dll(library, "kernel_names").value.decode().split()
    return {name: HostKernel(library, name) for name in names}


def _host_code(source):
    headers = (FOLDER / "host.h").read_text() + (FOLDER / "ptx.h").read_text()
    preprocess = ["c++", "-E", "-P", "-xc++", "-"]
    text = f"{headers}\n{BOUNDARY}\n{source}"
    expanded = subprocess.run(preprocess, input=text, text=True, check=True, capture_output=True).stdout
    headers, _, kernels = expanded.partition(BOUNDARY)
    names = KERNEL.findall(kernels)
    cluster = re.search(r"#define CLUSTER (\d+)", source)
    exports = [_exports(name, cluster[1] if cluster else 1) for name in names]
    exports.append(f'const char* kernel_names = "{" ".join(names)}";')
    return headers + for_host(kernels.replace("__global__", "")) + "\n".join(exports)


def _exports(name, cluster):
    return f"""
extern "C" int parameters_{name}(long* bytes) {{ return host::parameters({name}, bytes); }}
extern "C" void launch_{name}(unsigned grid, unsigned block, unsigned shared_bytes, void** values) {{
  host::launch({name}, {{grid, block, {cluster}, shared_bytes}}, values, host::indices({name}));
}}"""
