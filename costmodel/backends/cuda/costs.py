"""A GPU's limits, and its rough rates for the analytic estimate. Learned models correct the rates."""

from collectors.device import Device
from costmodel.devices.gpu import SpecifiedDevice

WARP_THREADS = 32
WARPGROUP_THREADS = 128
SCHEDULERS_PER_SM = 4  # each has its own share of the registers
REGISTERS_PER_SM = 65536
REGISTER_BYTES = 4
REGISTER_GRANULE = 8  # a thread's registers are allocated in multiples of this
MAX_THREAD_REGISTERS = 255
MAX_RESIDENT_BLOCKS = 32  # on one SM
RESERVED_SHARED_BYTES = 1024  # which the driver adds to each block's shared memory
SECTOR_BYTES = 32  # the least that a global access moves

SHARED_BYTES_PER_CYCLE = 128  # of one SM
SM_BYTES_PER_CYCLE = 56  # what one SM can draw from L2
L2_BYTES_PER_CYCLE = 4200  # what all of them can draw together
DRAM_EFFICIENCY = 0.88  # the share of the rated bandwidth that a kernel reaches
LOAD_LATENCY_CYCLES = 900
LAUNCH_US = 2.2

# By compute capability: an SM's dense float16 FLOPs in a cycle, with float32 accumulators. From NVIDIA's peak figures.
TENSOR_FLOPS = {80: 2048, 86: 512, 87: 2048, 89: 512, 90: 4096, 100: 8192, 120: 512}
DEFAULT_TENSOR_FLOPS = 2048
CAPABILITIES_WITH_64_FMA_LANES = (60, 70, 72, 75, 80)
MAXWELL_CAPABILITY = 50


def tensor_flops(device: Device) -> int:
    """The FLOPs that one SM's tensor cores do in a cycle."""
    if isinstance(device, SpecifiedDevice):
        return device.tensor_flops_per_cycle
    return TENSOR_FLOPS.get(device.capability, DEFAULT_TENSOR_FLOPS)


def fma_lanes(device: Device) -> int:
    """The float32 FMAs that one unit starts in a cycle. Imported records also bring CPUs and AMD GPUs here."""
    if device.arch.startswith("sm_"):
        if device.capability < MAXWELL_CAPABILITY:
            return 192
        return 64 if device.capability in CAPABILITIES_WITH_64_FMA_LANES else 128
    if device.kind == "cpu":
        return 16
    return 128 if device.arch.startswith("gfx11") else 64


def rated_bytes_per_us(device: Device) -> float:
    """The bandwidth of DRAM on the data sheet."""
    return 1e3 * device.memory_gb_s


def dram_bytes_per_us(device: Device) -> float:
    """The bandwidth of DRAM that a kernel reaches."""
    return rated_bytes_per_us(device) * DRAM_EFFICIENCY
