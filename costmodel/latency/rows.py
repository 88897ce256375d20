"""A row of the table that `predict_latency` returns."""

from typing import NamedTuple

UNCALIBRATED_SPREAD = 2.0  # the interval, as a factor either way, of an estimate whose errors were never measured


class Row(NamedTuple):
    layer: str  # the operator, or those that are fused
    task: str | None
    source: str  # learned: "model", "extrapolated" or "graph model"; a formula: "analytic", "roofline" or "overhead"
    predicted_us: float
    low_us: float
    high_us: float
    bound: str  # "compute", "power", "memory", "cache", "launch" or "host"
    kernel_us: float  # the part of `predicted_us` in which the device works
    module: str  # the path of the innermost module, such as "layers.0.mlp"
    shapes: str


def uncalibrated_interval(predicted_us: float) -> tuple[float, float]:
    return predicted_us / UNCALIBRATED_SPREAD, predicted_us * UNCALIBRATED_SPREAD
