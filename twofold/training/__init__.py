"""Training in FP8: float parameters, and all three GEMMs of each layer on our kernels."""

from twofold.training.conversion import convert_for_training
from twofold.training.cross_entropy import linear_cross_entropy

__all__ = ["convert_for_training", "linear_cross_entropy"]
