"""A function with several implementations, which learns on each input and device which of them to call."""

import json
import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa

from collectors.device import slug
from collectors.errors import DatasetError
from collectors.files import cache_folder
from collectors.measurement import Status
from collectors.progress import Progress, silent
from collectors.records import ProgramId, measured_columns
from collectors.schema import SCHEMA, UNKNOWN
from collectors.shards import list_shards, new_name, write_shard
from collectors.targets import find_targets
from costmodel.data.merging import adding_to
from costmodel.data.reading import read
from costmodel.dispatch.callables import time_callables
from costmodel.dispatch.variant_selector import Observations, Selector
from costmodel.transfer.device_features import probed_features

FAMILY = "variants"
REMEMBERED_INPUTS = 4096
CONSTANT_COLUMNS = {"dtype": UNKNOWN, "cache": "warm", "repeat": 0, "timing": "python-call"}

Function = TypeVar("Function", bound=Callable[..., Any])


class Variants:
    """Call it as you would the default. Until it has records, it calls the default.

    `features` takes the same arguments, and gives numbers that tell inputs apart. `records` is a dataset's folder,
    which machines may share.
    """

    def __init__(
        self,
        name: str,
        default: Callable[..., Any],
        features: Callable[..., Sequence[float]],
        *,
        records: Path | str | None = None,
        device: str = "auto",
    ) -> None:
        self.name, self._features, self._device = name, features, device
        self.records = Path(records).expanduser() if records else cache_folder() / "variants" / (slug(name) or FAMILY)
        self._variants: dict[str, tuple[Callable[..., Any], Callable[..., Any] | None]] = {"default": (default, None)}
        self._rank: Callable[[tuple[float, ...]], list[str]] | None = None
        self._rankings: dict[tuple[float, ...], list[str]] = {}
        self.device_features: list[str] = []  # those that cross-validation chose

    def add(self, function: Function, *, name: str | None = None, when: Callable[..., Any] | None = None) -> Function:
        """`when` takes the arguments, and says whether the variant may run on them."""
        name = name or getattr(function, "__name__", repr(function))
        if name in self._variants:
            raise ValueError(f"{self.name} already has a variant called {name!r}; give this one a name=")
        self._variants[name], self._rank, self._rankings = (function, when), None, {}
        return function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._variants[self.choose(*arguments, **keywords)][0](*arguments, **keywords)

    def choose(self, *arguments: Any, **keywords: Any) -> str:
        """The name of the variant that a call would run."""
        features = tuple(self._features(*arguments, **keywords))
        if (ranking := self._rankings.get(features)) is None:
            if self._rank is None:
                self.learn()
            if len(self._rankings) >= REMEMBERED_INPUTS:
                self._rankings = {}
            ranking = self._rankings[features] = self._rank(features)  # type: ignore[misc]
        for name in ranking:
            when = self._variants[name][1]
            if when is None or when(*arguments, **keywords):
                return name
        return "default"

    def measure(self, inputs: Iterable[Any], progress: Progress = silent) -> None:
        """Checks and times every variant on this device, stores the records, and learns.

        Each input is a tuple of arguments, or else the only argument.
        """
        (device, facts), target = probed_features(self._device), find_targets(self._device)[0]
        calls = [given if isinstance(given, tuple) else (given,) for given in inputs]
        shared = {"device": device.name, "device_spec": device.json, **CONSTANT_COLUMNS}
        with adding_to(self.records) as fresh:
            for done, arguments in enumerate(calls, 1):
                features = self._checked_features(arguments)
                allowed = {name: f for name, (f, when) in self._variants.items() if when is None or when(*arguments)}
                shared["task"] = task = f"{self.name}{json.dumps(features)}"
                shared["details"] = json.dumps({"function": self.name, "input": features, "facts": facts})
                rows = []
                for name, result in time_callables(allowed, arguments, target).items():
                    rows.append(shared | measured_columns(ProgramId(FAMILY, 0, json.dumps({"variant": name})), result))
                    if result.status is not Status.OK:
                        warnings.warn(f"{name} failed on {task}, and is never chosen: {result.message}", stacklevel=2)
                write_shard(fresh / new_name(), [pa.Table.from_pylist(rows, SCHEMA)])
                progress(self.name, done, len(calls))
        self.learn()

    def learn(self) -> None:
        """From the records of every device. The first call does it too."""
        table, self._rankings = self._table(), {}
        failed = set(table["variant"][table["status"] != Status.OK])
        names = [name for name in self._variants if name in set(table["variant"]) - failed]
        if not names:
            self._rank = lambda _: []
            return
        if table["input"].map(len).nunique() > 1:
            raise DatasetError(f"the records of {self.name} in {self.records} differ in their number of features")
        observed = []
        for _, rows in table.groupby("device"):
            times = (
                rows.pivot_table("latency_us", "input", "variant", "median").reindex(columns=names).dropna(how="all")
            )
            if len(times):
                speeds = times.rdiv(times.min(axis=1), axis=0).to_numpy(float)
                observed.append(Observations(rows["facts"].iloc[-1], np.array(list(times.index), float), speeds))
        # A single device's records need no description of this one.
        here = probed_features(self._device)[1] if len(observed) > 1 else {}
        selector, count = Selector(observed, list(here)), observed[0].inputs.shape[1]
        device, self.device_features = selector.device_row(here), selector.device_features

        def rank(features: tuple[float, ...]) -> list[str]:
            if len(features) != count:
                raise DatasetError(f"{self.name} now has {len(features)} features, and {self.records} has {count}")
            return [names[at] for at in selector.forest.ranking(features + device)]

        self._rank = rank

    def _table(self) -> pd.DataFrame:
        columns = ["device", "family", "schedule", "status", "latency_us", "details"]
        rows = read(self.records, columns=columns).to_dict("records") if list_shards(self.records) else []
        parsed = [r | json.loads(r["schedule"]) | json.loads(r["details"]) for r in rows if r["family"] == FAMILY]
        mine = [row | {"input": tuple(row["input"])} for row in parsed if row["function"] == self.name]
        return pd.DataFrame(mine, columns=[*columns, "variant", "input", "facts"])

    def _checked_features(self, arguments: tuple[Any, ...]) -> list[float]:
        given = self._features(*arguments)
        if (
            not isinstance(given, list | tuple | np.ndarray)
            or not all(isinstance(v, Real) and math.isfinite(v) for v in given)
            or not len(given)
        ):
            raise ValueError(f"the features of {self.name} must be a list of finite numbers, not {given!r}")
        return [float(value) for value in given]
