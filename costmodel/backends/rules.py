"""Rules that drop schedules from the constrained space. These hold on every kind of device."""

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    import pandas as pd

# How many times worse than the best schedule of its space a schedule may be.
MAX_PADDING_RATIO = 4  # in the share of its tiles that is not padding
MAX_IDLE_RATIO = 3  # in the share of the device that it keeps busy
MAX_ROOFLINE_RATIO = 1.6  # in the analytic estimate of its time


class Rule(NamedTuple):
    """A reason to drop schedules. The user is shown the name and the reason of the first rule that each breaks."""

    name: str
    reason: str
    breaks: Callable[["pd.DataFrame"], "pd.Series"]  # of a table that has a row of plan facts for each schedule


PADDING = Rule(
    "padding",
    "its tiles hold four times the padding that others need",
    lambda plans: plans.fill < plans.fill.max() / MAX_PADDING_RATIO,
)
WAVE_FILL = Rule(
    "wave fill",
    "it leaves most of the device idle, as others do not",
    lambda plans: plans.unit_fill < plans.unit_fill.max() / MAX_IDLE_RATIO,
)
ROOFLINE = Rule(
    "roofline",
    "its bound on time is far above the lowest",
    lambda plans: plans.time_us > MAX_ROOFLINE_RATIO * plans.time_us.min(),
)
