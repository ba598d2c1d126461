"""Models that differ from Llama only sometimes, or only later. `fuse` must not hide that."""

import copy
import functools
from types import SimpleNamespace

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional
from torch.nn.utils import parametrize
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.models.llama.modeling_llama import (
    LlamaAttention,
    LlamaDecoderLayer,
    LlamaMLP,
    LlamaRMSNorm,
    LlamaRotaryEmbedding,
)

import twofold
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.fusion.test_fuse import pickled
from twofold.common.reference import relative_error

STRENGTH = 1.0


@pytest.fixture(autouse=True)
def _emulated():
    with torch.no_grad(), emulated_kernels():
        yield


def converted(change=lambda layer: None, static=False):
    config = transformers.LlamaConfig(hidden_size=32, intermediate_size=48, num_attention_heads=2)
    config._attn_implementation = "sdpa"
    torch.manual_seed(0)
    layer = LlamaDecoderLayer(config, 0).eval()
    twofold.convert(layer, calibrate=[inputs(layer)] if static else None)
    change(layer)
    return layer


def inputs(layer, length=6, size=1.0, **others):
    x = size * torch.randn(2, length, 32, generator=torch.Generator().manual_seed(0))
    angles = LlamaRotaryEmbedding(layer.self_attn.config)(x, torch.arange(length)[None])
    return {"hidden_states": x, "position_embeddings": angles, **others}


def run(layer, **options):
    """What the layer adds to its input."""
    torch.manual_seed(0)
    return layer(**inputs(layer, **options)) - inputs(layer, **options)["hidden_states"]


def assert_same(fused, plain, **options):
    assert relative_error(run(fused, **options), run(plain, **options).double()) < 0.02


def becomes(name, kind, **attributes):
    def change(layer):
        (module := layer.get_submodule(name)).__class__ = kind
        for key, value in attributes.items():
            setattr(module, key, copy.deepcopy(value))

    return change


def sets(path, value):
    def change(layer):
        *holders, name = path.split(".")
        setattr(functools.reduce(getattr, holders, layer), name, copy.deepcopy(value))

    return change


class Layer(LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return x + self.last(self.mlp(self.post_attention_layernorm(x)))

    def last(self, y):
        return y


class Steered(Layer):
    vector = None

    def last(self, y):
        return y if self.vector is None else y + self.vector


class Scaled(Layer):
    def last(self, y):
        return y * self._scale


class Configured(Layer):
    def last(self, y):
        return y * self.config.scale


class Global(Layer):
    def last(self, y):
        return y * STRENGTH


class Long(Layer):
    def last(self, y):
        return y * 2 if y.shape[1] > 40 else y


class Tail(Layer):
    def last(self, y):
        y[:, 40:] = 0
        return y


class Dropping(Layer):
    def last(self, y):
        return self.dropout(y)


class Keeping(Layer):
    def last(self, y):
        self.kept.append(y)
        return y


class Keyword(LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        x = hidden_states + self.self_attn(self.input_layernorm(hidden_states), **kwargs)[0]
        return x + self.mlp(self.post_attention_layernorm(x)) + kwargs.get("steer", 0)


class Masked(LlamaDecoderLayer):
    def forward(self, hidden_states, steer=None, other=None, **kwargs):
        x = self.input_layernorm(hidden_states)
        x = hidden_states + self.self_attn(x, steer=steer, other=other, **kwargs)[0]
        y = x + self.mlp(self.post_attention_layernorm(x))
        return y + steer if steer is not None and other is None else y


class LongMlp(LlamaMLP):
    def forward(self, x):
        return super().forward(x) * (2 if x.shape[1] == 1 else 1)


class ClampedMlp(LlamaMLP):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x).clamp(max=1e5))


class CalledMlp(LlamaMLP):
    def __call__(self, x):
        return 2 * super().__call__(x)


class ClampedNorm(LlamaRMSNorm):
    def forward(self, x):
        x = x.clamp(-1e4, 1e4)
        return self.weight * x * torch.rsqrt(x.pow(2).mean(-1, True) + self.variance_epsilon)


