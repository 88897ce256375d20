"""Links a network's kernels and its table of steps into one shared library."""

import os
import subprocess
import tempfile
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from collectors import compilers
from collectors.errors import DeviceError
from collectors.program import Source
from collectors.progress import Progress, silent
from costmodel.kernels.family import defines, device_code


def kernel_name(number: int) -> str:
    return f"kernel{number}"


def link_network(
    kernels: Sequence[Source],
    table: Sequence[int],
    places: Sequence[str],
    constants: Sequence[int],
    progress: Progress = silent,
) -> bytes:
    """The library of network.c. Each of `places` is a C expression, which may name its arguments and the kernels."""
    features = sorted({option[2:] for source in kernels for option in source.options if option.startswith("-m")})
    macros = {
        "places": ", ".join(f"(void*)({place})" for place in places),
        "has_instructions": " && ".join(f'__builtin_cpu_supports("{feature}")' for feature in features) or 1,
    }
    text = "".join(f"void {kernel_name(number)}(void**);\n" for number in range(len(kernels)))
    text += f"static const long TABLE[] = {{{', '.join(map(str, table))}}};\n"
    text += f"static const unsigned long CONSTANTS[] = {{{', '.join(f'{word}ul' for word in constants)}}};\n"
    text += defines(macros) + device_code("cpu/call_table.c", "cpu/network.c")
    sources = [
        Source("c", source.text, (*source.options, f"-D{source.entry}={kernel_name(number)}", "-fvisibility=hidden"))
        for number, source in enumerate(kernels)
    ]
    sources.append(Source("c", text))

    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:

        def compiled(number: int, source: Source) -> str:
            Path(folder, f"{number}.c").write_text(source.text, encoding="utf-8")
            _run_compiler(folder, "-c", f"{number}.c", *source.options)
            return f"{number}.o"

        objects = []
        for name in pool.map(compiled, range(len(sources)), sources):
            objects.append(name)
            progress("Linking", len(objects), len(sources))
        _run_compiler(folder, *objects, "-lm", "-o", "network.so")
        return Path(folder, "network.so").read_bytes()


def _run_compiler(folder: str, *arguments: str) -> None:
    compiler = compilers.command("c")
    compilers.version(compiler)  # it names the fix if there is none
    done = subprocess.run([*compiler, *arguments], cwd=folder, capture_output=True, errors="replace")
    if done.returncode:
        raise DeviceError(f"the compiler fails on the network's library:\n{done.stderr}")
