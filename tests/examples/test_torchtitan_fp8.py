"""torchtitan needs a newer torch than ours, so a stand-in has the shape of its 0.4 classes."""

import dataclasses
import importlib
import sys
from types import ModuleType

import pytest
import torch

from examples.torchtitan_fp8 import in_fp8
from tests.support import on_the_gpu_if_wide
from twofold.common.reference import relative_error
from twofold.training.modules import LINEAR_MIXINS, Fp8Module


class Linear(torch.nn.Linear):
    def __init__(self, k, n, stacked):
        super().__init__(k, n * stacked)
        self.weight = torch.nn.Parameter(self.weight.detach().view(stacked, n, k))
        self.bias = torch.nn.Parameter(self.bias.detach().view(stacked, n))

    def forward(self, input):
        return self._linear(input, self.weight, self.bias).unflatten(-1, self.bias.shape)

    def _linear(self, input, weight, bias):
        return torch.nn.functional.linear(input, weight.flatten(0, -2), bias.flatten())


class WithCollective(Linear):
    def forward(self, input):
        return super().forward(2 * input)


class WithAdapter(Linear):
    def _linear(self, input, weight, bias):
        return super()._linear(input, weight, bias) + 1


@dataclasses.dataclass(kw_only=True, slots=True)
class Config:
    width: int

    def build(self):
        torch.manual_seed(0)
        return torch.nn.Sequential(
            WithCollective(self.width, 128, 2), Linear(128, 64, 1), WithAdapter(64, 32, 1)
        )


@pytest.fixture
def _integration(monkeypatch):
    for name in (
        "",
        ".models",
        ".models.common",
        *(".models.common" + ".linear" * n for n in (1, 2)),
    ):
        monkeypatch.setitem(sys.modules, f"torchtitan{name}", module := ModuleType(name))
    module.Linear = Linear
    importlib.import_module("twofold.integrations.torchtitan")
    yield
    del sys.modules["twofold.integrations.torchtitan"], LINEAR_MIXINS[Linear._linear]


@pytest.mark.usefixtures("_integration")
@on_the_gpu_if_wide
def test_its_layers_keep_their_forward_and_multiply_in_fp8(place):
    models = [config.build().to(place) for config in (in_fp8(Config(width=256)), Config(width=256))]
    assert [isinstance(layer, Fp8Module) for layer in models[0]] == [True, True, False]
    x = torch.randn(40, 256, device=place)
    found = [torch.autograd.grad(each(x).square().sum(), each[0].weight)[0] for each in models]
    assert 0.005 < relative_error(found[0], found[1].double()) < 0.1
