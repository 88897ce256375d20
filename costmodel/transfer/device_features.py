"""What a device can do, as numbers that a selector learns from: measured here, or as its maker publishes them."""

import json
from dataclasses import replace

from collectors.collector import Settings
from collectors.device import Device
from collectors.files import cache_folder, write_text
from collectors.measurement import CacheMode
from costmodel.backends.cuda.costs import fma_lanes, tensor_flops
from costmodel.models.features import DEVICE_FACTS
from costmodel.programs import catalog
from costmodel.search.config import SearchConfig
from costmodel.search.loop import Budget
from costmodel.search.runners import open_runner
from costmodel.search.tuning import Tuner
from costmodel.tasks.operators import Linear

FORMAT = 1
TRIALS = 3
# Each is one of our own kernels, at a size where a single limit decides its time.
SIDE = {"cpu": 512, "cuda": 2048}
STREAMED_VALUES = {"cpu": 1 << 24, "cuda": 1 << 26}
ROW = 2048


def published_features(device: Device) -> dict[str, float]:
    """Peak rates, where the description gives them."""
    per_cycle = device.units * device.clock_mhz / 1e3
    features = {name: float(getattr(device, name)) for name in DEVICE_FACTS}
    if device.kind == "cuda":
        features["fma_gflop_s"] = 2 * fma_lanes(device) * per_cycle
    if device.arch.startswith("sm_") and device.capability >= 80:
        features["tensor_gflop_s"] = tensor_flops(device) * per_cycle
    return {name: value for name, value in features.items() if value}


def probed_features(name: str = "auto") -> tuple[Device, dict[str, float]]:
    """A local device's properties and measured rates. It is measured once, and then known from the cache folder."""
    with open_runner(name) as runner:
        device = runner.device
    path = cache_folder() / "devices" / f"v{FORMAT}" / f"{device.name}.json"
    try:
        return device, {name: float(value) for name, value in json.loads(path.read_bytes()).items()}
    except (OSError, ValueError, TypeError, AttributeError):
        features = published_features(device) | _measured(name, device)
        write_text(path, json.dumps(features))
        return device, features


def _measured(name: str, device: Device) -> dict[str, float]:
    def best_us(task: Linear, cache: CacheMode = CacheMode.COLD) -> float:
        with open_runner(name, Settings(cache=cache)) as runner:
            return Tuner(Budget(TRIALS), SearchConfig(model="analytic"), reuse=False).tune(task, runner).latency_us

    side, dtype = SIDE[device.kind], catalog.default_dtype(device)
    square, stream = Linear(m=side, n=side, k=side, dtype="float32"), Linear(m=1, n=ROW, k=ROW, dtype=dtype)
    far = replace(stream, n=STREAMED_VALUES[device.kind] // ROW)
    l2_bytes = device.l2_bytes * (device.units if device.kind == "cpu" else 1)
    near = replace(stream, n=max(2, l2_bytes // (4 * stream.item_bytes * ROW) * 2))
    rates = {
        "launch_us": best_us(Linear(m=8, n=8, k=8, dtype=dtype), CacheMode.WARM),
        "memory_gb_s": far.tensor_bytes[1] / best_us(far) / 1e3,
        "l2_gb_s": near.tensor_bytes[1] / best_us(near, CacheMode.WARM) / 1e3,
        "fma_gflop_s": square.flops / best_us(square) / 1e3,
    }
    if device.capability >= 80:
        rates["tensor_gflop_s"] = square.flops / best_us(square.with_dtype("float16")) / 1e3
    return rates
