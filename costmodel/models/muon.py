"""Muon for matrices and Adam for the rest, with Moses's lottery-ticket mask on the updates."""

import torch
from torch import Tensor, nn

MOMENTUM, SECOND_MOMENT = 0.95, 0.98
ADAM_SHARE = 0.3  # of the learning rate
WEIGHT_DECAY = 0.05
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 3


class Optimiser:
    """PyTorch's Muon takes no stack of matrices, and works in bfloat16, which most CPUs only emulate."""

    def __init__(self, network: nn.Module) -> None:
        self._weights: dict[str, Tensor] = dict(network.named_parameters())
        self._masks: dict[str, Tensor] = {}
        self.state = {
            f"{moment}.{name}": torch.zeros_like(weight)
            for name, weight in self._weights.items()
            for moment in ("first", "second")
        }

    @torch.no_grad()
    def choose_tickets(self, share: float) -> None:
        """From now on only this share of the weights, those with the largest |weight x gradient|, takes steps."""
        scores = {name: (w * w.grad).abs() for name, w in self._weights.items() if w.grad is not None}
        every = torch.cat([score.flatten() for score in scores.values()])
        least = every.kthvalue(min(len(every), 1 + round((1 - share) * len(every)))).values
        # A weight that is exactly 0 is new to this model, and could never win a ticket.
        self._masks = {name: (score >= least) | (self._weights[name] == 0) for name, score in scores.items()}

    @torch.no_grad()
    def step(self, number: int, rate: float, decay: float = 0.0) -> None:
        """`number` counts from 1. `decay` is the share that a weight without a ticket loses."""
        for name, weight in self._weights.items():
            if weight.grad is None:
                continue
            first = self.state[f"first.{name}"].lerp_(weight.grad, 1 - MOMENTUM)
            if name.endswith("weight") and weight.ndim > 1 and min(weight.shape[-2:]) > 1:
                update = _orthogonalised(weight.grad.lerp(first, MOMENTUM)).add_(weight, alpha=WEIGHT_DECAY).mul_(rate)
            else:
                second = self.state[f"second.{name}"].lerp_(weight.grad.square(), 1 - SECOND_MOMENT)
                unbiased = (1 - SECOND_MOMENT**number) ** 0.5 / (1 - MOMENTUM**number)
                update = (first / second.sqrt().add_(1e-8)).mul_(ADAM_SHARE * rate * unbiased)
            weight -= torch.where(self._masks[name], update, decay * weight) if self._masks else update


def _orthogonalised(matrices: Tensor) -> Tensor:
    """Pushes the singular values toward 1."""
    (a, b, c), tall = NEWTON_SCHULZ, matrices.shape[-2] > matrices.shape[-1]
    stack = matrices.reshape(-1, *matrices.shape[-2:])
    stack = stack.mT if tall else stack
    stack = stack / (stack.norm(dim=(1, 2), keepdim=True) + 1e-12)
    for _ in range(ITERATIONS):
        gram = stack @ stack.mT
        stack = torch.baddbmm(stack, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), stack, beta=a)
    return (stack.mT if tall else stack).reshape(matrices.shape)
