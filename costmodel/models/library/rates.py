"""How fast a GPU computes and moves data in practice, from its specifications. Rates are per microsecond."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from costmodel.devices.gpu import KIB, Gpu
from costmodel.kernels.library import DTYPE_BYTES
from costmodel.kernels.plan import Column

LAUNCH_US = 2.0  # from the end of one queued kernel to the first store of the next
INLINE_ECC_SHARE = 0.88  # of the bandwidth that is left for data, as on the P4 and the T4
UNIT_BYTES_PER_CYCLE = 48  # that one unit can load while the others are idle
USABLE_CACHE_SHARE = 0.6  # of the last level, before data that is used again starts to be evicted
# Power grows with the clock and the square of the voltage, so a GPU that would draw twice its limit loses a quarter.
THROTTLE_EXPONENT = 0.45
VECTOR_ENERGY_RATIO = 5  # of a float32 operation to a 16-bit one on the matrix units
# The catalogue's rate for each dtype that has no rate under its own name.
RATE_NAMES = {"float8_block": "float8", "int8_weights": "float16", "int4_weights": "float16"}


class Traits(NamedTuple):
    """Rounded figures that makers do not publish. They follow commonly reported GEMM and copy rates."""

    tensor_efficiency: float  # the share of the peak that a large 16-bit GEMM reaches at a fixed clock
    vector_efficiency: float  # the same in float32, which is low where its lanes also do the integer work
    picojoules: float  # that the whole board draws for each 16-bit operation at the boost clock
    l2_bytes_per_cycle: int  # for each unit, while all of them load
    float64_share: float  # of the float32 rate
    multicast: float = 1  # the blocks of a large GEMM that one load from the cache serves, on average
    memory_efficiency: float = 0.88  # the share of the published bandwidth that a long copy reaches


TRAITS = {
    "sm_37": Traits(0.70, 0.70, 8.0, 16, 1 / 3),
    "sm_60": Traits(0.90, 0.90, 4.5, 22, 1 / 2, memory_efficiency=0.8),
    "sm_61": Traits(0.90, 0.90, 3.6, 30, 1 / 32),
    "sm_70": Traits(0.88, 0.93, 3.4, 24, 1 / 2),
    "sm_75": Traits(0.92, 0.92, 4.8, 20, 1 / 32),
    "sm_80": Traits(0.93, 0.95, 1.6, 30, 1 / 2),
    "sm_86": Traits(0.95, 0.66, 3.2, 20, 1 / 64),
    "sm_87": Traits(0.93, 0.66, 2.0, 20, 1 / 64),
    "sm_89": Traits(0.95, 0.66, 2.3, 18, 1 / 64),
    "sm_90": Traits(0.95, 0.78, 1.3, 28, 1 / 2, multicast=1.5),
    "sm_100": Traits(0.95, 0.85, 1.0, 36, 1 / 2, multicast=2.5),
    "sm_103": Traits(0.95, 0.85, 1.0, 36, 1 / 64, multicast=2.5),
    "sm_120": Traits(0.95, 0.66, 1.9, 18, 1 / 64),
    "sm_121": Traits(0.95, 0.66, 1.9, 18, 1 / 64),
    "gfx906": Traits(0.75, 0.80, 4.0, 20, 1 / 2, memory_efficiency=0.8),
    "gfx908": Traits(0.70, 0.70, 2.0, 20, 1 / 4, memory_efficiency=0.8),
    "gfx90a": Traits(0.75, 0.78, 2.0, 24, 1 / 2, memory_efficiency=0.8),
    "gfx942": Traits(0.70, 0.75, 1.5, 32, 1 / 2, memory_efficiency=0.8),
    "gfx950": Traits(0.75, 0.80, 1.2, 40, 1 / 2, memory_efficiency=0.8),
    "gfx1032": Traits(0.75, 0.75, 2.5, 20, 1 / 16),
    "gfx1100": Traits(0.80, 0.50, 2.5, 20, 1 / 32),
    "xe2": Traits(0.92, 0.85, 1.9, 32, 1 / 16),
}


@dataclass(frozen=True)
class Rates:
    """A GPU's rates for one dtype. `warm` says that a kernel's data is still in the cache, as far as it fits."""

    gpu: Gpu
    dtype: str
    warm: bool = False

    @property
    def traits(self) -> Traits:
        return TRAITS[self.gpu.arch]

    @property
    def item_bytes(self) -> float:
        return DTYPE_BYTES[self.dtype][0]

    @property
    def weight_bytes(self) -> float:
        return DTYPE_BYTES[self.dtype][1]

    @property
    def output_bytes(self) -> float:
        """A quantised product's output has 16 bits."""
        return max(2, self.item_bytes)

    @property
    def is_quantised(self) -> bool:
        """Whether the activations are, which takes a kernel before the product."""
        return self.item_bytes < 2

    @property
    def rate_name(self) -> str:
        """A GPU that cannot multiply a quantised type widens it to 16 bits."""
        name = RATE_NAMES.get(self.dtype, self.dtype)
        return "float16" if self.is_quantised and name not in self.gpu.tflops else name

    @property
    def uses_tensor_cores(self) -> bool:
        return self.rate_name != "float32" and self.rate_name in self.gpu.tflops

    @cached_property
    def peak_flops(self) -> float:
        """The published peak of a matrix product."""
        peak = self.gpu.peak_tflops(self.rate_name) * 1e6
        return peak * self.traits.float64_share if self.dtype == "float64" else peak

    @property
    def matrix_flops(self) -> float:
        """What a large product reaches until the power limit lowers the clock."""
        traits = self.traits
        return self.peak_flops * (traits.tensor_efficiency if self.uses_tensor_cores else traits.vector_efficiency)

    @property
    def instructions(self) -> float:
        """Simple instructions of single threads, as elementwise kernels issue them."""
        return self.gpu.tflops["vector"] * 1e6 / 2 * self.traits.vector_efficiency

    @cached_property
    def power_demand(self) -> float:
        """What a large product would draw at the boost clock, over the power limit."""
        if self.uses_tensor_cores:
            picojoules = self.traits.picojoules * self.item_bytes / 2
            return picojoules * self.peak_flops / 1e6 / self.gpu.power_w
        flops = min(self.matrix_flops, self.gpu.tflops["vector"] * 1e6)
        return VECTOR_ENERGY_RATIO * self.traits.picojoules * flops / 1e6 / self.gpu.power_w

    def clock_share(self, utilisation: Column) -> Column:
        """The share of the boost clock that is kept while the arithmetic units are so busy."""
        return np.maximum(1, self.power_demand * utilisation) ** -THROTTLE_EXPONENT

    @property
    def peak_memory_bytes(self) -> float:
        return self.gpu.memory_gb_s * 1e3

    @property
    def memory_bytes(self) -> float:
        data_share = INLINE_ECC_SHARE if self.gpu.inline_ecc else 1
        return self.traits.memory_efficiency * data_share * self.peak_memory_bytes

    @property
    def l2_bytes(self) -> float:
        on_chip = self.traits.l2_bytes_per_cycle * self.gpu.units * self.gpu.boost_mhz
        return max(on_chip, self.peak_memory_bytes)

    @property
    def unit_bytes(self) -> float:
        return UNIT_BYTES_PER_CYCLE * self.gpu.boost_mhz

    @property
    def cache_capacity_bytes(self) -> float:
        return USABLE_CACHE_SHARE * KIB * max(self.gpu.l2_kib, self.gpu.l3_kib)

    def miss_share(self, footprint_bytes: Column) -> Column:
        """The share of a second pass over so many bytes that comes from memory."""
        return np.clip(footprint_bytes / self.cache_capacity_bytes - 1, 0, 1)

    def first_pass_bytes(self, footprint_bytes: Column) -> Column:
        """How much of a kernel's data goes to or from memory if each byte is used once."""
        return footprint_bytes * self.miss_share(footprint_bytes) if self.warm else footprint_bytes

    def least_memory_us(self, footprint_bytes: Column) -> Column:
        """At the published bandwidth, if the whole cache is in the kernel's favour."""
        cache_bytes = KIB * (self.gpu.l2_kib + self.gpu.l3_kib)
        return np.maximum(footprint_bytes - cache_bytes, 0) / self.peak_memory_bytes
