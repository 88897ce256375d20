"""A job's options, from Hydra's untyped configuration to checked values."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from collectors.collector import Settings
from collectors.errors import UserError
from collectors.files import typed_path
from collectors.measurement import CacheMode
from collectors.schema import UNKNOWN
from collectors.shards import is_hidden
from costmodel.cli.outputs import require_outside_datasets, require_writable

UNSET = (None, "???", "")  # "???" is Hydra's mark of an option that must be given
MAX_WHOLE_NUMBER = 2**63 - 1
MIN_TIME_LIMIT_S = 0.01
MAX_BUILD_LIMIT_S = 1e5
MAX_RUN_LIMIT_S = 1e4


class Options:
    """Reads a job's options by name. Each method raises `UserError` for a value that is missing or of the wrong form.

    Methods import what they need of the library themselves, so that a command pays only for what it reads.
    """

    def __init__(self, config: DictConfig, out_varies: bool) -> None:
        hydra = HydraConfig.get()
        self.multirun = hydra.mode is RunMode.MULTIRUN
        self._values: Any = OmegaConf.to_container(config, resolve=True)
        self._launch_folder = Path(hydra.runtime.cwd)  # a job may run elsewhere
        self._job_number = hydra.job.num if self.multirun and not out_varies else None

    @property
    def resolved(self) -> dict[str, Any]:
        """Every option, with its default or its interpolations filled in."""
        return dict(self._values)

    def given(self, name: str) -> bool:
        return self._values.get(name) not in UNSET  # Hydra's `~name` removes an option

    def raw(self, name: str) -> Any:
        """The value as Hydra read it."""
        if not self.given(name):
            raise UserError(f"{name}= is needed")
        return self._values[name]

    def text(self, name: str) -> str:
        value = self.raw(name)
        if isinstance(value, list | dict):
            raise UserError(f"{name} takes one value, not {value}")
        return str(value)

    def items(self, name: str) -> list[Any]:
        """The values of an option that takes one, or a list of them."""
        return as_list(self.raw(name))

    def choice(self, name: str, choices: Collection[str]) -> str:
        value = self.text(name).lower()
        if value not in choices:
            raise UserError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
        return value

    def switch(self, name: str) -> bool:
        return self.choice(name, ("true", "false")) == "true"

    def whole(self, name: str, minimum: int = 0) -> int:
        return whole(name, self.raw(name), minimum)

    def number(self, name: str, minimum: float, limit: float) -> float:
        """A number that is `minimum` or more, and under `limit`."""
        value = self.raw(name)
        if not _is_number(value) or not minimum <= value < limit:
            raise UserError(f"{name} is {value!r}, but must be a number from {minimum:g} up to {limit:g}")
        return value

    def resolve(self, path: Any) -> Path:
        """A path as the user meant it: relative to the folder that the command was launched from."""
        return self._launch_folder / typed_path(str(path))

    def path(self, name: str) -> Path:
        return self.resolve(self.text(name))

    def device(self, name: Any) -> str:
        """A device's name as it is, or the path of the YAML file that describes one."""
        from costmodel.devices.catalog import is_gpu_file

        return str(self.resolve(name) if is_gpu_file(str(name)) else name)

    def output(self, name: str = "out", *, is_file: bool = False) -> Path:
        """A path to write anything but records to."""
        path = self.path(name)
        require_writable(path)
        if path.exists() and not (path.is_file() if is_file else path.is_dir()):
            raise UserError(f"{name} is {path}, which is not a {'file' if is_file else 'folder'}")
        if not (is_file and is_hidden(path)):
            require_outside_datasets(path.parent if is_file else path, self._launch_folder)
        return path

    def dataset_output(self) -> Path:
        """The dataset that `out` names, to add records to."""
        path = self.path("out")
        require_writable(path)
        return path

    def own_output(self, *, is_file: bool = False) -> Path:
        """Where this job writes: `out`, kept apart from that of the other jobs of a multirun."""
        out = self.output(is_file=is_file)
        if self._job_number is None:
            return out
        if is_file:
            return out.with_stem(f"{out.stem}-{self._job_number}")
        return out / str(self._job_number)

    def dataset(self) -> list[Path | str]:
        return self.located(self.raw("dataset"))

    def located(self, datasets: Any) -> list[Path | str]:
        """A path for each dataset, or the name of a shipped one. A path that exists comes first."""
        from costmodel.data.reading import SHIPPED

        locations: list[Path | str] = []
        for name in map(str, as_list(datasets)):
            path = self.resolve(name)
            locations.append(name if name in SHIPPED and not path.exists() else path)
        return locations

    def model(self, option: str = "model") -> Path | str:
        return self.located_model(self.text(option))

    def located_model(self, name: str) -> Path | str:
        """A model's folder, or the name of a shipped one. A folder that holds a model comes first."""
        from costmodel.models.registry import model_names
        from costmodel.models.storage import has_model

        folder = self.resolve(name)
        return name if name in model_names() and not has_model(folder) else folder

    def test(self) -> list[str] | None:
        """The networks, tasks or devices to hold out. None stands for the usual test split."""
        names = [str(name) for name in self.items("test")]
        if names == ["auto"]:
            return None
        if names == ["none"]:
            return []
        return names

    def cache_filter(self) -> str | None:
        """The cache mode whose records are to be read, if one is given."""
        return self.choice("cache", [*CacheMode, UNKNOWN]) if self.given("cache") else None

    def settings(self) -> Settings:
        """How programs are measured."""
        return Settings(
            build_limit_s=self.number("build_limit_s", MIN_TIME_LIMIT_S, MAX_BUILD_LIMIT_S),
            run_limit_s=self.number("run_limit_s", MIN_TIME_LIMIT_S, MAX_RUN_LIMIT_S),
            cache=CacheMode(self.choice("cache", list(CacheMode))),
        )


def whole(name: str, value: Any, minimum: int) -> int:
    """Checks that a value is a whole number. It may be written as a float, such as 1e6."""
    if not _is_number(value) or not minimum <= value <= MAX_WHOLE_NUMBER or value % 1:
        raise UserError(f"{name} is {value!r}, but must be a whole number, {minimum} or more")
    return int(value)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]
