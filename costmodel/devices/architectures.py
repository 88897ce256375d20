"""What all GPUs of one architecture share: the limits of a unit, which is an SM or a compute unit."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    """From the CUDA programming guide's table of compute capabilities, and ROCm's table of GPU specifications."""

    maker: str
    generation: str
    shared_kib: int  # of a unit
    block_shared_kib: int  # that one block may ask for
    threads: int  # resident on a unit


ARCHITECTURES = {
    "sm_37": Architecture("nvidia", "Kepler", shared_kib=112, block_shared_kib=48, threads=2048),
    "sm_60": Architecture("nvidia", "Pascal", shared_kib=64, block_shared_kib=48, threads=2048),
    "sm_61": Architecture("nvidia", "Pascal", shared_kib=96, block_shared_kib=48, threads=2048),
    "sm_70": Architecture("nvidia", "Volta", shared_kib=96, block_shared_kib=96, threads=2048),
    "sm_75": Architecture("nvidia", "Turing", shared_kib=64, block_shared_kib=64, threads=1024),
    "sm_80": Architecture("nvidia", "Ampere", shared_kib=164, block_shared_kib=163, threads=2048),
    "sm_86": Architecture("nvidia", "Ampere", shared_kib=100, block_shared_kib=99, threads=1536),
    "sm_87": Architecture("nvidia", "Ampere", shared_kib=164, block_shared_kib=163, threads=1536),
    "sm_89": Architecture("nvidia", "Ada", shared_kib=100, block_shared_kib=99, threads=1536),
    "sm_90": Architecture("nvidia", "Hopper", shared_kib=228, block_shared_kib=227, threads=2048),
    "sm_100": Architecture("nvidia", "Blackwell", shared_kib=228, block_shared_kib=227, threads=2048),
    "sm_103": Architecture("nvidia", "Blackwell", shared_kib=228, block_shared_kib=227, threads=2048),
    "sm_120": Architecture("nvidia", "Blackwell", shared_kib=100, block_shared_kib=99, threads=1536),
    "sm_121": Architecture("nvidia", "Blackwell", shared_kib=100, block_shared_kib=99, threads=1536),
    "gfx906": Architecture("amd", "Vega", shared_kib=64, block_shared_kib=64, threads=2560),
    "gfx908": Architecture("amd", "CDNA", shared_kib=64, block_shared_kib=64, threads=2560),
    "gfx90a": Architecture("amd", "CDNA 2", shared_kib=64, block_shared_kib=64, threads=2048),
    "gfx942": Architecture("amd", "CDNA 3", shared_kib=64, block_shared_kib=64, threads=2048),
    "gfx950": Architecture("amd", "CDNA 4", shared_kib=160, block_shared_kib=160, threads=2048),
    "gfx1032": Architecture("amd", "RDNA 2", shared_kib=64, block_shared_kib=64, threads=1024),
    "gfx1100": Architecture("amd", "RDNA 3", shared_kib=64, block_shared_kib=64, threads=1024),
    "xe2": Architecture("intel", "Battlemage", shared_kib=128, block_shared_kib=128, threads=2048),
}
