"""The GEMMs and the MoE layer with packed weights, emulated and on the GPU."""

import random

import pytest
import torch

import twofold
from tests.packed import KINDS, by_definition, drawn, packed_and_exact
from tests.support import assert_right, same_bits, sampled
from twofold.blackwell.kernel.dense_gemm.kernel import BlackwellGemm
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3
from twofold.common.kernel.moe.arguments import MoeArguments
from twofold.common.kernel.moe.testing import exact_moe, random_layer, token_errors, with_tokens
from twofold.ops import ScaledMmOp
from twofold.ops.moe import programs

INT4, ZEROS = "int4-128-bfloat16", "int4-32-float16-zero-points"
USUAL = ["mxfp4", INT4, ZEROS, "mxfp4-wide", "mxfp8", "int4-64-float32"]
EVERY = [*USUAL, *(pytest.param(x, marks=pytest.mark.wide) for x in KINDS if x not in USUAL)]


def activations(shape, device, granularity="1x128", mean=0.0):
    return twofold.quantize(torch.randn(shape, device=device) + mean, granularity)


def relative_error(result, exact):
    return ((result.double() - exact).norm() / exact.norm()).item()


@pytest.mark.parametrize("layout", EVERY)
def test_each_weight_is_decoded_exactly(device, layout):
    w, exact = packed_and_exact((72, 384), layout, device)
    a, ones = torch.eye(384, device=device).to(E4M3), torch.ones(384, 3, device=device)
    result = twofold.scaled_mm(a, w.mT, ones, None, out_dtype=torch.float32)
    assert torch.equal(result, exact.T.float())


@pytest.mark.parametrize("least", [110, 101, 100, 1])
def test_a_small_group_beside_a_large_one_is_not_lost(device, least):
    given = drawn((72, 384), "mxfp4")
    given["scale"][:], given["scale"][:, 1], given["data"][:, 16] = 127, least, 1
    a, ones = torch.eye(384, device=device).to(E4M3), torch.ones(384, 3, device=device)
    w = twofold.pack(**given).to(device)
    result = twofold.scaled_mm(a, w.mT, ones, None, out_dtype=torch.float32).cpu()
    assert result[32, 0] == 2.0 ** (least - 128)
    assert torch.equal(result, by_definition(**given).T.float())


@pytest.mark.parametrize("seed", sampled([(x,) for x in range(48)], 13))
def test_any_shape(device, seed):
    rng = random.Random(seed)
    layout, granularity = USUAL[seed % len(USUAL)], rng.choice(["1x128", "row"])
    m, n = int(2 ** rng.uniform(0, 9)), 8 * int(2 ** rng.uniform(0, 7))
    k = KINDS[layout].get("group", 32) * rng.randint(1, 45)
    (w, exact), (a, scale) = (
        packed_and_exact((n, k), layout, device),
        activations((m, k), device, granularity),
    )
    bias = torch.randn(n, device=device) if seed % 2 else None
    result = twofold.scaled_mm(a, w.mT, scale, None, bias)
    assert_right(result, a, exact.T, scale, 1.0, plus=0.0 if bias is None else bias.double())


@pytest.mark.L1
@pytest.mark.parametrize("layout", ["mxfp4", INT4])
def test_the_error_does_not_grow_with_k(layout):
    for k, mean in ((256, 0.0), (32768, 0.0), (32768, 2.0)):
        (w, exact), (a, scale) = (
            packed_and_exact((128, k), layout, "cuda"),
            activations((64, k), "cuda", mean=mean),
        )
        result = twofold.scaled_mm(
            a, w.mT, scale, None, out_dtype=torch.float32, batch_invariant=True
        )
        assert relative_error(result, twofold.dequantize(a, scale).double() @ exact.T) < 1.5e-4


def test_batches_epilogues_and_batch_invariance(device):
    w, exact = packed_and_exact((3, 136, 160), "mxfp4", device)
    (a, scale), residual = activations((3, 70, 160), device), torch.randn(3, 70, 136, device=device)
    y = twofold.scaled_mm(
        a, w.mT, scale, None, activation="relu", residual=residual, out=residual.clone()
    )
    wanted = (twofold.dequantize(a, scale).double() @ exact.mT).relu() + residual
    assert relative_error(y, wanted) < 2e-4
    w = twofold.PackedWeight(w.data[1], w.scale[1], w.layout, w.k)
    whole = twofold.scaled_mm(a, w.mT, scale, None, batch_invariant=True)
    assert same_bits(
        twofold.scaled_mm(a[0, :3], w.mT, scale[0, :3], None, batch_invariant=True), whole[0, :3]
    )


@pytest.mark.parametrize(("layout", "sizes"), [("mxfp4", [3, 0, 200, 17, 65]), (ZEROS, [1, 0, 2])])
def test_groups(device, layout, sizes):
    w, exact = packed_and_exact((len(sizes), 200, 288), layout, device)
    (a, scale), rows = activations((sum(sizes) + 5, 288), device), sum(sizes)
    offs = torch.tensor(sizes, device=device).cumsum(0).int()
    out = torch.full((len(a), 200), 7.0, dtype=torch.bfloat16, device=device)
    twofold.scaled_grouped_mm(a, w.mT, scale, None, offs, out=out)
    assert_right(out[:rows], a[:rows], exact.mT, scale[:rows], 1.0, sizes=sizes)
    assert (out[rows:] == 7).all()


