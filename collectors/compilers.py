"""The C compiler and NVRTC. They run in a child process, because NVRTC cannot be interrupted."""

import os
import re
import shlex
import subprocess
import tempfile
import time
from dataclasses import dataclass
from functools import cache
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from collectors.errors import DeviceError
from collectors.program import Source

C_OPTIONS = ("-O2", "-shared", "-fPIC", "-fopenmp", "-Wl,--no-undefined")
NVRTC_OPTIONS = ("-std=c++17", "--ptxas-options=-v", "--no-cache")


@dataclass(frozen=True)
class Compiled:
    binary: bytes | None  # None if the source does not compile
    log: str
    seconds: float

    def reported(self, pattern: str) -> int | None:
        match = re.search(pattern, self.log)
        return int(match[1]) if match else None


def command(language: str) -> tuple[str, ...]:
    """The compiler and the options that every source of a language gets."""
    return (*shlex.split(os.environ.get("CC") or "cc"), *C_OPTIONS) if language == "c" else ("nvrtc", *NVRTC_OPTIONS)


@cache
def version(compiler: tuple[str, ...]) -> str:
    if compiler[0] == "nvrtc":
        _, major, minor = _nvrtc().nvrtcVersion()
        return f"nvrtc {major}.{minor}"
    try:
        answer = subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise DeviceError(f"no C compiler runs as {compiler[0]!r}; install gcc, or name one in CC") from error
    return answer.stdout.partition("\n")[0]


def serve(connection: Connection) -> None:
    while True:
        source = connection.recv()
        version(command(source.language))
        connection.send("started")  # the build limit runs from here
        start = time.perf_counter()
        binary, log = _compile_c(source) if source.language == "c" else _compile_cuda(source)
        connection.send(Compiled(binary, log, time.perf_counter() - start))


def _compile_c(source: Source) -> tuple[bytes | None, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.c").write_text(source.text, encoding="utf-8")
        done = subprocess.run(
            [*command("c"), "kernel.c", *source.options, "-lm", "-o", "kernel.so"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        if done.returncode and "No space left on device" in done.stderr:
            raise OSError(done.stderr)  # says nothing about the program
        return None if done.returncode else Path(folder, "kernel.so").read_bytes(), done.stderr


def _compile_cuda(source: Source) -> tuple[bytes | None, str]:
    nvrtc = _nvrtc()
    _, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (*NVRTC_OPTIONS, *source.options)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log, cubin = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1]), None
    nvrtc.nvrtcGetProgramLog(program, log)
    if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin) if cubin else None, log.decode(errors="replace").rstrip("\0")


def _nvrtc() -> Any:
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError('NVRTC is not installed; install it with: pip install ".[cuda]"') from error
    return nvrtc