class Doubled(twofold.nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


class Attention(LlamaAttention):
    def forward(self, x, **kwargs):
        return self.o_proj(self.q_proj(x) + self.v_proj(x)), None


def flipping(function):
    return functools.wraps(function)(lambda self, x, **kwargs: function(self, x.flip(1), **kwargs))


class DecoratedAttention(LlamaAttention):
    forward = flipping(Attention.forward)


class ZeroingAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        x[..., :16] = 0
        return self.o_proj(self.q_proj(x) + self.v_proj(x)), None


class ShadowingAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        project = lambda x: self.v_proj(x)  # noqa: E731
        return self.o_proj(self.q_proj(x) + project(x.flip(1))), None


class TwiceAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        return self.o_proj(self.q_proj(x).relu_() + self.q_proj(x)), None


class GatedAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        y = self.o_proj(self.q_proj(x) + self.v_proj(x))
        return y if self.gate is None else y * self.gate(x), None


class BareAttention(LlamaAttention):
    def forward(self, x, **kwargs):
        return self.o_proj(self.q_proj(x) + self.v_proj(x))


class Either(LlamaDecoderLayer):
    def forward(self, hidden_states, **kwargs):
        y = self.self_attn(self.input_layernorm(hidden_states), **kwargs)
        if isinstance(y, tuple):
            y = y[0]
        x = hidden_states + y
        return x + self.mlp(self.post_attention_layernorm(x))


def both(*changes):
    return lambda layer: [change(layer) for change in changes]


def attends(kind, **attributes):
    return both(becomes("", Layer), becomes("self_attn", kind, **attributes))


def nothing(layer):
    pass


def hooked(layer):
    def hook(_, args, kwargs):
        return args, {k: 2 * x if k == "hidden_states" else x for k, x in kwargs.items()}

    layer.self_attn.register_forward_pre_hook(hook, with_kwargs=True)


def parametrized(name, tensor):
    def change(layer):
        parametrize.register_parametrization(layer.get_submodule(name), tensor, nn.Tanh())

    return change


ONES = torch.ones(32)
CONFIGURED = becomes("", Configured, config=SimpleNamespace(scale=1))
CASES = {  # a change before `fuse`, one after it, and the call
    "keyword": (becomes("", Keyword), nothing, {"steer": 1.0}),
    "two keywords": (becomes("", Masked), nothing, {"steer": 1.0}),
    "length": (becomes("", Long), nothing, {"length": 50}),
    "slice": (becomes("", Tail), nothing, {"length": 50}),
    "one token": (becomes("mlp", LongMlp), nothing, {"length": 1}),
    "large norm input": (becomes("input_layernorm", ClampedNorm), nothing, {"size": 1e5}),
    "large up": (
        becomes("mlp", ClampedMlp),
        lambda x: x.post_attention_layernorm.weight.mul_(1e7),
        {},
    ),
    "__call__": (becomes("mlp", CalledMlp), nothing, {}),
    "subclass of Linear": (becomes("self_attn.v_proj", Doubled), nothing, {}),
    "subclass in the MLP": (becomes("mlp.down_proj", Doubled), nothing, {}),
    "decorator": (attends(DecoratedAttention), nothing, {}),
    "input edited": (attends(ZeroingAttention), nothing, {}),
    "input shadowed": (attends(ShadowingAttention), nothing, {}),
    "result edited": (attends(TwiceAttention), nothing, {}),
    "no tuple": (both(becomes("", Either), becomes("self_attn", BareAttention)), nothing, {}),
    "absent child": (both(sets("extra", nn.Identity()), sets("extra", None)), nothing, {}),
    "None is set": (becomes("", Steered), sets("vector", ONES), {}),
    "private": (becomes("", Scaled, _scale=1.0), sets("_scale", 2.0), {}),
    "number to tensor": (becomes("", Scaled, _scale=1.0), sets("_scale", 2 * ONES), {}),
    "tensor": (becomes("", Scaled, _scale=torch.tensor(1.0)), lambda x: x._scale.fill_(2), {}),
    "config": (CONFIGURED, sets("config.scale", 2), {}),
    "dropout alone": (
        becomes("", Dropping, dropout=nn.Dropout().eval()),
        lambda x: x.dropout.train(),
        {},
    ),
    "training": (becomes("", Dropping, dropout=nn.Dropout().eval()), nn.Module.train, {}),
    "activation's function": (
        sets("mlp.act_fn", transformers.activations.GELUTanh()),
        sets("mlp.act_fn.act", functional.tanh),
        {},
    ),
    "method": (becomes("", Layer), sets("last", torch.neg), {}),
    "layer's class": (nothing, becomes("", Scaled, _scale=2.0), {}),
    "MLP's class": (nothing, becomes("mlp", LongMlp), {"length": 1}),
    "attention's class": (attends(Attention), attends(ZeroingAttention), {}),
    "Linear's class": (nothing, becomes("mlp.up_proj", Doubled), {}),
    "new gate": (attends(GatedAttention, gate=None), sets("self_attn.gate", nn.ReLU()), {}),
    "new bias": (nothing, sets("self_attn.v_proj.bias", nn.Parameter(ONES)), {}),
    "new scale": (nothing, sets("self_attn.v_proj.input_scale", torch.tensor(1e-4)), {}),
    "hook on keywords": (nothing, hooked, {}),
    "parametrized norm": (nothing, parametrized("post_attention_layernorm", "weight"), {}),
    "parametrized bias": (
        sets("mlp.down_proj.bias", nn.Parameter(ONES)),
        parametrized("mlp.down_proj", "bias"),
        {},
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_it_computes_what_the_unfused_layer_does(case):
    before, after, options = CASES[case]
    plain, fused = converted(before), converted(before)
    twofold.fuse(fused)
    after(plain), after(fused)
    if "size" in options:  # so that the attention's result is not lost beside the input
        for layer in (plain, fused):
            layer.self_attn.o_proj.weight_scale *= options["size"]
    assert_same(fused, plain, **options)
    twofold.fuse(fused)
    assert_same(fused, plain, **options)


def test_settings_that_change_nothing_keep_it_fused():
    for change in (becomes("", Steered), becomes("", Scaled, _scale=1.0), CONFIGURED):
        assert twofold.fuse(converted(change)) == (["", "self_attn", "mlp"], {})


def test_an_edited_static_scale_is_followed():
    plain, fused = converted(static=True), converted(static=True)
    twofold.fuse(fused)
    for layer in (plain, fused):
        layer.self_attn.v_proj.input_scale /= 10
    assert_same(fused, plain)


def test_a_global_is_followed(monkeypatch):
    plain, fused = converted(becomes("", Global)), converted(becomes("", Global))
    report = twofold.fuse(fused)
    monkeypatch.setitem(globals(), "STRENGTH", 2.0)
    assert_same(fused, plain)
    assert "STRENGTH" in report.skipped[""]


@pytest.mark.parametrize("step", [lambda x: x, copy.deepcopy, pickled])
@pytest.mark.parametrize("kind", [LlamaMLP, LlamaRMSNorm, transformers.activations.SiLUActivation])
def test_a_patched_class_is_followed(monkeypatch, kind, step):
    plain, fused, original = converted(), converted(), kind.forward
    twofold.fuse(fused)
    monkeypatch.setattr(kind, "forward", lambda self, x: 2 * original(self, x))
    assert_same(step(fused), plain)


def test_a_layer_that_keeps_its_results_sees_no_probe_and_every_call():
    twofold.fuse(layer := converted(becomes("", Keeping, kept=[])))
    assert not layer.kept
    run(layer)
    assert len(layer.kept) == 1


def test_a_shallow_copy_runs_as_itself():
    plain, fused = converted(), converted()
    twofold.fuse(fused)
    for layer in (plain, fused):
        layer.original, layer.self_attn = layer.self_attn, copy.copy(layer.self_attn)
        layer.self_attn.scaling = 9.0
    assert_same(fused, plain)


def test_an_attention_function_is_given_the_module(monkeypatch):
    seen = {}

    def attend(module, q, k, v, *args, **kwargs):
        module.calls += 1
        seen[module] = isinstance(module, LlamaAttention)
        v = v + module.v_proj(ONES).view(2, 1, 16)
        return sdpa_attention_forward(module, q, k, v, *args, **kwargs)

    monkeypatch.setitem(transformers.AttentionInterface._global_mapping, "sdpa", attend)
    plain, fused = (converted(sets("self_attn.calls", 0)) for _ in "pf")
    twofold.fuse(fused)
    assert_same(fused, plain)
    assert (fused.self_attn.calls, seen.get(fused.self_attn)) == (1, True)
