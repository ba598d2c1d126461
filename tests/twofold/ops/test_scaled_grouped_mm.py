import random

import pytest
import torch

from tests.support import CUDA, FORMS, assert_right, launches, randn, same_bits
from twofold import quantize, scaled_grouped_mm, scaled_mm
from twofold.common import reference
from twofold.common.dtypes import E4M3, FLOATS
from twofold.common.formats import RECIPES
from twofold.common.gemm.random_inputs import ends_of, gaussian, generator, random_scale
from twofold.hopper.kernel.grouped_gemm.kernel import HopperGroupedGemm
from twofold.ops import ScaledGroupedMmOp

L1 = pytest.mark.L1
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
SIZES = [162, 0, 2577, 446, 0, 83]


def experts(groups, rows, n, k, recipe, device=None):
    """a of shape (*rows, k), the weights, and their scales."""
    rng, (of_a, of_b) = generator(0, device or CUDA), RECIPES.get(recipe, recipe)
    a, weights = gaussian((*rows, k), E4M3, rng), gaussian((groups, n, k), E4M3, rng)
    scale_a = random_scale((*rows[:-1], *FORMS[of_a](rows[-1], k)), rng)
    return a, weights.mT, scale_a, random_scale((groups, *FORMS[of_b](n, k)), rng).mT


def int32(values):
    return torch.tensor(values, dtype=torch.int32, device=CUDA)


A, B, _, _ = experts(3, (8,), 32, 64, "tensor", "cpu")
OFFS = torch.zeros(3, dtype=torch.int32)