@pytest.mark.parametrize(("m", "granularity"), [(5, None), (150, "1x128")])
def test_gated(device, m, granularity):
    (w, exact), (a, scale) = (
        packed_and_exact((2 * 200, 256), INT4, device),
        activations((m, 256), device),
    )
    gate, up = (twofold.dequantize(a, scale).double() @ exact.T).chunk(2, 1)
    y = twofold.gated_mm(a, w.mT, scale, None, out_granularity=granularity)
    error = relative_error(twofold.dequantize(*y) if granularity else y, gate * gate.sigmoid() * up)
    assert error < (0.03 if granularity else 3e-3)


@pytest.mark.parametrize(
    ("tokens", "gate", "layouts"),
    [
        (1, "interleaved", ("mxfp4", "mxfp4")),
        (40, "stacked", (ZEROS, "mxfp4")),
        (400, "interleaved", ("mxfp4", "mxfp4")),
    ],
)
def test_moe(device, tokens, gate, layouts):
    up, _ = packed_and_exact((8, 2 * 160, 288), layouts[0], device)
    down, _ = packed_and_exact((8, 288, 160), layouts[1], device)
    x = torch.randn(tokens, 288, device=device).bfloat16()
    weights, ids = torch.rand(tokens, 8, device=device).topk(2)
    options = {"gate": gate, "limit": 7.0, "bias_up": torch.randn(8, 320, device=device)}
    args = x, up, down, None, None, ids, weights
    exact = exact_moe(MoeArguments(*args, **options), (E4M3, x.dtype))
    # As with FP8 weights, one large activation that rounds the other way moves its token far.
    errors = token_errors(twofold.moe(*args, **options), exact)
    assert errors.max() < 0.08 and errors.median() < 0.006


@pytest.mark.parametrize("layout", USUAL)
@pytest.mark.parametrize(
    "options", [{}, {"gate": None, "granularity": "row"}, {"input_scale_down": 0.1, "biased": True}]
)
def test_moe_has_kernels_for_any_count_of_tokens(layout, options):
    layer = random_layer(32, 2944, 1408, layout, device="meta", **options)
    found = programs(CARDS["H200"], **with_tokens(layer, 1, 4).keywords())
    assert {x.traits.variant.b.name for x in found if hasattr(x, "traits")} == {layout}


def test_compiled(device):
    (w, _), (down, _) = (packed_and_exact(x, "mxfp4", device) for x in ((2, 128, 64), (2, 64, 64)))
    one = twofold.PackedWeight(w.data[0], w.scale[0], w.layout, w.k)
    ids, offs = torch.ones(9, 1, device=device).long(), torch.tensor([4, 9], device=device).int()

    def products(x):
        a, scale = twofold.quantize(x, "row")
        return (
            twofold.scaled_mm(a, one.mT, scale, None),
            twofold.gated_mm(a, one.mT, scale, None),
            twofold.scaled_grouped_mm(a, w.mT, scale, None, offs),
            twofold.moe(x, w, down, None, None, ids, ids.float()),
        )

    x = torch.randn(9, 64, device=device).bfloat16()
    found = torch.compile(products, fullgraph=True, backend="aot_eager")(x)
    assert all(map(same_bits, found, products(x)))


def test_bad_arguments_are_named(fake_gpu):
    w, experts = (packed_and_exact(x, "mxfp4")[0] for x in ((24, 96), (2, 96, 96)))
    a, ids = torch.zeros(4, 96).to(E4M3), torch.zeros(4, 1).long()
    cut = twofold.PackedWeight(w.data[:2], w.scale, w.layout, w.k)
    for words, call in {
        "needs .mT": lambda: twofold.scaled_mm(a, w, 1.0, None),
        "scale_b must be None": lambda: twofold.scaled_mm(a, w.mT, 1.0, 1.0),
        "agree on K": lambda: twofold.scaled_mm(a[:, :64], w.mT, 1.0, None),
        "not a weight that pack": lambda: twofold.scaled_mm(a, cut.mT, 1.0, None),
        "each half": lambda: twofold.gated_mm(a, w.mT, 1.0, None),
        "cannot cut a packed": lambda: twofold.scaled_grouped_mm(a, w.mT, 1.0, None, ids[0].int()),
        r"\(E, 2I, H\)": lambda: twofold.moe(
            a.half(), experts, experts, None, None, ids, ids.float()
        ),
        "scale_up must be None": lambda: twofold.moe(
            a.half(), experts, experts, ids, None, ids, ids
        ),
    }.items():
        with pytest.raises(ValueError, match=words):
            call()


def test_blackwell_refuses(monkeypatch):
    monkeypatch.setattr("twofold.ops.base.get_sm_version", lambda: 100)
    w, a = packed_and_exact((24, 96), "mxfp4")[0], torch.zeros(4, 96).to(E4M3)
    with pytest.raises(ValueError, match="need a Hopper GPU"):
        ScaledMmOp({"gemm": BlackwellGemm})(a, w.mT, 1.0, None)
