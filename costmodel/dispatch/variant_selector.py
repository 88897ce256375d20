"""Learns to choose a variant from features of the input and of the device, in the style of Nitro."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from costmodel.dispatch.forest import Forest

MAX_DEVICE_FEATURES = 3
MIN_FEATURE_GAIN = 0.01  # that a device feature must bring, in mean speed


@dataclass(frozen=True)
class Observations:
    """What was measured on one device."""

    device: Mapping[str, float]  # its features
    inputs: np.ndarray  # a row of features for each input
    speeds: np.ndarray  # for each input and variant, the best time over the variant's; NaN where it could not run


class VariantSelector:
    """One model for all devices. It reads a device feature only if that helps on devices left out in turn.

    `offered` names the features that are known of the device that it will be asked about.
    """

    def __init__(self, observed: Sequence[Observations], offered: Sequence[str] | None = None) -> None:
        known = set(offered or observed[0].device).intersection(*(seen.device for seen in observed))
        varying = [name for name in sorted(known) if len({seen.device[name] for seen in observed}) > 1]
        self.device_features = _select_features(observed, varying)
        self.forest = _fit(observed, self.device_features)

    def device_row(self, device: Mapping[str, float]) -> tuple[float, ...]:
        """What follows an input's features in the row that the forest takes."""
        return _device_row(device, self.device_features)


def _select_features(observed: Sequence[Observations], names: Sequence[str]) -> list[str]:
    """Greedy forward selection."""
    if not names:
        return []
    if len(observed) == 2:  # one device left out leaves nothing to compare, and any feature tells the two apart
        first, second = observed
        return [max(names, key=lambda name: abs(np.log(first.device[name] / second.device[name])))]
    selected: list[str] = []
    best_score = _left_out_score(observed, selected)
    for _ in range(min(MAX_DEVICE_FEATURES, len(names))):
        score, name = max((_left_out_score(observed, [*selected, name]), name) for name in names)
        if score <= best_score + MIN_FEATURE_GAIN:
            break
        best_score = score
        selected.append(name)
    return selected


def _left_out_score(observed: Sequence[Observations], names: Sequence[str]) -> float:
    """The mean speed of the chosen variants on each device, by a forest that was fitted to the other devices."""
    speeds = []
    for left_out in observed:
        forest = _fit([seen for seen in observed if seen is not left_out], names)
        device = _device_row(left_out.device, names)
        for row, measured in zip(left_out.inputs, left_out.speeds, strict=True):
            in_ranked_order = measured[forest.ranking([*row, *device])]
            speeds.append(in_ranked_order[~np.isnan(in_ranked_order)][0])
    return float(np.mean(speeds))


def _fit(observed: Sequence[Observations], names: Sequence[str]) -> Forest:
    rows = [[*row, *_device_row(seen.device, names)] for seen in observed for row in seen.inputs]
    return Forest(np.array(rows, float), np.concatenate([seen.speeds for seen in observed]))


def _device_row(device: Mapping[str, float], names: Sequence[str]) -> tuple[float, ...]:
    return tuple(float(np.log(device[name])) for name in names)
