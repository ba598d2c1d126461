"""The same random weights for the reference and a candidate, whatever the candidate calls them."""

from collections.abc import Iterable

import torch
from torch import Tensor, nn


@torch.no_grad()
def randomise(reference: nn.Module, seed: int, *others: nn.Module) -> None:
    """Draws the reference's parameters, and copies each to its counterparts in the others."""
    rng = torch.Generator().manual_seed(seed)
    groups = [
        [weight, *(x for other in others for x in _counterparts(other, name, weight))]
        for name, weight in reference.named_parameters()
    ]
    for group in groups:
        values = torch.randn(group[0].numel(), generator=rng, dtype=torch.float32, device="cpu")
        values = values.to(group[0].dtype)  # A counterpart may be kept in a wider type.
        for weight in group:
            weight.copy_(values.view(weight.shape))


def _counterparts(model: nn.Module, name: str, weight: Tensor) -> list[Tensor]:
    """The parameter of that name, or else whatever starts with the same values.

    KernelBench's check already demands those values, so a weight can be known by them.
    """
    parameters = dict(model.named_parameters())
    if name in parameters and parameters[name].numel() == weight.numel():
        return [parameters[name]]

    def alike(tensors: Iterable[object]) -> list[Tensor]:
        return [
            x
            for x in tensors
            if isinstance(x, Tensor) and torch.equal(x.flatten().to(weight), weight.flatten())
        ]

    attributes = [x for module in model.modules() for x in vars(module).values()]
    return alike(parameters.values()) or alike([*model.buffers(), *attributes])
