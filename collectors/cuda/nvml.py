"""Clocks and throttling from NVML. Where NVML does not answer, records leave these columns null."""

import time
from contextlib import suppress

from collectors.measurement import POWER_CAP, Clocks

# nvmlClocksEventReasons, less idling and clocks that an administrator has set.
THROTTLE_REASONS = {
    0x04: POWER_CAP,
    0x08: "hardware_slowdown",
    0x20: "software_thermal",
    0x40: "hardware_thermal",
    0x80: "power_brake",
}
READING_LIFE_S = 0.05  # asking for every record would cost a noticeable share of its millisecond


def driver_release() -> str | None:
    with suppress(ImportError):
        import pynvml

        with suppress(pynvml.NVMLError):
            pynvml.nvmlInit()
            return str(pynvml.nvmlSystemGetDriverVersion())
    return None


class ClockReader:
    def __init__(self, gpu_uuid: str) -> None:
        self._uuid = gpu_uuid
        self._available = driver_release() is not None
        self._clocks: Clocks | None = None
        self._expires = 0.0

    def read(self, *, fresh: bool = False) -> Clocks | None:
        if self._available and (fresh or time.monotonic() > self._expires):
            self._clocks = self._query()
            self._expires = time.monotonic() + READING_LIFE_S
        return self._clocks

    def _query(self) -> Clocks | None:
        import pynvml

        try:
            handle = pynvml.nvmlDeviceGetHandleByUUID(self._uuid)
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(handle)
            return Clocks(
                sm_mhz=pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM),
                memory_mhz=pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_MEM),
                throttle=tuple(name for bit, name in THROTTLE_REASONS.items() if reasons & bit),
            )
        except pynvml.NVMLError:
            return None
