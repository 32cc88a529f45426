"""Muon for the inner convolutions and AdamW for the rest, with all state on the device so that a graph can hold it."""

import math
from collections import defaultdict

import torch

_MOMENTUM = 0.9
# Strong, to keep the residual stream far inside fp16's range.
_WEIGHT_DECAY = 0.2
# A matrix with fewer channels than this on either side, such as one that reads or writes RGB, is left to AdamW.
_FEWEST_CHANNELS = 8


def _orthogonalised(matrices: torch.Tensor) -> torch.Tensor:
    """Moves every singular value near 1, by Muon's Newton-Schulz iteration (Jordan et al., 2024)."""
    x = matrices / (torch.linalg.matrix_norm(matrices, keepdim=True) + 1e-12)
    for _ in range(5):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimiser:
    def __init__(self, network: torch.nn.Module) -> None:
        self._parameters: list[torch.Tensor] = list(network.parameters())
        device = self._parameters[0].device
        self.learning_rate = torch.zeros((), device=device)
        # Weights of one shape are updated together, which takes far fewer launches.
        by_shape, others = defaultdict(list), []
        for weight in self._parameters:
            if weight.ndim > 2 and min(weight.shape[:2]) >= _FEWEST_CHANNELS:
                by_shape[weight.shape].append(weight)
            else:
                others.append(weight)
        self._groups = [(weights, torch.zeros_like(torch.stack(weights))) for weights in by_shape.values()]
        on_gpu = device.type == "cuda"
        self._adam = torch.optim.AdamW(
            others, self.learning_rate, betas=(0.9, 0.99), weight_decay=0, fused=on_gpu, capturable=on_gpu
        )

    def descend(self, loss: torch.Tensor) -> None:
        for weight in self._parameters:
            weight.grad = None
        loss.backward()
        torch.nn.utils.clip_grad_norm_(self._parameters, 1.0)
        self._adam.step()
        with torch.no_grad():
            for weights, momentum in self._groups:
                self._muon_step(weights, momentum)

    def _muon_step(self, weights: list[torch.Tensor], momentum: torch.Tensor) -> None:
        gradients = torch.stack([weight.grad for weight in weights if weight.grad is not None])
        momentum.lerp_(gradients, 1 - _MOMENTUM)
        direction = _orthogonalised(gradients.lerp(momentum, _MOMENTUM).flatten(2))
        # Scaled to the size of a usual Adam step, so that one learning rate serves both.
        update = 0.2 * math.sqrt(max(direction.shape[1:])) * direction.reshape(momentum.shape)
        update = self.learning_rate * (update + _WEIGHT_DECAY * torch.stack(weights))
        torch._foreach_sub_(weights, update.unbind())

    def forget(self) -> None:
        """In place, since captured graphs point at this state."""
        for _, momentum in self._groups:
            momentum.zero_()
        for state in self._adam.state.values():
            for tensor in state.values():
                tensor.zero_()
