"""One GPU, as its maker specifies it."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property

from collectors.device import Device
from costmodel.devices.architectures import ARCHITECTURES, Architecture

KIB = 1 << 10
GIB = 1 << 30
# `vector` is float32 outside the matrix units. The others are the rates of a matrix product of that dtype.
RATES = ("vector", "float32", "tfloat32", "float16", "bfloat16", "float8", "int8", "float4")
RESERVED_BYTES = 600 << 20  # about what the driver, a context and the libraries' workspaces take


@dataclass(frozen=True, kw_only=True)
class SpecifiedDevice(Device):
    """A device whose tensor rate is known. The driver does not give it, and it differs within an architecture."""

    tensor_flops_per_cycle: int  # of a unit, in float16

    @cached_property
    def json(self) -> str:
        return Device(**{field.name: getattr(self, field.name) for field in fields(Device)}).json


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A GPU's published figures. A card that holds two GPUs, such as the MI250, is described by one of them."""

    name: str
    arch: str  # a key of ARCHITECTURES, such as "sm_89" or "gfx90a"
    units: int  # SMs, or compute units
    boost_mhz: int
    l2_kib: int
    l3_kib: int = 0
    memory_gb: float  # makers mean GiB
    memory_gb_s: int
    inline_ecc: bool = False  # whether error correction takes a sixteenth of the memory, and some of its bandwidth
    power_w: int
    # Dense peaks with float32 accumulators, which on GeForce cards are half the advertised ones. Keys are from RATES.
    tflops: Mapping[str, float] = field(hash=False)

    @property
    def architecture(self) -> Architecture:
        return ARCHITECTURES[self.arch]

    @property
    def maker(self) -> str:
        return self.architecture.maker

    @property
    def memory_bytes(self) -> int:
        return int(self.memory_gb * GIB)

    @property
    def free_memory_bytes(self) -> int:
        """What a program's tensors can have."""
        ecc_bytes = self.memory_bytes // 16 if self.inline_ecc else 0
        return max(0, self.memory_bytes - ecc_bytes - RESERVED_BYTES)

    def peak_tflops(self, dtype: str) -> float:
        """The peak of a matrix product. A dtype without matrix instructions is computed in float32."""
        return self.tflops.get(dtype, self.tflops["float32"])

    @property
    def device(self) -> Device:
        """The GPU as plans, models and records describe one."""
        return Device(
            name=self.name,
            kind="cuda",
            model=self.name,
            arch=self.arch,
            units=self.units,
            clock_mhz=self.boost_mhz,
            near_bytes=self.architecture.shared_kib * KIB,
            block_shared_bytes=self.architecture.block_shared_kib * KIB,
            l2_bytes=self.l2_kib * KIB,
            l3_bytes=self.l3_kib * KIB,
            threads_per_unit=self.architecture.threads,
            memory_gb_s=self.memory_gb_s,
        )

    @property
    def specified_device(self) -> SpecifiedDevice:
        """For planning our kernels on this GPU when it is not here."""
        per_cycle = self.peak_tflops("float16") * 1e6 / (self.units * self.boost_mhz)
        # Makers quote the peak at clocks near the boost, and the hardware's rate is a power of two.
        return SpecifiedDevice(**asdict(self.device), tensor_flops_per_cycle=2 ** round(math.log2(per_cycle)))
