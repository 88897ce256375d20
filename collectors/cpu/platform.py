"""How programs are measured on a CPU."""

from pathlib import Path

from collectors.cpu.bench import CpuBench
from collectors.device import Device
from collectors.platform import Platform
from collectors.program import Source


def _harness(device: Device) -> Source:
    return Source("c", Path(__file__).with_name("harness.c").read_text())


CPU = Platform(
    harness=_harness,
    open_bench=CpuBench,
    holds_device=lambda target: False,
    timing_method="native-median",
    # A virtual CPU varies by a third with its neighbours' load, and a rival for the core itself halves its speed.
    busy_ratio=1.5,
    is_host=True,
    programs_in_flight=1,
    programs_per_turn=32,
    worker_environment={"OPENBLAS_NUM_THREADS": "1", "OMP_PROC_BIND": "true", "OMP_DYNAMIC": "false"},
)
