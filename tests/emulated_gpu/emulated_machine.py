"""What the emulated machine is like. It is kept in the environment, so that workers see the same machine."""

import json
import os
from dataclasses import dataclass

VARIABLE = "EMULATED_MACHINE"
TOP_CLOCK_MHZ = 1980
MEMORY_CLOCK_MHZ = 2619
MAX_SHARED_BYTES = 227 << 10
SMS = 2


@dataclass(frozen=True)
class Machine:
    gpus: int = 2
    exclusive_process: bool = False
    eager: bool = False  # work runs when it is queued, for tests that pass host memory which is freed at once
    replays: int | None = None  # that a worker times, in place of the usual number
    # These two set in with a process's first kernel that is not the timer's own.
    power_capped_mhz: int | None = None
    rival_slowdown: float = 1


is_under_load = False


def current():
    return Machine(**json.loads(os.environ.get(VARIABLE, "{}")))


def clock_mhz():
    if is_under_load and current().power_capped_mhz:
        return current().power_capped_mhz
    return TOP_CLOCK_MHZ


def slowdown():
    """How many times longer than on an idle GPU any work now takes."""
    if not is_under_load:
        return 1
    return current().rival_slowdown * TOP_CLOCK_MHZ / clock_mhz()
