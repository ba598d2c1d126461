"""Refuses what our autograd functions cannot do, where torch would ask the user to rewrite them."""

import torch

from twofold.ops.checks import refuse_tangents


def refuse_transforms(**tensors: torch.Tensor) -> None:
    if torch.compiler.is_compiling():
        return
    if torch._C._are_functorch_transforms_active():
        raise RuntimeError(
            "twofold's FP8 layers do not work under torch.func's transforms, such as grad, jvp and "
            "vmap: use torch.autograd, or leave such layers in float with skip="
        )
    refuse_tangents("FP8 layer", tensors)
