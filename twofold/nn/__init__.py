"""FP8 layers for inference."""

from twofold.nn.linear import Linear

__all__ = ["Linear"]
