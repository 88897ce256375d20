"""`costmodel devices`"""

from dataclasses import asdict

import pandas as pd

from costmodel.cli.display import show_table
from costmodel.cli.options import Options
from costmodel.devices.catalog import GPUS, find_gpu
from costmodel.devices.gpu import RATES, Gpu


def run(options: Options) -> None:
    if options.given("device"):
        gpus = [find_gpu(options.device(name)) for name in options.items("device")]
        table = pd.DataFrame({gpu.name: _all_figures(gpu) for gpu in gpus}).reset_index(names="")
    else:
        table = pd.DataFrame(map(_main_figures, GPUS.values()))
    show_table(table)
    print("Under a dtype is its dense peak in TFLOP/s, with float32 accumulators.")


def _main_figures(gpu: Gpu) -> dict[str, object]:
    """As many as fit in 80 columns."""
    return {
        "name": gpu.name,
        "arch": gpu.arch,
        "GiB": gpu.memory_gb,
        "GB/s": gpu.memory_gb_s,
        "W": gpu.power_w,
        "float32": round(gpu.peak_tflops("float32")),
        "float16": round(gpu.peak_tflops("float16")),
    }


def _all_figures(gpu: Gpu) -> dict[str, str]:
    """By the keys of the YAML file that would describe it."""
    figures = {key: str(value) for key, value in asdict(gpu).items() if key not in ("name", "tflops")}
    return figures | {rate: f"{gpu.tflops[rate]:g}" if rate in gpu.tflops else "" for rate in RATES}
