"""A function with several implementations, which learns on each input and device which of them to call."""

import math
import warnings
from collections.abc import Callable, Iterable, Sequence
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from collectors.device import slug
from collectors.errors import DatasetError
from collectors.files import cache_folder, digest, typed_path
from collectors.measurement import Status
from collectors.progress import Progress, silent
from collectors.shards import new_name, write_shard
from costmodel.dispatch.callables import time_callables
from costmodel.dispatch.variant_records import FAMILY, observations, read_records, record_table, task_name
from costmodel.dispatch.variant_selector import VariantSelector
from costmodel.search.runners import local_target
from costmodel.transfer.device_features import probed_features
from costmodel.transfer.recording import recording_to

DEFAULT = "default"
MAX_CACHED_RANKINGS = 4096
MAX_READABLE_CHARACTERS = 64  # of a name, in its folder's
MAX_FILE_NAME_BYTES = 255

Function = TypeVar("Function", bound=Callable[..., Any])
Ranker = Callable[[tuple[float, ...]], list[str]]  # from an input's features to the variants' names, the fastest first


class Variant(NamedTuple):
    function: Callable[..., Any]
    when: Callable[..., Any] | None = None


class Variants:
    """A function that calls whichever of its variants should be fastest for the arguments, on this device.

    Call it as you would the default. Until it has records, it calls the default.

    Args:
        name: Tells this function's records from those of others.
        default: The implementation that takes every input, and defines the right result.
        features: Takes the same arguments, and gives a list of numbers that tell inputs apart.
        records: A dataset's folder, which machines may share. By default it is one in the cache folder.
        device: The device of this host that the variants run on, as in `tune`.

    Attributes:
        device_features: The features of devices that the selector reads, as cross-validation chose them.

    Example:
        >>> total = costmodel.Variants("total", default=np.sum, features=lambda x: [x.size])
        >>> total.add(lambda x: sum(x.tolist()), name="python", when=lambda x: x.size < 10_000)
        >>> total.measure(np.ones(n) for n in (1, 16, 256, 4096))
        >>> total(np.ones(3))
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
        self.name = name
        self.records = typed_path(records) if records else _default_folder(name)
        self._other_folders = [] if records else _released_folders(name)  # which are read too
        self.device_features: list[str] = []
        self._features = features
        self._device_name = device
        self._variants = {DEFAULT: Variant(default)}
        self._ranker: Ranker | None = None
        self._rankings: dict[tuple[float, ...], list[str]] = {}

    def add(self, function: Function, *, name: str | None = None, when: Callable[..., Any] | None = None) -> Function:
        """Adds a variant, and returns it, so that this can be a decorator.

        Args:
            name: By default the function's own.
            when: Takes the arguments, and says whether the variant may run on them.
        """
        name = name or getattr(function, "__name__", repr(function))
        if name in self._variants:
            raise ValueError(f"{self.name} already has a variant called {name!r}; give this one a name=")
        self._variants[name] = Variant(function, when)
        self._ranker = None
        self._rankings = {}
        return function

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return self._variants[self.choose(*arguments, **keywords)].function(*arguments, **keywords)

    def choose(self, *arguments: Any, **keywords: Any) -> str:
        """The name of the variant that a call would run."""
        features = tuple(self._features(*arguments, **keywords))
        ranking = self._rankings.get(features)
        if ranking is None:
            ranking = self._rank(features)
        for name in ranking:
            when = self._variants[name].when
            if when is None or when(*arguments, **keywords):
                return name
        return DEFAULT

    def measure(self, inputs: Iterable[Any], progress: Progress = silent) -> None:
        """Checks and times every variant on this device, stores the records, and learns.

        Each input is a tuple of arguments, or else the only argument.
        """
        device, device_features = probed_features(self._device_name)
        target = local_target(self._device_name)
        calls = [given if isinstance(given, tuple) else (given,) for given in inputs]
        with recording_to(self.records) as new_records:
            for done, arguments in enumerate(calls, 1):
                features = self._checked_features(arguments)
                results = time_callables(self._allowed(arguments), arguments, target)
                for name, result in results.items():
                    if result.status is not Status.OK:
                        task = task_name(self.name, features)
                        warnings.warn(f"{name} failed on {task}, and is never chosen: {result.message}", stacklevel=2)
                table = record_table(self.name, features, device, device_features, results)
                write_shard(new_records.staging / new_name(), [table])
                progress(self.name, done, len(calls))
        self._other_folders.append(new_records.folder)
        self.learn()

    def learn(self) -> None:
        """Fits the selector to the records of every device. The first call does this too."""
        self._ranker = self._fit()
        self._rankings = {}

    def _rank(self, features: tuple[float, ...]) -> list[str]:
        if self._ranker is None:
            self._ranker = self._fit()
        if len(self._rankings) >= MAX_CACHED_RANKINGS:
            self._rankings = {}
        ranking = self._ranker(features)
        self._rankings[features] = ranking
        return ranking

    def _fit(self) -> Ranker:
        records = read_records(dict.fromkeys([self.records, *self._other_folders]), self.name)
        failed = set(records["variant"][records["status"] != Status.OK])
        sound = set(records["variant"]) - failed
        names = [name for name in self._variants if name in sound]
        if not names:
            return lambda _: []
        if records["input"].map(len).nunique() > 1:
            raise DatasetError(f"the records of {self.name} in {self.records} differ in their number of features")
        observed = observations(records, names)
        # A single device's records need no description of this one.
        this_device = probed_features(self._device_name)[1] if len(observed) > 1 else {}
        selector = VariantSelector(observed, list(this_device))
        self.device_features = selector.device_features
        device_row = selector.device_row(this_device)
        count = observed[0].inputs.shape[1]

        def ranker(features: tuple[float, ...]) -> list[str]:
            if len(features) != count:
                raise DatasetError(f"{self.name} now has {len(features)} features, and {self.records} has {count}")
            return [names[index] for index in selector.forest.ranking(features + device_row)]

        return ranker

    def _allowed(self, arguments: tuple[Any, ...]) -> dict[str, Callable[..., Any]]:
        return {name: function for name, (function, when) in self._variants.items() if when is None or when(*arguments)}

    def _checked_features(self, arguments: tuple[Any, ...]) -> list[float]:
        given = self._features(*arguments)
        is_list = isinstance(given, list | tuple | np.ndarray) and len(given) > 0
        if not is_list or not all(isinstance(value, Real) and math.isfinite(value) for value in given):
            raise ValueError(f"the features of {self.name} must be a list of finite numbers, not {given!r}")
        return [float(value) for value in given]


def _default_folder(name: str) -> Path:
    """A name that is not already a plain one gets a hash, so that no two names share a folder."""
    readable = slug(name)[:MAX_READABLE_CHARACTERS]
    return cache_folder() / "variants" / (name if name and name == readable else f"{readable}_{digest(name)}")


def _released_folders(name: str) -> list[Path]:
    """Where the first release put this name's records, among those of names that look alike."""
    folder_name = slug(name) or FAMILY
    return [cache_folder() / "variants" / folder_name] if len(folder_name) <= MAX_FILE_NAME_BYTES else []
