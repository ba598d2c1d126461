import copy

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import twofold
from tests.support import label, quantised_by_definition
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.formats import RECIPES
from twofold.common.reference import relative_error
from twofold.training import convert_for_training, shared_input

BF16 = torch.bfloat16
every_recipe = pytest.mark.parametrize("recipe", RECIPES)
OTHERS = [pytest.param(name, marks=pytest.mark.wide) for name in ("tensor", "row")]
block_first = pytest.mark.parametrize("recipe", ["block", *OTHERS])


def layer_of(k, n, recipe, device, dtype=BF16, bias=True, **options):
    layer = torch.nn.Linear(k, n, bias, device, dtype)
    convert_for_training(layer, recipe, **options)
    return layer


def data_for(layer, *tokens):
    like = {"device": layer.weight.device, "dtype": BF16}
    x = torch.randn(*tokens, layer.in_features, **like).requires_grad_()
    return x, torch.randn(*tokens, layer.out_features, **like)


def step(layer, x, dy, forward=None):
    y = (layer if forward is None else forward)(x)
    return y.detach(), *torch.autograd.grad(y, [x, *layer.parameters()], dy)


def assert_same(these, those):
    assert [torch.equal(*pair) for pair in zip(these, those, strict=True)] == [True] * len(these)


def by_definition(recipe, x, weight, dy):
    """y, dx and dw in float64, from operands that are rounded as the recipe says."""
    of_x, of_weight = RECIPES[recipe]

    def rounded(t, granularity, dtype=E4M3):
        return twofold.dequantize(*quantised_by_definition(t, granularity, dtype), torch.float64)

    of_dy = of_x, E5M2 if recipe == "tensor" else E4M3
    return (
        rounded(x, of_x) @ rounded(weight, of_weight).T,
        rounded(dy, *of_dy) @ rounded(weight.T, of_weight).T,
        rounded(dy.T, *of_dy) @ rounded(x.T, of_x).T,
    )


SHAPES = [(129, 256, 384), (5743, 256, 384), (1, 256, 384), (77, 131, 250)]


@pytest.mark.parametrize(
    ("mnk", "recipe"),
    [
        pytest.param(mnk, recipe, marks=[pytest.mark.wide] * (recipe != "block" and i > 1))
        for i, mnk in enumerate(SHAPES)
        for recipe in RECIPES
    ],
    ids=label,
)
@torch.no_grad()
def test_all_three_products_follow_the_recipe(mnk, recipe, device):
    layer = layer_of(mnk[2], mnk[1], recipe, device)
    x, dy = data_for(layer, mnk[0])
    with torch.enable_grad():
        found = step(layer, x, dy)
    y, dx, dw = by_definition(recipe, x, layer.weight, dy)
    for ours, exact in zip(found, (y + layer.bias, dx, dw, dy.double().sum(0)), strict=True):
        assert relative_error(ours, exact) < 2.5e-3  # Rounding to bf16 costs 1.7e-3.


@block_first
def test_fp32_weights_under_autocast(recipe, device):
    layer = layer_of(384, 256, recipe, device, torch.float32)
    x, dy = data_for(layer, 3, 700)
    x = x.detach().float().requires_grad_()
    y, dx, dw, dbias = step(layer, x, dy, torch.autocast(device, BF16)(layer))
    assert [each.dtype for each in (y, dx, dw, dbias)] == [BF16, *[torch.float32] * 3]
    exact = by_definition(recipe, x.detach().flatten(0, 1), layer.weight.detach(), dy.flatten(0, 1))
    assert relative_error(dw, exact[2]) < 3e-4  # Without promotion it would be over 1e-3.


@every_recipe
def test_no_tokens(recipe, device):
    layer = layer_of(384, 256, recipe, device)
    y, dx, dw, dbias = step(layer, *data_for(layer, 0))
    assert (y.shape, dx.shape) == ((0, 256), (0, 384))
    assert not dw.any() and not dbias.any()


@every_recipe
@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_bad_gradient_reaches_the_results(value, recipe, device):
    layer = layer_of(384, 256, recipe, device)
    x, dy = data_for(layer, 129)
    dy[128, 7] = value
    _, dx, dw, _ = step(layer, x, dy)
    assert not dx[128].isfinite().any() and not dw[7].isfinite().any()


@every_recipe
def test_no_fp8_weight_outlives_an_update(recipe, device):
    layer = layer_of(384, 256, recipe, device)
    x, dy = data_for(layer, 129)
    layer(x).backward(dy)
    torch.optim.SGD(layer.parameters(), lr=0.01).step()
    fresh = layer_of(384, 256, recipe, device)
    fresh.load_state_dict(layer.state_dict())
    assert_same(step(layer, x, dy), step(fresh, x, dy))


@every_recipe
def test_only_fp8_is_saved_and_nothing_for_a_frozen_weight(recipe, device):
    def saved_bytes():
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
            layer(x).backward(dy)
        return sum(t.nbytes for t in saved if t.numel() > 1 and t is not layer.weight)

    layer = layer_of(384, 256, recipe, device)
    x, dy = data_for(layer, 129)
    assert x.numel() <= saved_bytes() < 1.1 * x.numel()
    layer.requires_grad_(False)
    assert saved_bytes() == 0


def test_layers_with_one_input_save_it_once_until_it_changes(device):
    first, second = (layer_of(384, 256, "block", device) for _ in range(2))
    x, saved = data_for(first, 129)[0] * 1, []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        first(x), second(x)
        changed = second(x.mul_(3))
    fp8 = [t.data_ptr() for t in saved if t.dtype == E4M3]
    assert fp8[0] == fp8[1] != fp8[2]
    assert torch.equal(changed, second(x.detach()))
    del x, changed
    assert not shared_input._last


