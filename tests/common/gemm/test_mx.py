"""MXFP8's scale layout, and how `scaled_mm` tells such scales from others."""

import pytest
import torch

from tests.support import MX, label, operands, to_blocked, torchs_own
from twofold import dequantize, scaled_mm
from twofold.common.arith import ceil_div
from twofold.common.dtypes import E4M3, E8M0
from twofold.common.gemm import mx
from twofold.common.gemm.problem import Problem, Variant
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.ops.gemm.dense import Arguments, describe

every_shape = pytest.mark.parametrize("shape", [(1, 16), (128, 128), (300, 1040)], ids=label)


def numbered(rows, k):
    return torch.arange(1, rows * ceil_div(k, 32) + 1).view(rows, -1)


@every_shape
def test_the_tests_layout_is_torchs_own(shape):
    theirs = torchs_own("to_blocked")
    assert torch.equal(to_blocked(numbered(*shape)), theirs(numbered(*shape)))


@every_shape
def test_offsets_follow_that_layout(shape):
    runs = numbered(*shape)
    row, run = torch.meshgrid(*map(torch.arange, runs.shape), indexing="ij")
    assert len(to_blocked(runs)) == mx.count(*shape)
    assert torch.equal(to_blocked(runs)[mx.offset(row, run, shape[1])], runs)


@every_shape
def test_dequantize_undoes_it(shape):
    exponents = torch.stack([numbered(*shape) % 23 + 120 + batch for batch in range(2)])
    scale = torch.stack([to_blocked(each) for each in exponents]).byte().view(E8M0)
    expected = (2.0 ** (exponents - 127)).repeat_interleave(32, -1)[..., : shape[1]]
    assert torch.equal(dequantize(torch.ones(2, *shape).to(E4M3), scale), expected)


def test_type_and_count_decide_whatever_the_shape():
    a, b, of_a, of_b = operands(200, 384, 512, "mx", device="cpu")
    for scales in ((of_a, of_b), (of_a.view(256, 16), of_b.view(-1, 32, 16))):
        assert describe(Arguments(a, b, *scales)).problem.variant == Variant(**MX)


def test_a_plain_matrix_of_scales_is_not_read_as_swizzled():
    a, b, of_a, of_b = operands(128, 256, 512, "mx", device="cpu")
    for scales in ((of_a.view(128, 16), of_b), (of_a, of_b.view(16, 256))):
        with pytest.raises(ValueError, match="two readings"):
            describe(Arguments(a, b, *scales))
    with pytest.raises(ValueError, match=r"two readings.*flatten"):
        dequantize(a, of_a.view(128, 16))


def test_coarser_e8m0_scales_are_not_mx():
    a, b, *scales = operands(128, 128, 512, ("1x128", "1x128"), device="cpu")
    a, scales[0] = a.expand(4, -1, -1), scales[0].expand(4, -1, -1)  # as many as one MX matrix has
    variant = describe(Arguments(a, b, *(each.to(E8M0) for each in scales))).problem.variant
    assert (variant.mx, variant.a.block_scaled) == (False, True)


def test_batches_keep_their_own_scales():
    a, b, of_a, of_b = operands(200, 384, 512, "mx", device="cpu")
    p = describe(Arguments(a.repeat(3, 1, 1), b, of_a.repeat(3, 1), of_b)).problem
    assert (p.m, p.batches, p.scale_a.batch, p.scale_b.batch) == (200, 3, len(of_a), 0)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda a, b: (a, 1.0), "both scales as quantize"),
        (lambda a, b: (a.view(256, 16)[:200], b), "more finely.*4096 values"),
        (lambda a, b: (a, b.view(384, 16).t()), "scale_b holds MX scales.*contiguous"),
    ],
)
def test_misfits(change, words):
    a, b, *scales = operands(200, 384, 512, "mx", device="cpu")
    with pytest.raises(ValueError, match=words):
        scaled_mm(a, b, *change(*scales))


def test_the_hopper_kernel_refuses():
    with pytest.raises(ValueError, match="MXFP8 scales need a Blackwell GPU"):
        HopperGemm().compile(90, Problem.packed(128, 128, 128, 1, Variant(**MX)))


@pytest.mark.L1
def test_scaled_mm_refuses_on_a_hopper():
    with pytest.raises(ValueError, match=r"MXFP8 scales need a Blackwell GPU.*not sm_90"):
        scaled_mm(*operands(200, 384, 512, "mx"))
