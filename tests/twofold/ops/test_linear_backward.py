import copy

import pytest
import torch

import twofold
from tests.support import FORMS
from tests.twofold.nn.models import small
from tests.twofold.training.test_experts import batch
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.common.reference import relative_error


def frozen(k, n, form, on):
    """A layer, and the weight that it stands for."""
    weight = (100 * torch.randn(n, k, device=on)).clamp(-448, 448).to(E4M3)
    scale = 1e-4 * (0.1 + torch.rand(FORMS[form](n, k), device=on))
    layer = twofold.nn.Linear.from_quantized(weight, scale, torch.zeros(n, device=on).bfloat16())
    return layer, twofold.dequantize(weight, scale, torch.float64)


@pytest.mark.parametrize("form", ["tensor", "row", "128x128", "1x128"])
@pytest.mark.parametrize(("k", "n"), [(384, 256), (250, 131)])
def test_the_input_and_the_bias_get_their_gradients(k, n, form, device):
    layer, weight = frozen(k, n, form, device)
    layer.bias.requires_grad_()
    x = torch.randn(3, 43, k, device=device).bfloat16().requires_grad_()
    dy = torch.randn(3, 43, n, device=device).bfloat16()
    layer(x).backward(dy)
    # Rounding dy costs 2.7%. Only a weight with 1x128 scales is rounded again.
    assert relative_error(x.grad, dy.double() @ weight) < (0.04 if form == "1x128" else 0.03)
    assert relative_error(layer.bias.grad, dy.double().sum((0, 1))) < 3e-3


@pytest.mark.parametrize("compiled", [False, True])
def test_an_adapter_on_the_first_of_two_frozen_layers(compiled, device):
    (first, _), (second, weight) = (
        frozen(384, 256, "128x128", device),
        frozen(256, 384, "row", device),
    )
    x, dy = torch.randn(2, 129, 384, device=device).bfloat16()
    adapter = torch.zeros(384, 256, device=device).bfloat16().requires_grad_()

    def model(x):
        return second(first(x) + x @ adapter)

    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    (torch.compile(model, fullgraph=True, backend=backend) if compiled else model)(x).backward(dy)
    assert relative_error(adapter.grad, x.double().T @ dy.double() @ weight) < 0.03


@pytest.mark.parametrize("recipe", RECIPES)
def test_converted_experts_pass_a_gradient(recipe, device):
    mlp = small("qwen3_moe").model.layers[0].mlp.to(device)
    mlp.experts.config._experts_implementation = "eager"
    exact = copy.deepcopy(mlp.experts).double()
    x, ids, shares, dy = batch(exact, 333, device)
    twofold.convert(mlp, recipe)

    def gradients(module, x, shares):
        leaves = x.requires_grad_(), shares.requires_grad_()
        return torch.autograd.grad(module(x, ids, shares), leaves, dy.to(x.dtype))

    expected = gradients(exact, x.double(), shares.double())
    for pair in zip(gradients(mlp.experts, x, shares), expected, strict=True):
        assert relative_error(*pair) < 0.08


@pytest.mark.parametrize("name", ["weight", "weight_scale"])
def test_a_frozen_tensor_that_needs_a_gradient_is_an_error(name, device):
    layer, _ = frozen(384, 256, "128x128", device)
    getattr(layer, name).requires_grad_()
    y = layer(torch.randn(129, 384, device=device).bfloat16())
    with pytest.raises(RuntimeError, match=f"layer's {name} requires a gradient"):
        y.sum().backward()


def test_a_weight_that_changes_before_the_backward_pass_is_an_error(device):
    layer, _ = frozen(384, 256, "128x128", device)
    y = layer(torch.randn(129, 384, device=device).bfloat16().requires_grad_())
    layer.load_state_dict(frozen(384, 256, "128x128", device)[0].state_dict())
    with pytest.raises(RuntimeError, match="weight was changed in place"):
        y.sum().backward()


def test_a_layer_that_was_made_in_inference_mode(device):
    with torch.inference_mode():
        layer, weight = frozen(384, 256, "row", device)
    x = torch.randn(129, 384, device=device).bfloat16().requires_grad_()
    layer(x).sum().backward()
    assert relative_error(x.grad, weight.clone().sum(0).expand_as(x)) < 0.04


def test_a_double_backward_is_refused(device):
    layer, _ = frozen(384, 256, "128x128", device)
    x = torch.randn(129, 384, device=device).bfloat16().requires_grad_()
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)
