"""What a network can minimise. Times are logarithms, each list lies along the last axis, and only `counted` counts."""

from collections.abc import Callable

import torch
from torch import Tensor

TEMPERATURE = 0.1  # the difference in log time that a ranking loss takes for one unit of score
RANKING_WEIGHT = 0.1  # against 1 for the latency term
QUADRATIC_BELOW = 0.02  # the error in log time under which the latency term is quadratic, and not linear
MASKED_LOGIT = -1e4  # finite, since a list may be masked as a whole
MIN_IDEAL_GAIN = 1e-6


def latency_and_listwise_loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    """The listwise term is least where the predictions are right up to a constant, which the latency term fixes."""
    return RANKING_WEIGHT * listwise_loss(predicted, measured, counted) + latency_loss(predicted, measured, counted)


def latency_loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    errors = torch.nn.functional.smooth_l1_loss(predicted, measured, reduction="none", beta=QUADRATIC_BELOW)
    return (errors * counted).sum() / counted.sum().clamp(min=1)


def listwise_loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    """The KL divergence between softmaxes over each list, which looks mostly at the fast end."""
    wanted = torch.log_softmax(_scores(measured, counted), -1)
    given = torch.log_softmax(_scores(predicted, counted), -1)
    return (wanted.exp() * (wanted - given)).sum() / _list_count(counted)


def lambdarank_loss(predicted: Tensor, measured: Tensor, counted: Tensor) -> Tensor:
    """A logistic loss on each pair, weighted by how much swapping the two would change the list's NDCG.

    A program's relevance is its speed over that of its list's fastest.
    """
    fastest = torch.where(counted, measured, torch.inf).amin(-1, keepdim=True)
    gains = torch.where(counted, 2 ** (fastest - measured).exp() - 1, 0)
    scores = _scores(predicted, counted)
    ideal_gain = (gains * _discounts(gains)).sum(-1).clamp(min=MIN_IDEAL_GAIN)
    weights = _differences(gains).clamp(min=0) * _differences(_discounts(scores)).abs() / ideal_gain[..., None, None]
    pair_losses = torch.nn.functional.softplus(-_differences(scores))
    return (weights * counted[..., None, :] * pair_losses).sum() / _list_count(counted)


LOSSES: dict[str, Callable[[Tensor, Tensor, Tensor], Tensor]] = {
    "both": latency_and_listwise_loss,
    "latency": latency_loss,
    "listwise": listwise_loss,
    "lambdarank": lambdarank_loss,
}
RANKING_LOSSES = ("listwise", "lambdarank")  # these fix no scale, so what they train predicts no time


def _scores(log_times: Tensor, counted: Tensor) -> Tensor:
    return torch.where(counted, -log_times / TEMPERATURE, MASKED_LOGIT)


def _list_count(counted: Tensor) -> Tensor:
    return counted.any(-1).sum().clamp(min=1)


def _discounts(scores: Tensor) -> Tensor:
    places = scores.argsort(dim=-1, descending=True, stable=True).argsort(-1)
    return 1 / torch.log2(places + 2)


def _differences(values: Tensor) -> Tensor:
    return values[..., :, None] - values[..., None, :]
