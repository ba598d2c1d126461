"""Lets `convert_for_training` take torchtitan's linear layers.

Their `forward` holds collectives and regions to recompute, and leaves the product to `_linear`. So
that is the method to replace, as torchtitan's own converters do.
"""

import torch
from torchtitan.models.common.linear.linear import Linear

from twofold.training.linear import linear
from twofold.training.modules import LINEAR_MIXINS, Fp8Linear

Tensor = torch.Tensor


class Fp8TitanLinear(Fp8Linear):
    def forward(self, input: Tensor) -> Tensor:
        y: Tensor = self.float_class.forward(self, input)
        return y

    def _linear(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        """The weight may stack several projections, such as gate and up."""
        bias = None if bias is None else bias.flatten()
        return linear(input, weight.flatten(0, -2), bias, self._options(input))


LINEAR_MIXINS[Linear._linear] = Fp8TitanLinear