class Refill(torch.autograd.Function):
    """As a kernel that writes to a workspace, which autograd does not see."""

    @staticmethod
    def forward(ctx, x, workspace):
        workspace[0].data.copy_(x)
        return workspace[0]


@pytest.mark.parametrize("case", ["same layer", "after backward", "new memory", "workspace"])
def test_a_change_that_leaves_the_version_alone_is_seen(case, device):
    first, second = (layer_of(384, 256, "block", device) for _ in range(2))
    leaf, dy = data_for(first, 9)
    x = leaf * 1
    y = first(x)
    if case == "new memory":
        x.data = x.data * 3
    elif case == "workspace":
        x = Refill.apply(leaf * 3, [x])
    else:
        if case == "after backward":
            y.backward(dy)
        x.data.mul_(3)
    layer = first if case == "same layer" else second
    assert torch.equal(layer(x), layer(x.detach()))


@pytest.mark.parametrize("tokens", [(9,), (2, 9)])
def test_a_hook_on_the_output_survives_a_change_in_place(tokens, device):
    layer, seen = layer_of(384, 256, "block", device), []
    x, dy = data_for(layer, *tokens)
    y = layer(x)
    y.register_hook(seen.append)
    y.mul_(2).backward(dy)
    assert_same(seen, [2 * dy])


@block_first
def test_offloading_and_a_second_backward_pass_give_the_same_bits(recipe, device):
    layer = layer_of(384, 256, recipe, device)
    x, dy = data_for(layer, 129)
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.to("cpu", copy=True).contiguous(), lambda t: t.to(device)
    ):
        y = layer(x)
    for _ in range(2):
        found = torch.autograd.grad(y, [x, *layer.parameters()], dy, retain_graph=True)
        assert_same(found, step(layer, x, dy)[1:])


def test_checkpointing_and_accumulation(device):
    layer = layer_of(384, 256, "block", device)
    x, dy = data_for(layer, 129)
    expected = step(layer, x, dy)[2]
    for reentrant in (False, True):
        checkpoint(layer, x, use_reentrant=reentrant).backward(dy)
    assert torch.equal(layer.weight.grad, 2 * expected)


def test_views_and_changes_in_place(device):
    layer = layer_of(384, 256, "block", device)
    x, dy = data_for(layer, 129)
    columns = x.detach().T.contiguous().requires_grad_()
    layer(columns.T).mul_(2).sum().backward()
    assert_same([columns.grad.T, layer.weight.grad], step(layer, x, torch.full_like(dy, 2))[1:3])


def test_a_double_backward_is_refused(device):
    layer = layer_of(384, 256, "block", device)
    x, _ = data_for(layer, 129)
    with pytest.raises(RuntimeError, match="no double backward"):
        torch.autograd.grad(layer(x).sum(), x, create_graph=True)


def test_a_wrong_input_is_refused():
    layer = layer_of(384, 256, "block", "cpu")
    with pytest.raises(ValueError, match="in_features=384"):
        layer(torch.ones(3, 128))
    with pytest.raises(TypeError, match="the input must be"):
        layer(torch.ones(3, 384, dtype=torch.int32))
    with pytest.raises(TypeError, match="the input must be"):
        layer([1.0])
    with pytest.raises(ValueError, match="the layer's weight is on cpu, but the input is on meta"):
        layer(torch.ones(3, 384, device="meta"))
    with pytest.raises(RuntimeError, match=r"torch\.func's transforms"):
        torch.vmap(layer)(torch.ones(3, 384))
    with pytest.raises(TypeError, match="the layer's weight must be"):
        layer.double()(torch.ones(3, 384))


@block_first
def test_it_compiles_with_a_dynamic_token_count(recipe, device):
    layer = layer_of(384, 256, recipe, device, bias=False)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=backend)
    for tokens in (129, 5743):
        x, dy = data_for(layer, tokens)
        assert_same(step(layer, x, dy, compiled), step(layer, x, dy))


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_the_forward_pass_has_the_served_models_bits(recipe, device):
    layer = layer_of(4096, 256, recipe, device, batch_invariant=True)
    served = torch.nn.Sequential(copy.deepcopy(layer))
    assert twofold.convert(served, recipe, batch_invariant=True).converted == ["0"]
    x, _ = data_for(layer, 300)
    y = layer(x)
    with torch.no_grad():
        assert_same([y[:1], y[5:21], y], [served(x[:1]), served(x[5:21]), served(x)])


def test_the_served_models_bits_for_an_fp32_input_under_autocast(device):
    layer = layer_of(384, 256, "block", device, torch.float32, batch_invariant=True)
    served = twofold.nn.Linear.from_float(layer, "block", batch_invariant=True)
    x = torch.randn(9, 384, device=device, requires_grad=True) * 1
    copy.deepcopy(layer)(x)  # With no autocast, it quantises x otherwise, so must not share.
    with torch.autocast(device, BF16):
        assert torch.equal(layer(x), served(x))


def test_few_recordings_serve_every_token_count(fake_gpu):
    layer = layer_of(384, 256, "block", "cpu")
    for tokens in range(300, 340):
        step(layer, *data_for(layer, tokens))
    assert fake_gpu.recordings <= 12


@pytest.mark.L1
@every_recipe
def test_a_cuda_graph_follows_new_data_and_weights(recipe):
    layer = layer_of(384, 256, recipe, "cuda")
    x, dy = data_for(layer, 129)
    step(layer, x, dy)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(layer, x, dy)
    with torch.no_grad():
        for each in (x, dy, layer.weight):
            each.normal_()
    graph.replay()
    assert_same(found, step(layer, x, dy))
