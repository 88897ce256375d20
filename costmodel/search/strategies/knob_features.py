"""Features of programs of which only the knobs are known."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from costmodel.kernels.schedule import Schedule

# How much each kind of feature is expected to matter, before anything is measured.
SIZE_WEIGHT = 1.0  # the logarithm of a knob
VALUE_WEIGHT = 0.5  # an indicator for each of its values
POWER_OF_TWO_WEIGHT = 0.5
PRODUCT_WEIGHT = 0.15  # of two knobs, as the threads in a block or the values in a tile are
HINT_WEIGHT = 2.0

MAX_INDICATED_NUMBERS = 32  # a numeric knob with more values gets no indicators
MAX_INDICATORS = 256  # further words share them
MAX_MULTIPLIED_KNOBS = 8
MIN_SPREAD = 1e-6  # a feature with a smaller standard deviation counts as constant

Hints = Mapping[str, np.ndarray]  # more that is known of each program, such as its grid or its problem's sizes


class FeatureGroup(NamedTuple):
    """Columns whose relevance is learned together."""

    weight: float
    columns: np.ndarray


def feature_groups(schedules: Sequence[Schedule], hints: Hints) -> list[FeatureGroup]:
    """At least one group, with a row for each schedule."""
    table = pd.DataFrame([dict(schedule.knobs) for schedule in schedules])
    groups: list[FeatureGroup] = []
    factors = []
    for _, column in table.items():
        groups += _knob_groups(column)
        if _is_numeric(column) and column.fillna(0).min() >= 1 and column.nunique() > 2:
            factors.append(column.to_numpy(float))
    groups += _knob_groups(pd.Series([schedule.family for schedule in schedules]))
    for first, second in itertools.combinations(factors[:MAX_MULTIPLIED_KNOBS], 2):
        log_product = np.log2(first * second)
        if log_product.std() > MIN_SPREAD:
            groups.append(FeatureGroup(PRODUCT_WEIGHT, _standardised(log_product)))
    groups += [FeatureGroup(HINT_WEIGHT, _standardised(hint)) for hint in hints.values() if hint.std() > MIN_SPREAD]
    return groups or [FeatureGroup(SIZE_WEIGHT, np.zeros((len(schedules), 1)))]


def _knob_groups(column: pd.Series) -> Iterator[FeatureGroup]:
    codes, distinct = pd.factorize(column, use_na_sentinel=False)
    if len(distinct) == 1:
        return
    if _is_numeric(column):
        values = column.fillna(0).to_numpy(float)
        shift = 1 if np.abs(values).min() < 1 else 0  # keeps every logarithm at 0 or above
        yield FeatureGroup(SIZE_WEIGHT, _standardised(np.sign(values) * np.log2(np.abs(values) + shift)))
        mantissas, _ = np.frexp(values)
        is_power_of_two = mantissas <= 0.5
        if is_power_of_two.std():
            yield FeatureGroup(POWER_OF_TWO_WEIGHT, _standardised(is_power_of_two))
        if not 2 < len(distinct) <= MAX_INDICATED_NUMBERS:  # its size already tells two values apart
            return
    indicators = codes[:, None] % MAX_INDICATORS == np.arange(min(len(distinct), MAX_INDICATORS))
    yield FeatureGroup(VALUE_WEIGHT, indicators.astype(float))


def _is_numeric(column: pd.Series) -> bool:
    return column.dtype.kind in "iuf"


def _standardised(values: np.ndarray) -> np.ndarray:
    """As one column, in which two random rows lie about 1 apart."""
    return ((values - values.mean()) / (values.std() + 1e-12) / np.sqrt(2))[:, None]
