"""The optimiser: Muon for matrices and Adam for the rest, with Moses's lottery-ticket mask on the updates."""

import torch
from torch import Tensor, nn

MOMENTUM = 0.95  # of both Muon and Adam
SECOND_MOMENT_DECAY = 0.98  # Adam's beta 2
ADAM_EPSILON = 1e-8
ADAM_RATE_SHARE = 0.3  # of the learning rate
WEIGHT_DECAY = 0.05  # of the matrices
NEWTON_SCHULZ_COEFFICIENTS = (3.4445, -4.7750, 2.0315)  # Muon's usual ones
NEWTON_SCHULZ_ITERATIONS = 3
NORM_EPSILON = 1e-12


class Muon:
    """Updates a network's weights from their gradients.

    PyTorch's own Muon takes no stack of matrices, and works in bfloat16, which most CPUs only emulate.
    """

    def __init__(self, network: nn.Module) -> None:
        self._weights: dict[str, Tensor] = dict(network.named_parameters())
        self._has_ticket: dict[str, Tensor] = {}  # empty while every weight takes steps
        self.moments: dict[str, Tensor] = {}
        for name, weight in self._weights.items():
            self.moments[f"first.{name}"] = torch.zeros_like(weight)
            self.moments[f"second.{name}"] = torch.zeros_like(weight)

    @torch.no_grad()
    def choose_tickets(self, share: float) -> None:
        """From now on only this share of the weights takes steps: those with the largest |weight x gradient|."""
        scores = {
            name: (weight * weight.grad).abs() for name, weight in self._weights.items() if weight.grad is not None
        }
        all_scores = torch.cat([score.flatten() for score in scores.values()])
        losers = min(len(all_scores) - 1, round((1 - share) * len(all_scores)))
        threshold = all_scores.kthvalue(losers + 1).values
        # A weight that is exactly 0 is new to this model, and could never win a ticket by its score.
        self._has_ticket = {name: (score >= threshold) | (self._weights[name] == 0) for name, score in scores.items()}

    @torch.no_grad()
    def step(self, number: int, rate: float, decay: float = 0.0) -> None:
        """Takes a step. `number` counts from 1, and `decay` is the share that a weight without a ticket loses."""
        for name, weight in self._weights.items():
            gradient = weight.grad
            if gradient is None:
                continue
            momentum = self.moments[f"first.{name}"].lerp_(gradient, 1 - MOMENTUM)
            if _is_matrix(name, weight):
                nesterov = gradient.lerp(momentum, MOMENTUM)
                update = _orthogonalised(nesterov).add_(weight, alpha=WEIGHT_DECAY).mul_(rate)
            else:
                second = self.moments[f"second.{name}"].lerp_(gradient.square(), 1 - SECOND_MOMENT_DECAY)
                bias_correction = (1 - SECOND_MOMENT_DECAY**number) ** 0.5 / (1 - MOMENTUM**number)
                update = (momentum / second.sqrt().add_(ADAM_EPSILON)).mul_(ADAM_RATE_SHARE * rate * bias_correction)
            if self._has_ticket:
                update = torch.where(self._has_ticket[name], update, decay * weight)
            weight -= update


def _is_matrix(name: str, weight: Tensor) -> bool:
    """Whether it is a linear layer's matrix, or a stack of them. Embedding tables and the head's column are not."""
    return name.endswith("weight") and weight.ndim > 1 and min(weight.shape[-2:]) > 1


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Pushes the singular values of each matrix toward 1, by Newton-Schulz iterations."""
    a, b, c = NEWTON_SCHULZ_COEFFICIENTS
    is_tall = matrices.shape[-2] > matrices.shape[-1]
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    if is_tall:  # so that the Gram matrix is the smaller one
        stack = stack.mT
    stack = stack / (stack.norm(dim=(1, 2), keepdim=True) + NORM_EPSILON)
    for _ in range(NEWTON_SCHULZ_ITERATIONS):
        gram = stack @ stack.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        stack = torch.baddbmm(stack, polynomial, stack, beta=a)
    if is_tall:
        stack = stack.mT
    return stack.reshape(matrices.shape)
