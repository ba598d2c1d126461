import pytest
import torch
from torch import nn

import twofold
from tests.twofold.nn import sweep
from tests.twofold.nn.models import small


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.read, self.off = nn.Linear(32, 32), nn.Linear(16, 16), False
        self.stack = nn.ModuleList([self.read])

    def helper(self, layer):
        return layer.weight.float()

    @property
    def kind(self):
        return self.read.weight.dtype


def function(owner):
    return owner.read.weight


class Direct(Base):
    def forward(self, x):
        return self.plain(x @ self.read.weight.T).to(self.plain.weight.device).size()


class Alias(Base):
    def forward(self, x):
        layer = self.read
        return x.to(layer.weight.dtype), self.plain.weight.shape, self.plain.bias


class Loop(Base):
    def forward(self, x):
        return [layer.weight for _, layer in enumerate(self.stack)]


class Indexed(Base):
    def forward(self, x):
        if self.off and self.training:
            return self.plain.weight
        return self.stack[0].weight if self.training else x


class Method(Base):
    def forward(self, x):
        return self.helper(layer=self.read)


class Function(Base):
    @torch.no_grad()
    def forward(self, x):
        return function(self)


class Property(Base):
    def forward(self, x):
        return x.to(self.kind)


class Inherited(Property):
    def forward(self, x):
        return super().forward(x)


class First(Base):
    def forward(self, x):
        return x.to(next(self.stack.parameters()).dtype).to(next(self.parameters()).device)


class FirstOfIter(Base):
    def forward(self, x):
        device = next(iter(self.parameters())).device
        return x.to(device, next(iter(self.stack.parameters())).dtype)


class FirstOfLoop(Base):
    def forward(self, x):
        return x.to(next(each.dtype for _, each in self.stack.named_parameters()))


exec("class NoSource(Base):\n def forward(self, x): return x @ self.read.weight")


@pytest.mark.parametrize("kind", [*Base.__subclasses__(), Inherited])
def test_a_weight_that_code_reads_is_left(kind):
    with torch.device("meta"):
        model = kind()
    converted, skipped = twofold.convert(model, include="*")
    assert converted == ["plain"]
    assert skipped["read"].endswith("reads its weight directly")


@pytest.mark.parametrize(
    "take", [lambda x: setattr(x, "data", torch.empty(0)), lambda x: x.untyped_storage().resize_(0)]
)
@pytest.mark.filterwarnings("ignore:convert left")
def test_a_placeholder_is_not_quantised(take):
    model = nn.Sequential(nn.Linear(16, 16))
    take(model[0].weight)
    assert twofold.convert(model).skipped == {"0": "its weight is offloaded or sharded"}
    with pytest.raises(ValueError, match="offloaded or sharded"):
        twofold.nn.Linear.from_float(model[0])


def test_a_router_is_left_wherever_its_name_is():
    skipped = twofold.convert(small("hunyuan_v1_moe", "meta")).skipped
    assert skipped["model.layers.0.mlp.gate.wg"] == "it is a router"


def test_dotted_entries_are_kept_in_fp32():
    model = small("llama", "meta")
    model._keep_in_fp32_modules = {"self_attn.k_proj", "proj"}
    model.model._keep_in_fp32_modules_strict = {"0.self_attn.v_proj.weight"}
    kept = {x for x, why in twofold.convert(model).skipped.items() if "fp32" in why}
    ends = "0.self_attn.k_proj", "1.self_attn.k_proj", "0.self_attn.v_proj"
    assert kept == {f"model.layers.{end}" for end in ends}


@pytest.mark.filterwarnings("error:convert left")
def test_only_a_surprise_gets_a_warning():
    twofold.convert(small("llama", "meta", vocab_size=50000), skip="mlp")
    with torch.device("meta"), pytest.warns(UserWarning, match="no FP8 form of a Conv2d"):
        twofold.convert(nn.Sequential(nn.Conv2d(16, 16, 3), nn.Linear(16, 16)))


@pytest.mark.parametrize(
    "kind",
    [
        *("mamba", "siglip2", "wavlm", "deepseek_v32", "falcon", "llama4_text", "bloom", "t5"),
        pytest.param("*", marks=pytest.mark.wide),
    ],
)
def test_an_architecture_runs_once_converted(kind):
    results = sweep.run(sweep.architectures() if kind == "*" else [kind])
    assert {each["status"] for each in results.values()} - {"not built"} == {"ok"}, results


def test_a_users_forward_is_not_converted_away(monkeypatch):
    def skipped(change):
        layer = small("qwen3_moe", "meta", num_hidden_layers=1).model.layers[0]
        change(layer.self_attn.q_proj, layer.mlp.experts)
        return [name for name, why in twofold.convert(layer).skipped.items() if "forward" in why]

    def subclass(_, experts):
        experts.__class__ = type("Mine", (type(experts),), {"forward": lambda self, x, *_: x})

    assert skipped(lambda x, _: setattr(x, "forward", x.forward)) == []
    assert skipped(lambda x, _: setattr(x, "forward", torch.neg)) == ["self_attn.q_proj"]
    assert skipped(subclass) == ["mlp.experts"]
    assert skipped(lambda _, x: monkeypatch.setattr(type(x), "forward", abs)) == ["mlp.experts"]


def test_backward_hooks_stay_in_force(monkeypatch):
    monkeypatch.setattr("twofold.nn.layer.linear", lambda x, *_: 2 * x)
    model, seen = torch.nn.Sequential(torch.nn.Linear(16, 16, device="meta")), []
    model[0].register_full_backward_pre_hook(lambda *_: seen.append("before"))
    model[0].register_full_backward_hook(lambda *_: seen.append("after"))
    twofold.convert(model)
    model(torch.empty(2, 16, device="meta", requires_grad=True)).sum().backward()
    assert seen == ["before", "after"]
