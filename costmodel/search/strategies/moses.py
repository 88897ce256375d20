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
from costmodel.search.strategies.ranked import RankedSearch
from costmodel.tasks.operators import Task

STEPS = 8  # after each batch
RERANKED = 512
# Moses's controller, whose constants are unpublished.
MEASURED_SHARE, BATCHES, STEADY_VARIATION = 0.75, 4, 0.02


class AdaptingSearch(RankedSearch):
    """Moses measures a share of the trials, in batches, and stops once their predicted throughput has settled.

    The model alone then ranks the rest, and only its first pick is measured, since no kernel is returned unchecked.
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
        best = np.argsort(predicted_us, kind="stable")[: max(RERANKED, trials)]
        super().__init__([candidates[at] for at in best], predicted_us[best], random)
        # Its labels are never read: it only shows the model what there is to rank.
        self._space = Group(task, device, (), self._candidates, predicted_us[best])
        self._model, self._encoded = model.widened([self._space], Run())
        self._transfer, self._batch = Transfer(method=method), max(1, math.ceil(MEASURED_SHARE * trials / BATCHES))
        self._trained_on, self._last_pick = 0, math.inf

    def ask(self, count: int) -> list[Schedule]:
        given = int((~self._untried).sum())
        if self._last_pick < math.inf:
            return super().ask(1) if given < self._last_pick or np.isnan([*self._measured.values()]).all() else []
        return super().ask(min(count, self._batch - given % self._batch))

    def tell(self, schedules: Sequence[Schedule], latencies_us: Latencies) -> None:
        super().tell(schedules, latencies_us)
        if len(self._measured) < self._trained_on + self._batch or self._last_pick < math.inf:
            return
        self._trained_on = len(self._measured)
        tried, latencies = self._remembered()
        if (sound := ~np.isnan(latencies)).any():
            self._learn(tried[sound], latencies[sound])
        whole = self._trained_on // self._batch
        throughputs = np.exp(-self._prior[list(self._measured)[: whole * self._batch]]).reshape(whole, -1).mean(1)
        settled = whole >= BATCHES or (whole > 1 and throughputs.std() < STEADY_VARIATION * throughputs.mean())
        if self._transfer.method == "moses" and settled:
            self._last_pick = int((~self._untried).sum()) + 1

    def _learn(self, tried: np.ndarray, latencies: np.ndarray) -> None:
        network, seed = self._model.network, int(self._random.integers(2**31))
        examples = self._model.examples([replace(self._space.only(tried), latency_us=latencies)])
        recentre(network, examples)
        optimise(network, examples, self._transfer.recipe(1, STEPS), Run(seed))
        self._prior = self._encoded.log_estimate + network.infer(self._encoded.arrays).mean(0)
