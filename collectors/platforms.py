"""The kinds of device that programs can be measured on."""

from collectors.cpu.platform import CPU
from collectors.cuda.platform import CUDA
from collectors.device import Device
from collectors.platform import Platform

PLATFORMS = {"cpu": CPU, "cuda": CUDA}


def platform_of(device: Device) -> Platform:
    return PLATFORMS[device.kind]
