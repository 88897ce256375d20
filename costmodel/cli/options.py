"""From Hydra's untyped configuration to checked values."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig, OmegaConf

from collectors.collector import Settings
from collectors.errors import UserError
from collectors.measurement import CacheMode
from collectors.schema import UNKNOWN


class Options:
    def __init__(self, config: DictConfig, out_varies: bool) -> None:
        self._values: Any = OmegaConf.to_container(config, resolve=True)
        hydra = HydraConfig.get()
        self._launch_folder = Path(hydra.runtime.cwd)  # a job may run elsewhere
        self.multirun = hydra.mode is RunMode.MULTIRUN
        self._job_number = hydra.job.num if self.multirun and not out_varies else None

    def given(self, name: str) -> bool:
        return self._values[name] not in (None, "???", "")

    def raw(self, name: str) -> Any:
        if not self.given(name):
            raise UserError(f"{name}= is needed")
        return self._values[name]

    def text(self, name: str) -> str:
        if isinstance(value := self.raw(name), list | dict):
            raise UserError(f"{name} takes one value, not {value}")
        return str(value)

    def items(self, name: str) -> list[Any]:
        return value if isinstance(value := self.raw(name), list) else [value]

    def choice(self, name: str, choices: Collection[str]) -> str:
        if (value := self.text(name).lower()) not in choices:
            raise UserError(f"{name} is {value!r}, but must be one of {', '.join(choices)}")
        return value

    def switch(self, name: str) -> bool:
        return self.choice(name, ("true", "false")) == "true"

    def whole(self, name: str, least: int = 0) -> int:
        return whole(name, self.raw(name), least)

    def number(self, name: str, above: float, below: float) -> float:
        if (
            isinstance(value := self.raw(name), bool)
            or not isinstance(value, int | float)
            or not above <= value < below
        ):
            raise UserError(f"{name} is {value!r}, but must be a number from {above:g} up to {below:g}")
        return value

    def resolve(self, path: Any) -> Path:
        return self._launch_folder / Path(str(path)).expanduser()

    def path(self, name: str) -> Path:
        return self.resolve(self.text(name))

    def own_output(self, *, is_file: bool = False) -> Path:
        """`out`, kept apart from that of the other jobs of a multirun."""
        out = self.path("out")
        if out.exists() and out.is_file() != is_file:
            raise UserError(f"out is {out}, which is not a {'file' if is_file else 'folder'}")
        if self._job_number is None:
            return out
        return out.with_stem(f"{out.stem}-{self._job_number}") if is_file else out / str(self._job_number)

    def dataset(self) -> list[Path | str]:
        return self.located(self.items("dataset"))

    def located(self, datasets: Any) -> list[Path | str]:
        from costmodel.data.reading import SHIPPED

        return [
            name if name in SHIPPED and not self.resolve(name).exists() else self.resolve(name)
            for name in map(str, datasets if isinstance(datasets, list) else [datasets])
        ]

    def model(self, option: str = "model") -> Path | str:
        from costmodel.models.registry import model_names
        from costmodel.models.storage import has_model

        name, folder = self.text(option), self.path(option)
        return name if name in model_names() and not has_model(folder) else folder

    def test(self) -> list[str] | None:
        names = list(map(str, self.items("test")))
        return None if names == ["auto"] else [] if names == ["none"] else names

    def cache_filter(self) -> str | None:
        return self.choice("cache", [*CacheMode, UNKNOWN]) if self.given("cache") else None

    def settings(self) -> Settings:
        return Settings(
            build_limit_s=self.number("build_limit_s", 0.01, 1e5),
            run_limit_s=self.number("run_limit_s", 0.01, 1e4),
            cache=CacheMode(self.choice("cache", list(CacheMode))),
        )


def whole(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | float) or not least <= value < 2**63 or value % 1:
        raise UserError(f"{name} is {value!r}, but must be a whole number, {least} or more")
    return int(value)
