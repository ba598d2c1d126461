import copy

import pytest
import torch

import twofold
from tests.support import CUDA, randn, same_bits
from tests.twofold.nn.models import small, tokens, typical_error
from tests.twofold.nn.toys import Stacks, mixture
from twofold.common.formats import RECIPES
from twofold.nn.convert.calibration import input_scales


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("outside", [4, -1, 1000])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["step by step", "fused"])
@torch.no_grad()
def test_a_dropped_slot_adds_nothing(place, recipe, outside, dtype):
    model, x = (each.to(place, dtype) for each in mixture())
    source = copy.deepcopy(model.experts)
    twofold.convert(model, recipe)
    ids = torch.tensor([[0, 1], [2, 9], [9, 9], [9, 3], [1, 0], [9, 1]], device=place)
    ids, dropped = ids.masked_fill(ids == 9, outside), ids == 9
    weights = torch.full((6, 2), 0.5, device=place).masked_fill(dropped, torch.nan)
    torch.full((1 << 16,), torch.nan, device=place)  # for the allocator to hand out again
    y = model.experts(x, ids, weights)
    assert y.isfinite().all()
    assert not y[2].any()
    live = [0, 1, 3, 4, 5]
    assert typical_error(y[live], source(x, ids, weights)[live]) < 0.1
    x[2] *= 1000  # A token that no expert takes must not coarsen the others' scale.
    assert same_bits(model.experts(x, ids, weights), y)


def test_calibration_ignores_a_dropped_slot():
    model, x = mixture()
    batch = x, torch.tensor([[0, 4]] * 6), torch.ones(6, 2)
    expected = model.experts._apply_gate(x @ model.experts.gate_up_proj[0].T).abs().max() / 448
    assert torch.allclose(input_scales(model.experts, [""], [batch])["", 1], expected)


@pytest.mark.parametrize(("recipe", "static"), [("row", False), ("block", False), ("tensor", True)])
@torch.no_grad()
def test_llama_4(place, recipe, static):
    model, ids = small("llama4_text", place, num_hidden_layers=1), tokens(place, length=8)
    before = model(ids).logits
    converted, _ = twofold.convert(model, recipe, calibrate=[ids] if static else None)
    assert "model.layers.0.feed_forward.experts" in converted
    assert typical_error(model(ids).logits, before) < 0.1


class Normed(Stacks):
    has_post_expert_norm = True

    def __init__(self):
        super().__init__()
        self.norm = torch.nn.RMSNorm(32)

    def _apply_post_expert_norm(self, rows, _):
        return self.norm(rows)


def test_a_norm_after_frozen_experts_never_sees_an_unwritten_row(place):
    twofold.convert(model := torch.nn.Sequential(Normed()).to(place))
    x, ids = torch.randn(6, 32, device=place), torch.tensor([[0, 4]] * 6, device=place)
    torch.full((1 << 16,), torch.nan, device=place)  # for the allocator to hand out again
    model[0](x, ids, torch.ones_like(x[:, :2])).square().sum().backward()
    assert model[0].rest.norm.weight.grad.isfinite().all()


@pytest.mark.L1
def test_the_backward_pass_of_frozen_experts_repeats():
    twofold.convert(model := torch.nn.Sequential(Stacks()).to(CUDA, torch.bfloat16))
    x = randn(4096, 32).requires_grad_()
    ids = torch.rand(4096, 4, device=CUDA).argsort(1)
    y, dy = model[0](x, ids, randn(4096, 4)), randn(4096, 32)
    first, *others = (torch.autograd.grad(y, x, dy, retain_graph=True)[0] for _ in range(4))
    assert all(same_bits(first, each) for each in others)
