"""A dataset's programs for a training loop of the user's own, as a PyTorch or PyTorch Geometric dataset."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any, Self

import numpy as np
import torch
from torch.utils import data

from collectors.errors import DatasetError
from costmodel.data.groups import MAX_ROWS, Group, load_groups
from costmodel.data.reading import Dataset
from costmodel.models.errors import require_counts
from costmodel.models.experiments import training_groups
from costmodel.models.features import Lowered, feature_vocabulary
from costmodel.models.module_inputs import ModuleInputs, encoder_class_for
from costmodel.models.network import batch_of
from costmodel.models.neural import CALIBRATION_PROGRAMS
from costmodel.models.structure import FIRST_KIND, concatenate

SPECIAL_KINDS = ["padding", "unknown"]


class ProgramDataset(data.Dataset[Any]):
    """Labelled programs as tensors. An item is a dict, with the entries that docs/research.md lists.

    Args:
        groups: The measurements, as `CostModel.fit` gets them. `split` reads them from a dataset.
        like: Another dataset, whose features, kinds and scaling this one takes, as a test set does.

    Attributes:
        groups: As given. An item's `group` is its position here.
        feature_names: What each of an item's `features` is.
        kind_names: What each number among its `kinds` stands for.

    Example:
        train, test = costmodel.ProgramDataset.split("h100")
        for batch in train.loader(64):
            loss = my_ranking_loss(network(batch), batch["latency_us"])
    """

    reads = "tokens"

    def __init__(self, groups: Sequence[Group], like: "ProgramDataset | None" = None) -> None:
        if not groups:
            raise DatasetError("there are no usable measurements")
        self.groups = list(groups)
        encoder = encoder_class_for(self.reads)()
        lowered = [Lowered.of(group.task, group.device, group.schedules) for group in groups]
        self.feature_names: list[str] = like.feature_names if like else feature_vocabulary(lowered)
        self.kind_names: list[str] = like.kind_names if like else SPECIAL_KINDS + encoder.find_kinds(lowered)
        kinds = self.kind_names[FIRST_KIND:]
        self._arrays = concatenate(
            [{"features": each.features(self.feature_names), **encoder.arrays(each, kinds)} for each in lowered]
        )
        counts = [each.count for each in lowered]
        self._bounds = np.cumsum([0, *counts])
        self._labels: dict[str, np.ndarray] = {
            "latency_us": np.concatenate([group.latency_us for group in groups]).astype(np.float32),
            "estimate_us": np.concatenate([each.estimate_us() for each in lowered]).astype(np.float32),
            "group": np.repeat(np.arange(len(groups)), counts),
        }
        self._inputs: ModuleInputs = like._inputs if like else self._calibrated_inputs()

    @classmethod
    def split(
        cls,
        dataset: Dataset,
        test: Sequence[str] | str | None = None,
        *,
        cache: str | None = None,
        max_rows: int = MAX_ROWS,
    ) -> tuple[Self, Self | None]:
        """Returns the training set and the test set of `costmodel train`. The second is None if nothing is held out.

        Args:
            dataset: As `costmodel.read` takes it.
            test: Networks, tasks or devices to hold out. By default it is the usual test split.
            cache: cold, warm or unknown, if the dataset has several.
            max_rows: A larger side is sampled.
        """
        sides, groups = training_groups(dataset, [test] if isinstance(test, str) else test, cache, max_rows, seed=0)
        training = cls(groups)
        if not (sides.test or sides.test_devices):
            return training, None
        devices = sides.test_devices or None
        groups = load_groups(dataset, sides.test or None, devices=devices, cache=cache, max_rows=max_rows)
        return training, cls(groups, like=training)

    def __len__(self) -> int:
        return int(self._bounds[-1])

    def __getitem__(self, index: int) -> Any:
        row = range(len(self))[index]
        inputs = self._inputs(batch_of(self._arrays, slice(row, row + 1)))
        labels = {name: torch.as_tensor(column[row : row + 1]) for name, column in self._labels.items()}
        return self._item(inputs | labels)

    def loader(self, batch_size: int = 64, *, shuffle: bool = True, seed: int = 0) -> data.DataLoader[Any]:
        """Gives every program once in each pass. A batch is of one task on one device, so that it can be ranked."""
        return data.DataLoader(self, batch_sampler=TaskBatches(self._bounds, batch_size, shuffle, seed))

    def _item(self, batch_of_one: dict[str, Any]) -> Any:
        return {name: tensor[0] for name, tensor in batch_of_one.items()}

    def _calibrated_inputs(self) -> ModuleInputs:
        inputs = ModuleInputs(self.reads, len(self.feature_names), len(self.kind_names))
        sample = np.random.default_rng(0).permutation(len(self))[:CALIBRATION_PROGRAMS]
        inputs.calibrate(batch_of(self._arrays, sample))
        return inputs


class GraphDataset(ProgramDataset):
    """A `ProgramDataset` whose items are PyTorch Geometric's `Data`, and whose batches are its `Batch`.

    Example:
        train, test = costmodel.GraphDataset.split("h100")
        for graphs in train.loader(64):
            states = convolution(graphs.x, graphs.edge_index, graphs.edge_attr)
    """

    reads = "graph"

    def loader(self, batch_size: int = 64, *, shuffle: bool = True, seed: int = 0) -> data.DataLoader[Any]:
        from torch_geometric.loader import DataLoader

        return DataLoader(self, batch_sampler=TaskBatches(self._bounds, batch_size, shuffle, seed))

    def _item(self, batch_of_one: dict[str, Any]) -> Any:
        graph = batch_of_one.pop("graph")
        del graph.batch
        return graph.update(batch_of_one)


class TaskBatches(data.Sampler[list[int]]):
    """Each pass has an order of its own."""

    def __init__(self, bounds: np.ndarray, batch_size: int, shuffle: bool, seed: int) -> None:
        require_counts(batch_size=batch_size)
        self._bounds = bounds
        self._batch_size = batch_size
        self._random = np.random.default_rng(seed) if shuffle else None

    def __len__(self) -> int:
        return int(np.ceil(np.diff(self._bounds) / self._batch_size).sum())

    def __iter__(self) -> Iterator[list[int]]:
        batches = []
        for start, end in itertools.pairwise(self._bounds):
            rows = (start + self._order(end - start)).tolist()
            batches += [rows[first : first + self._batch_size] for first in range(0, len(rows), self._batch_size)]
        return (batches[position] for position in self._order(len(batches)))

    def _order(self, count: int) -> np.ndarray:
        return self._random.permutation(count) if self._random else np.arange(count)
