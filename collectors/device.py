"""What a device is like, and where on this host to find it."""

import json
import os
import re
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path
from typing import Literal

DEFAULT_LOCK_FOLDER = "/dev/shm"  # not the temporary folder, since schedulers give each job its own


@dataclass(frozen=True, kw_only=True)
class Device:
    """All that plans and models know of a device. Every record carries it."""

    name: str
    kind: Literal["cpu", "cuda"]
    model: str
    arch: str  # "sm_90", "x86_64"
    units: int  # SMs, or CPU threads
    clock_mhz: int
    near_bytes: int  # per unit: shared memory, or the L1 data cache
    l2_bytes: int  # of the whole GPU, or of one core
    l3_bytes: int = 0
    block_shared_bytes: int = 0
    threads_per_unit: int = 1
    memory_gb_s: int = 0  # 0 where the system does not say
    isas: tuple[str, ...] = ()  # the CPU's vector forms, widest first

    @property
    def capability(self) -> int:
        return int(self.arch.removeprefix("sm_")) if self.kind == "cuda" else 0

    @cached_property
    def json(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    @classmethod
    def from_json(cls, text: str) -> "Device":
        fields = json.loads(text)
        return cls(**{**fields, "isas": tuple(fields["isas"])})


@dataclass(frozen=True, kw_only=True)
class Target:
    """A device of this host."""

    device: Device
    hardware: str  # shared by targets that disturb each other's timings, such as the partitions of a GPU
    driver: str
    ordinal: int = 0
    partition_sms: int = 0
    exclusive_process: bool = False  # only one process at a time may hold a context on the GPU

    @property
    def lock_path(self) -> Path:
        """The file on which this host's jobs take turns. $COSTMODEL_LOCKS may name its folder."""
        folder = Path(os.environ.get("COSTMODEL_LOCKS") or DEFAULT_LOCK_FOLDER)
        return folder / f"costmodel-{self.hardware}.lock"


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")
