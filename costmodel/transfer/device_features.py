"""What a device can do, as numbers that a selector learns from: measured here, or as its maker publishes them."""

from collectors.collector import Settings
from collectors.device import Device
from collectors.measurement import CacheMode
from costmodel.backends.cuda.costs import fma_lanes, tensor_flops
from costmodel.backends.registry import backend_of
from costmodel.models.features import DEVICE_FACTS
from costmodel.search.budget import Budget
from costmodel.search.config import SearchConfig
from costmodel.search.database import TuningDatabase
from costmodel.search.loop import TaskSearch, choose_winner, run_search
from costmodel.search.ranking import ANALYTIC
from costmodel.search.runners import local_target, open_runner
from costmodel.tasks.operators import Linear

PROBE_TRIALS = 3
GEMV_DEPTH = 2048  # K of the matrix-vector products that measure bandwidth
L2_SHARE = 0.5  # that the weights fill, in the product that measures L2
MIN_TENSOR_CORE_CAPABILITY = 80  # that our tensor-core families need


def published_features(device: Device) -> dict[str, float]:
    """The device's properties and peak rates, where its description gives them."""
    giga_cycles_s = device.units * device.clock_mhz / 1e3  # of all its units together
    features = {name: float(getattr(device, name)) for name in DEVICE_FACTS}
    if device.kind == "cuda":
        features["fma_gflop_s"] = 2 * fma_lanes(device) * giga_cycles_s
    if _has_tensor_cores(device):
        features["tensor_gflop_s"] = tensor_flops(device) * giga_cycles_s
    return {name: value for name, value in features.items() if value}


def probed_features(name: str = "auto") -> tuple[Device, dict[str, float]]:
    """A local device's properties and measured rates. They are measured once, and then read from the database."""
    device = local_target(name).device
    database = TuningDatabase()
    features = database.find_device_features(device)
    if features is None:
        features = published_features(device) | _measured_features(name, device)
        database.add_device_features(device, features)
    return device, features


def _measured_features(name: str, device: Device) -> dict[str, float]:
    """Each probe is one of our own kernels, at a size where a single limit decides its time."""
    backend = backend_of(device)
    dtype = backend.dtypes[0]
    side = backend.task_sizing.probe_gemm_side
    tiny = Linear(m=8, n=8, k=8, dtype=dtype)
    gemm = Linear(m=side, n=side, k=side, dtype="float32")
    from_memory = Linear(m=1, n=backend.task_sizing.probe_stream_values // GEMV_DEPTH, k=GEMV_DEPTH, dtype=dtype)
    # A CPU's description gives the L2 of one core, and a GPU's that of the whole device.
    l2_bytes = device.l2_bytes * device.units if device.kind == "cpu" else device.l2_bytes
    row_pairs = int(L2_SHARE * l2_bytes) // (2 * GEMV_DEPTH * tiny.item_bytes)
    from_l2 = Linear(m=1, n=2 * max(1, row_pairs), k=GEMV_DEPTH, dtype=dtype)
    features = {
        "launch_us": _best_us(tiny, name, CacheMode.WARM),
        "memory_gb_s": from_memory.tensor_bytes[1] / _best_us(from_memory, name) / 1e3,
        "l2_gb_s": from_l2.tensor_bytes[1] / _best_us(from_l2, name, CacheMode.WARM) / 1e3,
        "fma_gflop_s": gemm.flops / _best_us(gemm, name) / 1e3,
    }
    if _has_tensor_cores(device):
        features["tensor_gflop_s"] = gemm.flops / _best_us(gemm.with_dtype("float16"), name) / 1e3
    return features


def _best_us(task: Linear, device_name: str, cache: CacheMode = CacheMode.COLD) -> float:
    """By a search too short for its winner to be worth storing."""
    config = SearchConfig(model=ANALYTIC)
    with open_runner(device_name, Settings(cache=cache)) as runner:
        search = TaskSearch(task, config.strategy(task, runner.device, config.space_of(task, runner)))
        run_search([search], runner, Budget(PROBE_TRIALS))
        latency_us = choose_winner(task, search.history, runner).latency_us
    assert latency_us is not None
    return latency_us


def _has_tensor_cores(device: Device) -> bool:
    return device.arch.startswith("sm_") and device.capability >= MIN_TENSOR_CORE_CAPABILITY
