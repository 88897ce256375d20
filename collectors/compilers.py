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

from collectors.cuda.installation import Version, load_nvrtc, nvrtc_version
from collectors.errors import DeviceError
from collectors.program import Source

C_OPTIONS = ("-O2", "-shared", "-fPIC", "-fopenmp", "-Wl,--no-undefined")
NVRTC_OPTIONS = ("-std=c++17", "--ptxas-options=-v")
# From this version on NVRTC has a cache of its own, whose hits report no registers. Older ones refuse `--no-cache`.
MIN_CACHING_NVRTC = Version(12, 9)
DISK_FULL = "No space left on device"


@dataclass(frozen=True)
class Compiled:
    binary: bytes | None  # None if the source does not compile
    log: str
    seconds: float

    def reported(self, pattern: str) -> int | None:
        """The number that the pattern's first group finds in the log."""
        match = re.search(pattern, self.log)
        return int(match[1]) if match else None


def command(language: str) -> tuple[str, ...]:
    """The compiler, and the options that every source of a language gets."""
    if language == "c":
        return (*shlex.split(os.environ.get("CC") or "cc"), *C_OPTIONS)
    return ("nvrtc", *_nvrtc_options())


@cache
def version(compiler: tuple[str, ...]) -> str:
    """The name and release of a `command`, as records show it."""
    if compiler[0] == "nvrtc":
        return f"nvrtc {nvrtc_version()}"
    try:
        answer = subprocess.run([*compiler, "--version"], capture_output=True, text=True, check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise DeviceError(f"no C compiler runs as {compiler[0]!r}; install gcc, or name one in CC") from error
    return answer.stdout.partition("\n")[0]


def serve(connection: Connection) -> None:
    """Answers each `Source` with "started", from which the build limit runs, and then with a `Compiled`."""
    while True:
        source = connection.recv()
        version(command(source.language))  # loads NVRTC, which is not the source's time
        connection.send("started")
        start = time.perf_counter()
        binary, log = _compile_c(source) if source.language == "c" else _compile_cuda(source)
        connection.send(Compiled(binary, log, time.perf_counter() - start))


def _compile_c(source: Source) -> tuple[bytes | None, str]:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernel.c").write_text(source.text, encoding="utf-8")
        compiler = subprocess.run(
            [*command("c"), "kernel.c", *source.options, "-lm", "-o", "kernel.so"],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
            env={**os.environ, "LC_ALL": "C"},
        )
        if compiler.returncode == 0:
            return Path(folder, "kernel.so").read_bytes(), compiler.stderr
    if DISK_FULL in compiler.stderr:
        raise OSError(compiler.stderr)  # it says nothing about the program
    return None, compiler.stderr


def _compile_cuda(source: Source) -> tuple[bytes | None, str]:
    nvrtc = load_nvrtc()
    _status, program = nvrtc.nvrtcCreateProgram(source.text.encode(), b"kernel.cu", 0, [], [])
    options = [option.encode() for option in (*_nvrtc_options(), *source.options)]
    (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
    log = bytearray(nvrtc.nvrtcGetProgramLogSize(program)[1])
    nvrtc.nvrtcGetProgramLog(program, log)
    cubin = bytearray()
    if status == nvrtc.nvrtcResult.NVRTC_SUCCESS:
        cubin = bytearray(nvrtc.nvrtcGetCUBINSize(program)[1])
        nvrtc.nvrtcGetCUBIN(program, cubin)
    nvrtc.nvrtcDestroyProgram(program)
    return bytes(cubin) or None, log.decode(errors="replace").rstrip("\0")


@cache
def _nvrtc_options() -> tuple[str, ...]:
    if nvrtc_version() >= MIN_CACHING_NVRTC:
        return (*NVRTC_OPTIONS, "--no-cache")
    return NVRTC_OPTIONS
