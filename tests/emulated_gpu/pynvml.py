"""A stand-in for NVML, which reports the emulated machine's clocks."""

import emulated_machine

NVML_CLOCK_SM = 1
NVML_CLOCK_MEM = 2
SOFTWARE_POWER_CAP = 0x04


class NVMLError(Exception):
    pass


def nvmlInit():
    pass


def nvmlSystemGetDriverVersion():
    return "emulated"


def nvmlDeviceGetHandleByUUID(uuid):
    return uuid


def nvmlDeviceGetClockInfo(handle, clock):
    return {NVML_CLOCK_SM: emulated_machine.clock_mhz(), NVML_CLOCK_MEM: emulated_machine.MEMORY_CLOCK_MHZ}[clock]


def nvmlDeviceGetCurrentClocksEventReasons(handle):
    return SOFTWARE_POWER_CAP if emulated_machine.clock_mhz() < emulated_machine.TOP_CLOCK_MHZ else 0
