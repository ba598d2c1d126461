"""Training in FP8: float parameters, and all three GEMMs of each layer on our kernels."""

from twofold.training.conversion import convert_for_training

__all__ = ["convert_for_training"]
