"""On the GPU: the nodes that the fusion pass puts into vLLM's graphs."""

import pytest
import torch

import twofold
from tests.packed import KINDS, drawn
from tests.support import CUDA, RECIPES, same_bits
from twofold.common import program
from twofold.common.formats import QuantizedWeight
from twofold.integrations.vllm import fused_ops
from twofold.nn.weights import of_packed
from twofold.ops import fused
from twofold.ops.gated_mm import Gate
from twofold.ops.rms_norm_quantize import Norm

pytestmark = pytest.mark.L1


def layer(n, k, recipe):
    if recipe in KINDS:
        return [of_packed(twofold.pack(**drawn((n, k), **KINDS[recipe])).to(CUDA), None)]
    weight, scale = twofold.quantize(torch.randn(n, k, device=CUDA) / k**0.5, RECIPES[recipe][1])
    if recipe == "tensor":
        return [QuantizedWeight(recipe, weight, scale.view(1, 1), None, scale.new_tensor(0.05))]
    return [QuantizedWeight(recipe, weight, scale)]


@pytest.mark.wide  # Each case compiles a whole menu of GEMMs.
@pytest.mark.parametrize("recipe", ["tensor", "row", "block", "int4-128-bfloat16"])
def test_only_a_sites_first_call_compiles(monkeypatch, recipe):
    torch.manual_seed(0)
    monkeypatch.setattr(fused_ops, "sites_seen", set())
    up, down, mlp = layer(1024, 256, recipe), layer(256, 512, recipe), fused.gated_mlp
    gains, gate = torch.rand(256, device=CUDA).bfloat16(), Gate("silu", None, 1.0, 0.0)
    for rows in (300, 1, 17, 100, 5000):
        x, residual = torch.randn(2, rows, 256, device=CUDA).bfloat16()
        args = x, Norm(residual, gains, 1e-5, 0.5), up, down, gate, False, False
        found = fused_ops.NODES[mlp](7, *mlp.schema.flatten(args))
        monkeypatch.setattr(program, "build", lambda *_: pytest.fail("a kernel was not loaded"))
        assert all(map(same_bits, found, mlp(None, *args)))
