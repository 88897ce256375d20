"""Checks that the NVIDIA driver and the CUDA packages fit together. Each error says how to fix the installation.

The driver is asked through ctypes, because its version decides which packages are needed in the first place.
"""

import ctypes
import importlib.util
from typing import Any, NamedTuple

from collectors.errors import DeviceError

# From cuda.h.
CUDA_ERROR_NOT_INITIALIZED = 3
CUDA_ERROR_STUB_LIBRARY = 34
CUDA_ERROR_NO_DEVICE = 100

MIN_CUDA_MAJOR = 12
MIN_CUDA_13_CAPABILITY = 75
CUPY_PACKAGES = {"cupy-cuda12x": 12, "cupy-cuda13x": 13}  # with the CUDA that each was built for
INSTALL_CUDA_13 = 'pip install ".[cuda]"'
# PyPI's torch needs CUDA 13's packages, and cuda-bindings prefers NVRTC 13 wherever it finds both.
INSTALL_CUDA_12 = (
    "pip uninstall torch cupy-cuda13x nvidia-cuda-nvrtc nvidia-cuda-runtime && "
    'pip install ".[cuda12]" --extra-index-url https://download.pytorch.org/whl/cu126'
)


class Version(NamedTuple):
    major: int
    minor: int

    def __str__(self) -> str:
        return f"{self.major}.{self.minor}"


def gpu_count() -> int:
    """The number of visible GPUs. A host with no driver has none, but a driver that does not start is an error."""
    try:
        library = _driver_library()
    except OSError:
        return 0
    status = library.cuInit(0)
    if status in (CUDA_ERROR_NO_DEVICE, CUDA_ERROR_STUB_LIBRARY):
        return 0
    if status == CUDA_ERROR_NOT_INITIALIZED:
        raise DeviceError("CUDA cannot start in a fork of a process that has used it; use the start method 'spawn'")
    if status:
        raise DeviceError(
            f"the NVIDIA driver does not start (CUDA error {status}); "
            "reboot if it was just updated, and reinstall it if nvidia-smi fails too"
        )
    count = ctypes.c_int()
    library.cuDeviceGetCount(ctypes.byref(count))
    return count.value


def driver_version() -> Version:
    """The newest CUDA that the driver supports. It also runs the packages of any older one."""
    encoded = ctypes.c_int()  # 12040 is 12.4
    _driver_library().cuDriverGetVersion(ctypes.byref(encoded))
    version = Version(encoded.value // 1000, encoded.value % 1000 // 10)
    if version.major < MIN_CUDA_MAJOR:
        raise DeviceError(f"the NVIDIA driver supports CUDA {version}, but {MIN_CUDA_MAJOR}.0 is needed; update it")
    return version


def load_nvrtc() -> Any:
    """The bindings of NVRTC, which needs neither a driver nor a GPU."""
    try:
        from cuda.bindings import nvrtc

        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"NVRTC is not installed; run: {install_command()}") from error
    return nvrtc


def nvrtc_version() -> Version:
    _status, major, minor = load_nvrtc().nvrtcVersion()
    return Version(major, minor)


def check_nvrtc() -> None:
    """Raises unless NVRTC is installed and the driver can load what it compiles."""
    _check_against_driver("NVRTC", nvrtc_version().major)


def check_cupy() -> None:
    """Raises unless CuPy is installed and the driver can run it. CuPy itself is not imported, which takes long."""
    if importlib.util.find_spec("cupy") is None:
        raise DeviceError(f"CuPy is not installed; run: {install_command()}")
    from importlib.metadata import distributions  # here, since it would slow the start of each compiler process

    installed = [package for package in CUPY_PACKAGES if any(distributions(name=package))]
    if len(installed) > 1:
        raise DeviceError(
            f"two builds of CuPy overwrite each other; run: pip uninstall {' '.join(installed)} && {install_command()}"
        )
    for package in installed:
        _check_against_driver("CuPy", CUPY_PACKAGES[package])


def check_architecture(model: str, capability: int) -> None:
    """Raises unless NVRTC compiles for a GPU of this compute capability."""
    _status, capabilities = load_nvrtc().nvrtcGetSupportedArchs()
    if capability in capabilities:
        return
    problem = f"NVRTC {nvrtc_version()} cannot compile for the {model} (sm_{capability})"
    if capability < MIN_CUDA_13_CAPABILITY:
        raise DeviceError(f"{problem}; run: {INSTALL_CUDA_12}")
    package = "nvidia-cuda-nvrtc-cu12" if nvrtc_version().major == 12 else "nvidia-cuda-nvrtc"
    raise DeviceError(f"{problem}; run: pip install --upgrade {package}")


def install_command() -> str:
    """The command that installs the CUDA packages for this host's driver."""
    if gpu_count() and driver_version().major == 12:
        return INSTALL_CUDA_12
    return INSTALL_CUDA_13


def _check_against_driver(part: str, cuda_major: int) -> None:
    driver = driver_version()
    if cuda_major > driver.major:
        raise DeviceError(
            f"{part} is for CUDA {cuda_major}, but the NVIDIA driver supports CUDA {driver}; "
            f"update the driver, or run: {install_command()}"
        )


def _driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")
