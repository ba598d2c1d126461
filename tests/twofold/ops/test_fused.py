import numpy as np
import pytest
import torch

import twofold
from tests.support import randn, same_bits
from twofold.common.device import CARDS
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES, QuantizedWeight
from twofold.nn.weights import scale_shape
from twofold.ops.fused import gated_mlp, norm_linear
from twofold.ops.gated_mm import Gate
from twofold.ops.rms_norm_quantize import Norm

GATE = Gate("silu", None, 1.0, 0.0)


def layers(recipe, static, device):
    """Of an MLP that is 256 wide, and 384 inside."""
    for shape in ((768, 256), (256, 384)):
        weight = torch.empty(shape, dtype=E4M3, device=device)
        scale = torch.ones(scale_shape(recipe, shape), device=device)
        given = torch.ones((), device=device) if static else None
        yield [QuantizedWeight(recipe, weight, scale, None, given)]


@pytest.mark.parametrize(
    ("recipe", "static", "count"),
    [("block", False, 3), ("tensor", True, 3), ("row", False, 4), ("tensor", False, 5)],
)
def test_an_mlp_is_one_recording_whose_programs_are_known_ahead(fake_gpu, recipe, static, count):
    def arguments(m, device):
        x, (up, down) = torch.ones(2, m, 256, device=device), layers(recipe, static, device)
        return x, Norm(x, x[0, 0], 1e-6, 0.0), up, down, GATE, True, False

    ahead = gated_mlp.programs(CARDS["H100"], None, *arguments(1, "meta"))
    fake_gpu.recordings = 0
    for m in (3, 9, 70, 3000):  # With fewer rows, the GEMMs quantise.
        (y,) = gated_mlp(None, *arguments(m, "cpu"))
        assert y.shape == (2, m, 256) and y._base is None
    assert (len(fake_gpu.launched), fake_gpu.recordings) == (4 * count, 1)
    assert {launch.program for launch in fake_gpu.launched} <= set(ahead)


@pytest.mark.parametrize("with_residual", [False, True])
def test_both_trace_with_any_m(fake_gpu, with_residual):
    up, down = layers("block", False, "cpu")

    def call(x):
        norm = Norm(x if with_residual else None, x[0], 1e-6, 1.0)
        mlp = gated_mlp(None, x, norm, up, down, GATE, False, False)
        return *norm_linear(None, x, norm, up, False), *mlp

    torch.compiler.reset()
    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    for x in (torch.ones(5, 256), torch.ones(9, 256)):
        assert [y.shape for y in compiled(x)] == [y.shape for y in call(x)]


def test_weights_that_are_neighbours_by_chance_are_not_read_as_one(fake_gpu):
    """With this K they are copied, and no view can span two storages."""
    memory, x = np.zeros((2, 64, 40), np.uint8), torch.ones(4, 40)

    def call(weights):
        layers = list(map(QuantizedWeight, ["row"] * 2, weights, torch.ones(128, 1).split(64)))
        return norm_linear(None, x, Norm(None, None, 0.0, 0.0), layers, False)[0]

    assert call(torch.from_numpy(memory).view(E4M3).unbind()).shape == (4, 128)
    with pytest.warns(UserWarning, match="each call now copies them"):
        assert call(tuple(torch.from_numpy(each).view(E4M3) for each in memory)).shape == (4, 128)


@pytest.mark.L1
@pytest.mark.parametrize("recipe", ["row", "block"])
def test_they_give_the_bits_of_the_separate_ops(recipe):
    x, residual, weight = randn(2, 5, 256), randn(2, 5, 256, seed=1), randn(256)
    granularity, of_weight = RECIPES[recipe]
    up, down = (
        [QuantizedWeight(recipe, *twofold.quantize(randn(*shape) / 16, of_weight))]
        for shape in ((768, 256), (256, 384))
    )
    a, scale, total = twofold.rms_norm_quantize(x, weight, granularity, eps=1e-6, residual=residual)
    operands = a, up[0].weight.t(), scale, up[0].scale.t()
    inner, of_inner = twofold.gated_mm(*operands, out_granularity=granularity)
    y = twofold.scaled_mm(inner, down[0].weight.t(), of_inner, down[0].scale.t(), residual=total)

    norm = Norm(residual, weight, 1e-6, 0.0)
    projected, kept = norm_linear(None, x, norm, up, False)
    assert same_bits(projected, twofold.scaled_mm(*operands)) and same_bits(kept, total)
    assert same_bits(*gated_mlp(None, x, norm, up, down, GATE, True, False), y)
