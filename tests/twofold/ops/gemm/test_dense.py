import pytest
import torch

import twofold
from tests.support import operands
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.ops.gemm.dense import Arguments, describe

A, B, _, _ = operands(8, 32, 64, device="cpu")


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"a": A.float()}, TypeError, "a must be one of"),
        ({"b": [[1.0]]}, TypeError, "b must be a torch.Tensor"),
        ({"a": A[0]}, ValueError, r"a must be \(M, K\)"),
        ({"b": B[None]}, ValueError, "batch dimension on a or on both"),
        ({"b": B.t()}, ValueError, r"agree on K, so a weight needs \.t\(\)"),
        ({"a": A.expand(3, 8, 64), "b": B.expand(2, 64, 32)}, ValueError, "b's batch"),
        ({"scale_a": None}, TypeError, "scale_a must be a tensor or a float"),
        ({"scale_b": torch.ones(1, dtype=torch.int32)}, TypeError, "scale_b must be one of"),
        ({"scale_b": torch.ones(32, 1)}, ValueError, "scale_b of shape"),
        ({"bias": torch.ones(8)}, ValueError, "bias must have N=32"),
        ({"bias": torch.ones(32, dtype=torch.int8)}, TypeError, "bias must be one of"),
        ({"scale_result": torch.ones(2)}, ValueError, "scale_result must be one number"),
        ({"out_dtype": torch.float64}, TypeError, "out_dtype must be one of"),
        ({"out": torch.ones(8, 31)}, ValueError, r"out must have shape \(8, 32\)"),
        ({"out": torch.ones(8, 32), "out_dtype": torch.float16}, TypeError, "but out_dtype is"),
        ({"out": torch.ones(32).expand(8, 32)}, ValueError, "out overlaps itself"),
        ({"accumulate": True}, ValueError, "needs out"),
        ({"promotion_interval": 6}, ValueError, "promotion_interval must be a positive multiple"),
        ({"promotion_interval": [4]}, TypeError, "promotion_interval must be an int"),
        ({"promotion_interval": 4.0}, TypeError, "promotion_interval must be an int"),
        ({"a": A[:1].expand(2**31, 64)}, ValueError, "too large"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments_are_named_before_a_gpu_is_asked_for(change, error, words):
    with pytest.raises(error, match=words):
        twofold.scaled_mm(**{"a": A, "b": B, "scale_a": 1.0, "scale_b": 1.0} | change)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("mnk", [(1, 576, 576), (3, 2112, 7168), (5, 8, 16)])
def test_k_major_operands_need_no_copy(mnk, recipe):
    call = describe(Arguments(*operands(*mnk, recipe, device="cpu")))
    assert not (call.copy_a or call.copy_b or call.copy_out)


def test_block_scales_always_promote_every_block():
    block = operands(8, 256, 256, "block", device="cpu")
    for options in ({"use_fast_accum": True}, {"promotion_interval": 16}):
        assert describe(Arguments(*block, **options)).problem.variant.interval == 4


def test_batches_that_share_b_become_rows():
    a = torch.empty(6, 5, 64, dtype=E4M3)
    problem = describe(Arguments(a, B, torch.ones(6, 5, 1), 1.0)).problem
    assert (problem.batches, problem.m) == (1, 30)
    assert describe(Arguments(a[:, :4], B, 1.0, 1.0)).problem.batches == 6
