"""Epilogue ops as a user writes them."""

from twofold.common.gemm.epilogue_ops import EpilogueOp


class ScaleAndShift(EpilogueOp):
    def __call__(self, acc, scale, shift):
        return acc * scale + shift

    reference = __call__
