import itertools

import numpy as np
import pytest

from costmodel.kernels.schedule import Schedule
from costmodel.search.strategies.advised import AdvisedSearch
from costmodel.search.strategies.knobs import KnobSearch

SPACE = [Schedule.of("kernel", x=x, y=y, z=z) for x, y, z in itertools.product(range(1, 13), range(1, 13), range(1, 5))]
TIMES_US = np.array([1 + ((each["x"] - 9) ** 2 + (each["y"] - 4) ** 2) / 8 + each["z"] / 4 for each in SPACE])
# Right for most programs, but the fastest look slow.
MISLEADING_US = np.where(np.quantile(TIMES_US, 0.15) > TIMES_US, 30, TIMES_US)


def best_share(search, trials):
    found_us = []
    while len(found_us) < trials:
        batch = search.ask(4)
        times_us = [float(TIMES_US[SPACE.index(schedule)]) for schedule in batch]
        search.tell(batch, times_us)
        found_us += times_us
    return TIMES_US.min() / min(found_us)


def test_right_advice_is_followed():
    assert best_share(AdvisedSearch(SPACE, np.random.default_rng(0), [TIMES_US]), 4) == 1


@pytest.mark.parametrize("seed", range(3))
def test_advice_that_hides_the_best_programs_is_dropped(seed):
    assert best_share(KnobSearch(SPACE, np.random.default_rng(seed), predictions_us=[MISLEADING_US]), 32) < 0.7
    assert best_share(AdvisedSearch(SPACE, np.random.default_rng(seed), [MISLEADING_US]), 32) > 0.9


def test_no_program_is_given_twice_while_answers_are_outstanding():
    search = AdvisedSearch(SPACE[:40], np.random.default_rng(0), [TIMES_US[:40]])
    given = search.ask(20)
    search.tell(given[:10], [None] * 10)
    given += search.ask(40)
    assert len(given) == len(set(given)) == 40
