"""Epilogue ops as a user writes them."""

import torch

from twofold.common.gemm.epilogue_ops import EpilogueOp


class ScaleAndShift(EpilogueOp):
    def __call__(self, acc, scale, shift):
        return acc * scale + shift

    reference = __call__


class Statistics(EpilogueOp):
    """It has an output of each width, and each kind of row reduction."""

    outputs = {"before": torch.bfloat16, "halved": torch.float32}
    row_reductions = {"total": "sum", "least": "max", "lse": "logsumexp"}

    def __call__(self, acc, shift):
        named = {"halved": acc * 0.5, "before": acc, "total": acc, "least": -acc - 9, "lse": acc}
        return acc + shift, named

    reference = __call__
