"""Random search: the baseline."""

import numpy as np

from costmodel.search.strategies.listed import ListedSearch


class RandomSearch(ListedSearch):
    def _choose(self, untried: np.ndarray, count: int) -> np.ndarray:
        return untried[:count]
