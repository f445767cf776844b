"""SOAP: Adam in the eigenbasis of each matrix's gradients, which gets more from few steps."""

from collections.abc import Iterable

import torch
from torch import Tensor

WIDEST = 1200  # a longer side costs more to rotate than that gains
REFRESH = 25  # steps between eigendecompositions
MOMENTUM, MEMORY, DECAY = 0.9, 0.97, 0.05


class Soap:
    def __init__(self, weights: Iterable[Tensor]) -> None:
        self._steps = 0
        self._states = [_State(weight) for weight in weights if weight.requires_grad]

    @torch.no_grad()
    def step(self, rate: float) -> None:
        self._steps += 1
        for state in self._states:
            state.step(rate, self._steps)


class _State:
    def __init__(self, weight: Tensor) -> None:
        self.weight = weight
        self.mean, self.square = torch.zeros_like(weight), torch.zeros_like(weight)
        sides = [s for s, size in enumerate(weight.shape) if weight.ndim == 2 and size <= WIDEST]
        self.grams = {side: torch.zeros(weight.shape[side], weight.shape[side]) for side in sides}
        self.bases: dict[int, Tensor] = {}

    def rotate(self, x: Tensor, back: bool = False) -> Tensor:
        for side, basis in self.bases.items():
            basis = basis.T if back else basis
            x = x @ basis if side else basis.T @ x
        return x

    def step(self, rate: float, count: int) -> None:
        gradient, self.weight.grad = self.weight.grad, None
        if count < 10 or count % 3 == 0:
            for side, gram in self.grams.items():
                gram.lerp_(gradient.T @ gradient if side else gradient @ gradient.T, 0.1)
        if self.grams and (count in (1, 4, 10) or count % REFRESH == 0):
            mean = self.rotate(self.mean, back=True)
            self.bases = {side: torch.linalg.eigh(gram)[1] for side, gram in self.grams.items()}
            self.mean = self.rotate(mean)
        gradient = self.rotate(gradient)
        self.mean.lerp_(gradient, 1 - MOMENTUM)
        self.square.lerp_(gradient.square(), 1 - MEMORY)
        spread = (self.square / (1 - MEMORY**count)).sqrt_().add_(1e-9)
        change = (self.mean / (1 - MOMENTUM**count) / spread).clamp_(-3, 3)
        if self.weight.ndim == 2:
            self.weight.mul_(1 - rate * DECAY)
        self.weight.sub_(self.rotate(change, back=True), alpha=rate)
