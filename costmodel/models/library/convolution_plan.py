"""The plan of a dense or grouped convolution, as an implicit GEMM for each group."""

from dataclasses import replace

import numpy as np

from costmodel.kernels.plan import round_up
from costmodel.models.library.gemm_plan import VECTOR_BYTES, Product, product_facts, tiled_work
from costmodel.models.library.rates import LAUNCH_US, Rates
from costmodel.models.library.streaming_plans import window_facts, with_bias_pass
from costmodel.models.library.work import KernelPlan, kernel_plan

WINOGRAD_SHARE = 0.6  # of a direct 3x3 convolution's arithmetic, with the transforms
MIN_WINOGRAD_CHANNELS = 16
GATHER_SLOWDOWN = 1.1  # of a GEMM whose rows are gathered from an image


def convolution_plan(sizes: dict[str, np.ndarray], rates: Rates) -> KernelPlan:
    groups, taps = sizes["groups"], sizes["taps"]
    channels = sizes["channels"] / groups
    pixels = sizes["batch"] * sizes["output_pixels"]
    input_bytes = sizes["batch"] * sizes["height"] * sizes["width"] * sizes["channels"] * rates.item_bytes
    if rates.uses_tensor_cores:
        # cuDNN pads the channels to whole vectors, or to half of one for an image's three.
        padded_channels = round_up(channels, np.where(channels <= 4, 4, VECTOR_BYTES / rates.item_bytes))
        multiplies_share = padded_channels / channels
    else:
        is_winograd = (taps == 9) & (sizes["strides"] == 1) & (channels >= MIN_WINOGRAD_CHANNELS)
        multiplies_share = np.where(is_winograd, WINOGRAD_SHARE, 1)
    product = Product(
        batch=groups,
        m=pixels,
        n=sizes["outputs"] / groups,
        k=channels * taps,
        input_bytes=np.minimum(input_bytes, pixels * sizes["channels"] * taps * rates.item_bytes),
        aligned=True,
        multiplies_share=multiplies_share,
    )
    work, loops = tiled_work(product, rates)
    work = replace(work, compute_us=work.compute_us * np.where(taps > 1, GATHER_SLOWDOWN, 1))
    if rates.uses_tensor_cores:
        # Tensor cores want channels last, so cuDNN transposes the input, the filter and the output of a window.
        transposes_us = 3 * LAUNCH_US + 2 * work.footprint_bytes / rates.memory_bytes
        is_transposed = (sizes["channels_last"] == 0) & (taps * sizes["strides"] > 1)
        work = replace(work, serial_us=work.serial_us + is_transposed * transposes_us)
    work = with_bias_pass(work, sizes, pixels * sizes["outputs"], rates)
    knobs = {"batch": groups, "m": product.m, "n": product.n, "k": product.k * rates.item_bytes}
    facts = product_facts(product, rates) | window_facts(sizes) | {"images": sizes["batch"]}
    return kernel_plan(work, rates, knobs, facts, loops)
