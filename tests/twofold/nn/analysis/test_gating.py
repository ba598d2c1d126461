"""Which experts run as twofold.moe, and which step by step."""

import copy
from unittest.mock import patch

import pytest
import torch
from torch.nn import functional
from transformers.activations import ACT2FN

import twofold
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.models import small, typical_error
from tests.twofold.nn.toys import Stacks, mixture
from twofold.common.device import CARDS
from twofold.nn import experts as experts_module
from twofold.nn.analysis.gating import Gating, recognise
from twofold.ops import ScaledGroupedMmOp, use_kernels
from twofold.precompile import model_programs

EXPERTS = {"qwen3_moe": "num_experts", "gpt_oss": "num_local_experts"}  # each config's name for it


def gated(activation, limit=torch.inf):
    def function(x):
        gate, up = x.chunk(2, -1)
        return activation(gate.clamp(max=limit)) * up.clamp(-limit, limit)

    return function


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (gated(ACT2FN["silu"]), Gating("silu", "stacked")),
        (gated(ACT2FN["gelu"]), Gating("gelu", "stacked")),
        (gated(ACT2FN["gelu_new"]), Gating("gelu_tanh", "stacked")),
        (gated(ACT2FN["quick_gelu"]), Gating("silu", "stacked", alpha=1.702)),
        (gated(functional.silu, 7.0), Gating("silu", "stacked", 7.0)),
        (ACT2FN["relu2"], Gating("relu2", None)),
        (gated(functional.silu, 1000.0), None),  # a limit that the module does not tell
        (gated(lambda x: functional.silu(x).clamp(max=7.0)), None),
        (gated(ACT2FN["gelu_10"]), None),
        (gated(functional.silu, 1e6), None),
        (gated(functional.mish), None),
        (lambda x: gated(functional.silu)(x.roll(32, -1)), None),  # the up rows come first
        (lambda x: x @ torch.ones(3), None),
    ],
)
def test_recognise(function, expected):
    owner = torch.nn.Module()
    owner.limit = 7.0
    assert recognise(function, owner, 64) == expected


def converted(kind, place, recipe="block"):
    model = small(kind, place, num_hidden_layers=1, vocab_size=16, **{EXPERTS[kind]: 3})
    twofold.convert(model, recipe)
    x = torch.randn(9, 256, generator=torch.Generator().manual_seed(0)).to(place, torch.bfloat16)
    ids = torch.arange(18, device=place).view(9, 2) % 3
    return model.model.layers[0].mlp.experts, (x, ids, torch.full_like(x[:, :2], 0.5))


def fuses(experts, inputs):
    with patch.object(experts_module, "moe", wraps=experts_module.moe) as moe:
        experts(*inputs)
    return moe.called


@pytest.mark.parametrize(("kind", "recipe"), [("qwen3_moe", "block"), ("gpt_oss", "row")])
@torch.no_grad()
def test_both_ways_agree(place, kind, recipe):
    experts, inputs = converted(kind, place, recipe)
    assert fuses(experts, inputs)
    fused, seen = experts(*inputs), []
    experts.down.register_forward_hook(lambda *_: seen.append(True))
    assert typical_error(fused, experts(*inputs)) < 0.03
    assert seen


@pytest.mark.parametrize(
    "change",
    [
        lambda experts: experts.up.register_forward_pre_hook(lambda *_: None),
        lambda experts: setattr(experts.down, "forward", experts.down.forward),
        lambda experts: experts.rest.act_fn.register_forward_hook(lambda *_: None),
        lambda experts: setattr(experts.rest, "act_fn", torch.nn.Mish()),
        lambda experts: setattr(experts, "act_fn", torch.nn.Mish()),
        lambda experts: setattr(experts.rest.act_fn, "__class__", torch.nn.Tanh),
    ],
)
@torch.no_grad()
def test_a_users_change_is_never_fused_away(change):
    with emulated_kernels():
        experts, inputs = converted("qwen3_moe", "cpu")
        assert fuses(copy.deepcopy(experts), inputs)
        change(experts)
        assert not fuses(experts, inputs)


class Scaled(Stacks):
    scale = 1.0

    def _apply_gate(self, x):
        gate, up = x.chunk(2, -1)
        return functional.dropout(functional.silu(gate) * up, 0.5, self.training) * self.scale


class ByLength(Stacks):
    def _apply_gate(self, x):
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up * (2 if len(x) == 12 else 1)


class Activated(Stacks):
    def _apply_gate(self, x):
        gate, up = x.chunk(2, -1)
        return self.act_fn(gate) * up


def toy(kind, prepare=lambda experts: None):
    model, x = mixture()
    model.experts.__class__ = kind
    prepare(model.experts)
    twofold.convert(model)
    return model.experts, (x.bfloat16(), torch.arange(12).view(6, 2) % 4, torch.ones(6, 2))


@torch.no_grad()
@emulated_kernels()
def test_an_activation_that_can_change_is_followed():
    assert not fuses(*toy(ByLength))
    for change in (torch.nn.Module.train, lambda experts: setattr(experts, "scale", 2.0)):
        experts, inputs = toy(Scaled)
        assert fuses(experts, inputs)
        change(experts)
        assert not fuses(experts, inputs)


@torch.no_grad()
@emulated_kernels()
def test_a_hook_is_no_part_of_the_activation():
    act_fn, seen = torch.nn.ReLU(), []
    with act_fn.register_forward_hook(lambda _, x, y: seen.append(x) or y * y):
        experts, _ = toy(Activated, lambda experts: setattr(experts, "act_fn", act_fn))
    assert (experts.moe_arguments()["activation"], seen) == ("relu", [])


@torch.no_grad()
def test_a_users_kernel_is_reached_in_a_compiled_model_too():
    experts, inputs = converted("qwen3_moe", "meta")
    graphs = []

    def backend(graph, _):
        graphs.append(graph.print_readable(False))
        return lambda *_: [None]

    compiled = torch.compile(experts, fullgraph=True, backend=backend)
    compiled(*inputs)
    with use_kernels(ScaledGroupedMmOp, ScaledGroupedMmOp().kernel_map):
        compiled(*inputs)
    assert ["twofold.moe" in graph for graph in graphs] == [True, False]


@torch.no_grad()
def test_warm_up_covers_what_experts_launch(fake_gpu):
    with emulated_kernels():
        experts, (x, ids, weights) = converted("gpt_oss", "cpu")
    for tokens in (1, 9, 900):
        experts(*(each[:1].repeat(tokens, 1) for each in (x, ids, weights)))
    listed = model_programs(experts, CARDS["H100"], torch.bfloat16)
    assert {launched.program for launched in fake_gpu.launched} <= set(listed)
    assert "CombineProgram" in {type(program).__name__ for program in listed}
