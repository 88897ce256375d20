"""Searches that train a copy of the neural model on their own measurements: Moses, and plain fine-tuning."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from collectors.device import Device
from costmodel.data.groups import Group
from costmodel.kernels.schedule import Schedule
from costmodel.models.interface import CostModel, Run
from costmodel.models.trainer import optimise
from costmodel.models.transfer import Transfer, recentre, require_neural
from costmodel.search.strategies.interface import Latencies
from costmodel.search.strategies.listed import ListedSearch, lowest_first
from costmodel.tasks.operators import Task

TRAINING_STEPS = 8  # after each batch
RERANKED = 512  # the model's favourites, which it ranks again after each batch

# Moses's controller. Its constants are unpublished, so these are our own.
MEASURED_SHARE = 0.75  # of the trials
BATCHES = 4
MAX_SETTLED_VARIATION = 0.02  # the coefficient of variation of the batches' predicted throughputs


class OnlineTrainingSearch(ListedSearch):
    """Follows the ranking of a model that it trains after each batch, by the `method` moses or finetune.

    Fine-tuning measures every trial. Moses measures only a share, and stops sooner once the batches' predicted
    throughput has settled. The model alone then ranks the rest, and its first pick is measured too, since no kernel is
    returned unchecked.
    """

    def __init__(
        self,
        model: CostModel,
        task: Task,
        device: Device,
        candidates: Sequence[Schedule],
        random: np.random.Generator,
        method: str,
        trials: int,
    ) -> None:
        model = require_neural(model)
        predicted_us = model.predict(task, device, candidates)
        favourites = np.argsort(predicted_us, kind="stable")[: max(RERANKED, trials)]
        super().__init__([candidates[index] for index in favourites], random)
        self._log_predicted = np.log(predicted_us[favourites])
        # Its labels are never read: it only shows the model what there is to rank.
        self._group = Group(task, device, (), self._candidates, predicted_us[favourites])
        self._model, self._encoded = model.widened([self._group], Run())
        self._transfer = Transfer(method=method)
        self._batch_size = max(1, math.ceil(MEASURED_SHARE * trials / BATCHES))
        self._trained_on = 0  # measurements
        self._max_trials: int | None = None  # set once Moses has settled

    def ask(self, count: int) -> list[Schedule]:
        if self._max_trials is None:
            return super().ask(min(count, self._batch_size - self._given_count % self._batch_size))
        all_failed = np.isnan(list(self._measured_us.values())).all()
        return super().ask(1) if self._given_count < self._max_trials or all_failed else []

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        super().tell(schedules, latencies_us)
        if self._max_trials is not None or len(self._measured_us) < self._trained_on + self._batch_size:
            return
        self._trained_on = len(self._measured_us)
        self._train()
        if self._transfer.method == "moses" and self._has_settled():
            self._max_trials = self._given_count + 1

    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        return lowest_first(untried, self._log_predicted)[:count]

    def _train(self) -> None:
        tried, latencies_us = self._observations()
        worked = ~np.isnan(latencies_us)
        if not worked.any():
            return
        network = self._model.network
        seed = int(self._random.integers(2**31))
        examples = self._model.examples([replace(self._group.only(tried[worked]), latency_us=latencies_us[worked])])
        recentre(network, examples)
        optimise(network, examples, self._transfer.recipe(1, TRAINING_STEPS), Run(seed))
        self._log_predicted = self._encoded.log_estimate + network.infer(self._encoded.arrays).mean(0)

    def _has_settled(self) -> bool:
        batches = len(self._measured_us) // self._batch_size
        if batches >= BATCHES:
            return True
        measured = list(self._measured_us)[: batches * self._batch_size]
        throughputs = np.exp(-self._log_predicted[measured]).reshape(batches, -1).mean(1)
        return batches > 1 and throughputs.std() < MAX_SETTLED_VARIATION * throughputs.mean()
