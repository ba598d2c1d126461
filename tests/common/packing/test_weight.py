import random

import pytest
import torch

import twofold
from tests.packed import KINDS, by_definition, drawn
from tests.support import same_bits
from twofold.common.packing import weight as packing


def assert_keeps(given):
    w = twofold.pack(**given)
    for found, name in zip(w.unpack(), ("data", "scale", "zero_point"), strict=True):
        assert found is None if given[name] is None else same_bits(found, given[name])
    assert torch.equal(w.dequantize(torch.float64), by_definition(**given))
    return w


def test_every_layout_is_tested():
    assert KINDS.keys() == packing.LAYOUTS.keys()


@pytest.mark.parametrize("layout", KINDS)
def test_any_shape_keeps_its_bytes_and_values(layout, monkeypatch):
    monkeypatch.setattr(packing, "_CHUNK", 4000)
    rng, kind = random.Random(layout), KINDS[layout]
    for seed in range(4):
        k = kind.get("group", 32) * rng.randint(2, 13)
        shape = *[rng.randint(1, 3)] * (seed % 2), 8 * rng.randint(1, 7), k
        w = assert_keeps(drawn(shape, **kind, seed=seed))
        assert (w.layout, w.format, w.shape) == (layout, kind["format"], shape)
        assert w.mT.shape == w.dequantize().mT.shape and torch.equal(w.mT.mT.data, w.data)
        assert torch.equal(w.mT.to("cpu").dequantize(), w.dequantize().mT)


@pytest.mark.parametrize(("spread", "layout"), [(0, "mxfp4"), (26, "mxfp4"), (27, "mxfp4-wide")])
@pytest.mark.parametrize("top", [27, 127, 254])
def test_scales_fold_only_where_that_is_exact(spread, layout, top):
    given = drawn((16, 256), "mxfp4", spread=spread)
    given["scale"] = (given["scale"].int() - 122 + top).to(torch.uint8)
    assert assert_keeps(given).layout == layout


def test_zeros_may_have_any_scale():
    given = drawn((16, 256), "mxfp4")
    given["data"][:, :32], given["data"][3] = 0x80, 0
    given["scale"][:, 0], given["scale"][:, 1] = 0, 254
    assert assert_keeps(given).layout == "mxfp4"


def test_e8m0_scales_and_strided_tensors():
    given = drawn((2, 16, 64), "mxfp4")
    data, scale = (given[name].mT.contiguous().mT for name in ("data", "scale"))
    w = twofold.pack(data.view(torch.float4_e2m1fn_x2), scale.view(torch.float8_e8m0fnu), "mxfp4")
    assert torch.equal(w.data, twofold.pack(**given).data)


def test_one_group_of_scales_may_be_a_transposed_row():
    given = drawn((16, 128), "int4", 128, torch.float16)
    assert_keeps(given | {"scale": given["scale"].view(1, 16).T})


@pytest.mark.parametrize("shape", [(0, 64), (0, 8, 64), (2, 0, 64)])
def test_empty(shape):
    assert twofold.pack(**drawn(shape, "mxfp4")).dequantize().shape == shape


def test_experts_of_gpt_oss_take_3_percent_more_than_their_checkpoint():
    data, scale = (torch.empty(32, 5760, x, dtype=torch.uint8, device="meta") for x in (1440, 90))
    assert twofold.pack(data, scale, "mxfp4").nbytes < 1.03 * (data.nbytes + scale.nbytes)


def test_rows_can_be_joined():
    parts = [drawn((rows, 96), "mxfp4", seed=rows) for rows in (8, 24)]
    packed = [twofold.pack(**x) for x in parts]
    data, scale = (torch.cat([getattr(w, name) for w in packed]) for name in ("data", "scale"))
    joined = twofold.PackedWeight(data, scale, "mxfp4", 96)
    assert torch.equal(joined.dequantize(), torch.cat([w.dequantize() for w in packed]))


MX, INT = drawn((8, 128), "mxfp4"), drawn((8, 128), "int4", 64, torch.float16, zeros=True)


@pytest.mark.parametrize(
    ("given", "error", "words"),
    [
        (MX | {"format": "nvfp4"}, ValueError, "nvfp4.*groups of 16"),
        (MX | {"data": MX["data"].view(torch.int32)}, TypeError, "data must be one of torch.uint8"),
        (MX | {"scale": MX["scale"].float()}, TypeError, "scale must be one of torch.uint8"),
        (MX | {"scale": MX["scale"].repeat(1, 2)}, ValueError, "each 32 of K=128"),
        (MX | {"scale": MX["scale"].T}, ValueError, "must both start with"),
        (MX | {"scale": torch.full_like(MX["scale"], 255)}, ValueError, "255, which is NaN"),
        (MX | {"scale": MX["scale"].to("meta")}, ValueError, "must be there too"),
        (MX | {"zero_point": INT["zero_point"]}, ValueError, "no zero points"),
        (drawn((12, 128), "mxfp4"), ValueError, "multiple of 8"),
        (drawn((8, 256), "int4", 256, torch.float32), ValueError, "32 or 64 or 128"),
        (INT | {"scale": INT["scale"] / 0}, ValueError, "infinity"),
        (INT | {"zero_point": INT["zero_point"] + 8}, ValueError, "signed like the codes"),
        (INT | {"zero_point": INT["zero_point"][:, :1]}, ValueError, "not scale's"),
    ],
)
def test_bad_arguments_are_named(given, error, words):
    with pytest.raises(error, match=words):
        twofold.pack(**given)
