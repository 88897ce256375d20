"""What every CUDA source is built with: NVRTC's target, and the text that generated code relies on."""

from collectors.device import Device
from costmodel.kernels.codegen.frame import GeneratedCode
from costmodel.kernels.family import device_code

HOPPER_CAPABILITY = 90


def architecture(device: Device) -> str:
    """NVRTC's option for this device. Hopper's wgmma instructions exist only under `sm_90a`."""
    if device.capability == HOPPER_CAPABILITY:
        return "-arch=sm_90a"
    return f"-arch={device.arch}"


def prelude(code: GeneratedCode) -> str:
    """The frame's declaration and the vector functions, which come before the code generated for that frame."""
    return code.declarations + device_code("cuda/vectors.cuh", "../kernels/codegen/functions.h")
