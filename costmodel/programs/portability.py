"""Whether a kernel that was tuned on one host can run on this one."""

from collectors.device import Device, Target
from collectors.errors import DeviceError
from collectors.program import Program
from collectors.targets import find_targets
from costmodel.backends.cpu.isas import ISAS


def target_for(name: str, program: Program, tuned_on: Device, target_name: str) -> Target:
    """The device of this host on which the kernel `name` runs. `target_name` is where it ran, such as `cuda:1`."""
    if tuned_on.kind == "cpu":
        target = find_targets("cpu")[0]  # fewer cores only slow its threads down
        obstacle = _cpu_obstacle(program, tuned_on, target.device)
    else:
        target = find_targets(target_name)[0]
        obstacle = _gpu_obstacle(tuned_on, target.device)
    if obstacle:
        raise DeviceError(f"{name} was tuned on {tuned_on.name}, and {obstacle}; tune it again here")
    return target


def _cpu_obstacle(program: Program, tuned_on: Device, host: Device) -> str | None:
    if host.arch != tuned_on.arch:
        return f"this CPU is {host.arch}, not {tuned_on.arch}"
    used = {option for source in program.sources for option in source.options}
    supported = {option for isa in host.isas for option in ISAS[isa].options}
    lacking = [isa for isa, facts in ISAS.items() if (used - supported).intersection(facts.options)]
    return f"this CPU lacks {lacking[-1]}" if lacking else None  # the narrowest says most


def _gpu_obstacle(tuned_on: Device, host: Device) -> str | None:
    """Grids and shared memory are sized for one kind of GPU."""
    if (host.name, host.arch, host.units) != (tuned_on.name, tuned_on.arch, tuned_on.units):
        return f"this GPU is {host.name} with {host.units} SMs"
    return None