@pytest.mark.parametrize(
    ("change", "error", "words"),
    [
        ({"a": A.expand(3, 8, 64), "b": B[0]}, ValueError, "groups that cut N are not supported"),
        ({"b": B.mT}, ValueError, "agree on K"),
        ({"offs": None}, ValueError, "needs offs"),
        ({"a": A.expand(3, 8, 64)}, ValueError, "takes none"),
        ({"a": A.expand(2, 8, 64), "offs": None}, ValueError, r"or \(G, M, K\)"),
        ({"live_rows": OFFS}, ValueError, "live_rows is for"),
        ({"offs": OFFS.long()}, TypeError, "offs must be one of torch.int32"),
        ({"offs": OFFS[:2]}, ValueError, r"offs must have shape \(3,\)"),
        ({"bias": torch.ones(32)}, ValueError, r"bias must have shape \(3, 32\)"),
        ({"scale_b": torch.ones(2, 1, 1)}, ValueError, "scale_b of shape"),
        ({"b": B[:1].expand(1025, 64, 32)}, ValueError, "at most 1024 groups"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arguments(change, error, words):
    with pytest.raises(error, match=words):
        scaled_grouped_mm(**{"a": A, "b": B, "scale_a": 1.0, "scale_b": 1.0, "offs": OFFS} | change)


@L1
@pytest.mark.smoke
@every_recipe
def test_uneven_groups_take_one_launch(recipe):
    inputs, offs = experts(6, (sum(SIZES),), 2048, 768, recipe), ends_of(SIZES, CUDA)
    assert_right(scaled_grouped_mm(*inputs, offs), *inputs, sizes=SIZES)
    assert len(launches(lambda: scaled_grouped_mm(*inputs, offs))) == 1


@L1
@every_recipe
def test_a_group_has_the_dense_kernels_bits(recipe):
    a, b, scale_a, scale_b = experts(6, (sum(SIZES),), 384, 4096, recipe)
    result = scaled_grouped_mm(
        a, b, scale_a, scale_b, ends_of(SIZES, CUDA), out_dtype=torch.float32
    )
    first = a[:162], b[0], scale_a[:162], scale_b[0]
    assert same_bits(result[:162], scaled_mm(*first, out_dtype=torch.float32, batch_invariant=True))


@L1
def test_torchs_row_scales_mean_the_same():
    for rows, offs in (((512,), int32([48, 48, 512])), ((3, 64), None)):
        a, b, scale_a, scale_b = experts(3, rows, 256, 512, "row")
        ours, theirs = (
            multiply(a, b, scale_a.squeeze(-1), scale_b.squeeze(1), offs, out_dtype=torch.bfloat16)
            for multiply in (scaled_grouped_mm, torch._scaled_grouped_mm)
        )
        assert reference.relative_error(ours, theirs.double()) < 2e-3


@L1
def test_one_activation_scale_for_each_expert():
    a, b, _, scale_b = experts(3, (40,), 64, 64, "tensor")
    scale_a, sizes = scale_b.flip(0), [5, 15, 20]
    result = scaled_grouped_mm(a, b, scale_a, scale_b, ends_of(sizes, CUDA))
    assert_right(result, a, b, 1.0, scale_a * scale_b, sizes=sizes)


@L1
@pytest.mark.parametrize("recipe", ["row", "block"])
@pytest.mark.parametrize("m", [20, 300])
def test_dead_rows_are_left_alone_whatever_they_hold(m, recipe):
    inputs, live = experts(5, (5, m), 328, 400, recipe), int32([3, 0, 2**31 - 1, -7, m - 1])
    dead = torch.arange(m, device=CUDA) >= live[:, None]
    a, scale_a = inputs[0].clone(), inputs[2].clone()
    a.view(torch.uint8)[dead], scale_a[dead] = 0x7F, torch.nan
    out = torch.full((5, m, 328), 7.0, dtype=torch.bfloat16, device=CUDA)
    scaled_grouped_mm(a, inputs[1], scale_a, inputs[3], out=out, live_rows=live)
    whole = scaled_grouped_mm(*inputs)
    assert_right(whole, *inputs)
    assert same_bits(out, whole.masked_fill(dead[..., None], 7))


@L1
@pytest.mark.parametrize(
    ("offs", "sizes"),
    [
        ([100, 40, -5, 150], [100, 0, 0, 50]),
        ([50, 2**31 - 1, 60, -(2**31)], [50, 150, 0, 0]),
        ([0, 0, -1, 0], [0, 0, 0, 0]),
    ],
)
def test_any_offs_stay_within_the_tensors(offs, sizes):
    a, b, scale_a, scale_b = experts(4, (200,), 256, 256, "block")
    buffer, rows = torch.full((1000, 256), 7.0, device=CUDA), sum(sizes)
    scaled_grouped_mm(a, b, scale_a, scale_b, int32(offs), out=buffer[400:600])
    assert_right(buffer[400 : 400 + rows], a[:rows], b, scale_a[:rows], scale_b, sizes=sizes)
    buffer[400 : 400 + rows] = 7
    assert (buffer == 7).all()


@L1
@pytest.mark.parametrize("seed", range(24))
def test_random_groups(seed):
    rng = random.Random(seed)
    groups, most = [(1024, 5), (33, 40), (7, 700), (1, 5000), (200, 150), (64, 3)][seed % 6]
    sizes = [rng.choice([0, rng.randint(1, most), most]) for _ in range(groups - 1)] + [most]
    n, k, rows = rng.choice([24, 203, 520]), rng.choice([100, 128, 400]), sum(sizes)
    recipe = rng.choice([*RECIPES, ("1x128", "1x128"), ("tensor", "row")])
    a, b, scale_a, scale_b = experts(groups, (rows + 9,), n, k, recipe)
    bias = randn(groups, n) if rng.random() < 0.5 else None
    out = torch.full((rows + 9, n), 7.0, device=CUDA).to(rng.choice([*FLOATS, E4M3]))
    scaled_grouped_mm(a, b, scale_a, scale_b, ends_of(sizes, CUDA), bias, out=out)
    plus = 0.0 if bias is None else bias.double().repeat_interleave(int32(sizes), 0)
    assert_right(out[:rows], a[:rows], b, scale_a[:rows], scale_b, plus, sizes=sizes)
    assert (out[rows:].float() == 7).all()


@L1
@pytest.mark.parametrize("shape", [(0, 8, 32, 64), (2, 0, 32, 64), (2, 8, 0, 64), (2, 8, 32, 0)])
def test_empty_sizes(shape):
    groups, m, n, k = shape
    a, b = (torch.empty(size, dtype=E4M3, device=CUDA) for size in ((m, k), (groups, k, n)))
    out = torch.ones(m, n, device=CUDA)
    scaled_grouped_mm(a, b, 1.0, 1.0, int32([m] * groups), out=out)
    assert (out == (0 if groups else 1)).all()


@L1
def test_a_graph_follows_new_routing():
    inputs, offs = experts(3, (300,), 256, 256, "block"), int32([0, 0, 0])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = scaled_grouped_mm(*inputs, offs + 0)  # The kernel before it writes the ends.
    for sizes in ([1, 200, 99], [300, 0, 0]):
        offs.copy_(ends_of(sizes, CUDA))
        graph.replay()
        assert_right(result, *inputs, sizes=sizes)


@L1
def test_compiles_as_one_graph():
    def layer(x, weights, scale, offs):
        a, scale_a = quantize(x, "1x128")
        return scaled_grouped_mm(a, weights.mT, scale_a, scale.mT, offs)

    arguments = randn(50, 256), *quantize(randn(3, 256, 256), "128x128"), int32([5, 5, 50])
    compiled = torch.compile(layer, fullgraph=True, dynamic=True)
    assert same_bits(compiled(*arguments), layer(*arguments))


@L1
def test_tuning(monkeypatch):
    every = HopperGroupedGemm.contenders
    monkeypatch.setattr(HopperGroupedGemm, "contenders", lambda *given: every(*given)[:2])
    inputs, offs = experts(6, (sum(SIZES),), 2048, 768, "row"), ends_of(SIZES, CUDA)
    assert same_bits(ScaledGroupedMmOp(tune=True)(*inputs, offs), scaled_grouped_mm(*inputs, offs))
