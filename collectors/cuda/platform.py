"""How programs are measured on an NVIDIA GPU."""

from pathlib import Path

from collectors.bench import Bench
from collectors.builder import Binary
from collectors.device import Device, Target
from collectors.platform import Platform
from collectors.program import Source


def _harness(device: Device) -> Source:
    return Source("cuda", Path(__file__).with_name("harness.cu").read_text(), (f"-arch={device.arch}",))


def _open_bench(target: Target, harness: Binary) -> Bench:
    from collectors.cuda.bench import CudaBench  # it loads CuPy

    return CudaBench(target, harness)


def _holds_device(target: Target) -> bool:
    from collectors.cuda.driver import holds_context  # it loads the CUDA bindings

    return holds_context(target.ordinal)


CUDA = Platform(
    harness=_harness,
    open_bench=_open_bench,
    holds_device=_holds_device,
    timing_method="cuda-graph",
    busy_ratio=1.25,
    is_host=False,
    programs_in_flight=16,
    programs_per_turn=1024,
    worker_environment={"OPENBLAS_NUM_THREADS": "1"},
)
