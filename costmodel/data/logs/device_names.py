"""Names the device of imported rows, so that different devices never share a name."""

import re
from collections import defaultdict
from dataclasses import dataclass
from pathlib import PurePosixPath

from collectors.device import slug
from collectors.files import digest
from collectors.schema import UNKNOWN
from costmodel.data.logs.log_file import LogFile
from costmodel.data.logs.report import ImportReport
from costmodel.data.logs.rows import Row
from costmodel.devices.log_names import gpu_models_in, named_device

TAG_DIGITS = 6
TAG = re.compile(rf"-[0-9a-f]{{{TAG_DIGITS}}}$")
SEPARATORS = re.compile(r"[\s\-_.,:;/()\[\]@]+")  # which, like case, do not tell two names apart
LOG_SUFFIXES = re.compile(r"(\.(json|t4|log|txt))+$", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Hardware:
    """What a log says of the device that measured it."""

    name: str = ""  # the device's own
    target: str = ""  # what the code was compiled for, such as "cuda"
    arch: str = ""
    hints: tuple[str, ...] = ()  # other options of the target that tell devices apart
    gpu: bool = True


class DeviceNames:
    """Gives a device the user's name for it, or else the log's, or else a stand-in made from where the log lies."""

    def __init__(self, given: str | None, report: ImportReport) -> None:
        self._given = given
        self._report = report
        self._stated: set[str] = set()
        self._aliases: dict[str, set[str]] = defaultdict(set)

    def of_folder(self, file: LogFile, hardware: Hardware) -> Row:
        """Returns the device columns for a tool that fills a folder with the logs of one device."""
        label = (file.archive or file.location.parent).name
        return self._columns(file, hardware, file.location.parent, label, former_label=label)

    def of_file(self, file: LogFile, hardware: Hardware) -> Row:
        """Returns the device columns for a tool that writes one file for each device."""
        former_label = file.location.name.partition(".")[0]
        return self._columns(file, hardware, file.location, file_stem(file), former_label)

    def may_be_same(self, name: str, stored: str) -> bool:
        """Whether the logs that this import gave `name` could have got `stored` from an earlier one.

        That may have been an earlier release's, or have had no `device=`, or have found the logs in another place.
        """
        return stored == name or stored in self._aliases[name] or TAG.sub("", stored) in self._aliases[name]

    def note_pooling(self) -> None:
        """Tells the user if the name that they gave covers what the logs call several devices."""
        if self._given and len(self._stated) > 1:
            stated = ", ".join(sorted(self._stated))
            self._report.note(f"device={self._given} pools the logs of {stated}; import each on its own")

    def _columns(self, file: LogFile, hardware: Hardware, home: PurePosixPath, label: str, former_label: str) -> Row:
        target = f"{hardware.target} {hardware.arch}"
        stand_in = _stand_in(file, hardware, home, label)
        own_name = _cleaned(hardware.name) if hardware.name else stand_in
        name = _cleaned(self._given) if self._given else own_name
        if not (self._given or hardware.name):
            self._report.made_up_devices.add(name)
        if hardware.name or hardware.arch:
            self._stated.add(slug(hardware.name or hardware.arch))

        former_name = slug(hardware.name or f"{target} {former_label}") or UNKNOWN
        self._aliases[name] |= {former_name, own_name}
        if not hardware.name:
            self._aliases[name].add(TAG.sub("", stand_in))
        if self._given:
            self._aliases[name].add(slug(self._given) or UNKNOWN)
        return {"device": name, "device_spec": named_device(name, hardware.gpu).json}


def file_stem(file: LogFile) -> str:
    """Returns a file's name without the suffixes that only say how it is stored."""
    return LOG_SUFFIXES.sub("", file.location.name) or file.location.name


def _stand_in(file: LogFile, hardware: Hardware, home: PurePosixPath, label: str) -> str:
    """Makes up a name for the device of the logs at `home`.

    Equal targets prove nothing, and neither do equal folder names. So unless the label names a known GPU, and
    nothing nearby names another, the name ends in a hash of the whole path.
    """
    target = f"{hardware.target} {hardware.arch}"
    name = slug(f"{target} {label}")
    nearby = [*file.location.parts[-3:-1], file_stem(file), *hardware.hints]
    named_by_label = gpu_models_in(name)
    also_named = [model for model in gpu_models_in(slug(" ".join(nearby))) if model not in named_by_label]
    if len(named_by_label) == 1 and not also_named:
        return name
    return _tagged(slug(" ".join([target, *also_named, label])), [str(home), hardware.hints])


def _cleaned(name: str) -> str:
    """Returns a name in lower case, with hyphens. If that drops more than separators, a hash stands for the rest."""
    words = SEPARATORS.sub("-", name.lower()).strip("-")
    if words and words == slug(name):
        return words
    return _tagged(slug(name), words or name)


def _tagged(name: str, identity: object) -> str:
    return f"{name or UNKNOWN}-{digest(identity)[:TAG_DIGITS]}"
