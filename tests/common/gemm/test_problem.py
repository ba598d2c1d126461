import pytest
import torch

from tests.support import BLOCK, MX
from twofold.common.dtypes import E4M3
from twofold.common.formats import Bf16x3, Format
from twofold.common.gemm.problem import GemmType, Variant

BF16, FP32 = Format(torch.bfloat16), Format(torch.float32)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ((torch.float4_e2m1fn_x2, "row"), "no kernel reads or writes torch.float4"),
        ((torch.bfloat16, "row"), "only FP8 has scales"),
        ((E4M3, "1x64"), "granularity must be one of \\('tensor', 'row'"),
    ],
)
def test_a_format_that_no_kernel_reads_is_refused(fields, words):
    with pytest.raises(ValueError, match=words):
        Format(*fields)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"a": BF16}, "both be FP8, or have one format"),
        ({"b": BF16}, "both be FP8, or have one format"),
        ({"a": BF16, "b": Format(torch.float16)}, "have one format"),
        ({"a": FP32, "b": FP32}, "need a SplitFormat"),
        ({"b": Format(E4M3)}, "need scales"),
        ({"a": Format(E4M3, "128x128")}, "read by row"),
        ({"a": MX["a"]}, "on both A and B"),
        ({"b": MX["b"]}, "on both A and B"),
        ({"a_transposed": True}, "K-major"),
        (BLOCK | {"interval": None}, "need promotion"),
        (MX | {"gemm_type": GemmType.K_GROUPED}, "FP8 with fp32 scales"),
        ({"a": BF16, "b": BF16, "gemm_type": GemmType.M_GROUPED}, "FP8 with fp32 scales"),
        ({"gate": "stacked"}, "need an op"),
        ({"d": Format(E4M3, "row")}, "a result is quantised by"),
        ({"d": Format(E4M3, "tensor"), "accumulate": True}, "cannot be added to"),
    ],
)
def test_a_variant_that_no_kernel_serves_is_refused(fields, words):
    with pytest.raises(ValueError, match=words):
        Variant(**fields)


@pytest.mark.parametrize(
    ("form", "tile_k"), [(Format(E4M3, "row"), 128), (BF16, 64), (Bf16x3(), 32)]
)
def test_a_stage_holds_128_bytes_of_each_row(form, tile_k):
    assert Variant(form, form).tile_k == tile_k
    assert form.bytes(tile_k) == 128
