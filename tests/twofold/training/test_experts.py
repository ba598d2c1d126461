import copy

import pytest
import torch

import twofold
from tests.twofold.nn.models import small
from twofold.common.formats import RECIPES
from twofold.common.reference import relative_error
from twofold.training import convert_for_training

# E4M3 rounds an operand by 2.7%, and E5M2 by 5.3%. A gradient passes up to three GEMMs.
ERROR = {"tensor": 0.11, "row": 0.08, "block": 0.08}


def experts_of(kind, device, recipe="block", **options):
    """Converted bf16 experts, and the same in float64 on transformers' own loop."""
    module = small(kind).model.layers[0].mlp.experts.to(device)
    module.config._experts_implementation = "eager"
    exact = copy.deepcopy(module).double()
    convert_for_training(module, recipe, **options)
    return module, exact


def batch(module, tokens, device):
    """Expert 1 gets no token."""
    logits = torch.randn(tokens, module.num_experts, device=device)
    logits[:, 1] = -torch.inf
    shares, ids = logits.softmax(-1).topk(2)
    x, dy = torch.randn(2, tokens, 256, device=device).bfloat16()
    return x, ids, shares, dy


def step(module, x, ids, shares, dy, forward=None):
    x, shares = x.detach().requires_grad_(), shares.detach().requires_grad_()
    y = (module if forward is None else forward)(x, ids, shares)
    return y.detach(), *torch.autograd.grad(y, [x, shares, *module.parameters()], dy)


def assert_close(found, expected, recipe):
    errors = [relative_error(*pair) for pair in zip(found, expected, strict=True)]
    assert all(error < ERROR[recipe] for error in errors), errors


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_every_gradient_is_close_to_float64(kind, recipe, device):
    module, exact = experts_of(kind, device, recipe)
    x, ids, shares, dy = batch(module, 333, device)
    found = step(module, x, ids, shares, dy)
    assert_close(found, step(exact, x.double(), ids, shares.double(), dy.double()), recipe)
    assert not any(gradient[1].any() for gradient in found[3:])


@pytest.mark.parametrize("recipe", ["tensor", "block"])
@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_an_id_outside_the_experts_adds_nothing(kind, recipe, device):
    module, exact = experts_of(kind, device, recipe)
    x, ids, shares, dy = batch(module, 129, device)
    dead = torch.rand(ids.shape, device=device) < 0.3
    outside = torch.tensor([-1, module.num_experts], device=device)
    found = step(module, x, ids.where(~dead, outside), shares.masked_fill(dead, torch.nan), dy)
    expected = [*step(exact, x.double(), ids, (shares * ~dead).double(), dy.double())]
    expected[2] *= ~dead
    assert_close(found, expected, recipe)


@pytest.mark.parametrize("tokens", [0, 1])
def test_few_tokens(tokens, device):
    module, _ = experts_of("qwen3_moe", device)
    x, ids, shares, dy = batch(module, tokens, device)
    y, dx, _, up, down = step(module, x, ids, shares, dy)
    assert y.shape == dx.shape == x.shape
    for gradient in (up, down):
        assert gradient.isfinite().all()
        assert gradient.flatten(1).any(1).nonzero().flatten().tolist() == sorted(ids.flatten())


@pytest.mark.parametrize("batch_invariant", [False, True])
def test_it_compiles_as_one_graph(batch_invariant, device):
    module, _ = experts_of("qwen3_moe", device, batch_invariant=batch_invariant)
    torch.compiler.reset()
    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(module, fullgraph=True, backend=backend)
    data = batch(module, 129, device)
    for ours, eager in zip(step(module, *data, compiled), step(module, *data), strict=True):
        assert relative_error(ours, eager.double()) < 0.03  # Fused, the activation rounds less.


@pytest.mark.parametrize(("kind", "recipe"), [("qwen3_moe", "block"), ("gpt_oss", "row")])
def test_the_forward_pass_has_the_served_models_bits(kind, recipe, device):
    module, exact = experts_of(kind, device, recipe, batch_invariant=True)
    served = torch.nn.ModuleDict({"experts": copy.deepcopy(module)})
    twofold.convert(served, recipe, batch_invariant=True)
    x, ids, shares, dy = batch(module, 129, device)
    found = step(module, x, ids, shares, dy)
    assert_close(found, step(exact, x.double(), ids, shares.double(), dy.double()), recipe)
    with torch.no_grad():
        for few in (slice(1), slice(5, 21), slice(None)):
            assert torch.equal(found[0][few], served.experts(x[few], ids[few], shares[few]))


@pytest.mark.parametrize("case", ["new limit", "own activation", "activation restored", "batched"])
def test_the_served_models_bits_for_an_fp32_input_under_autocast(case, device):
    module = llama_4s(device) if case == "batched" else experts_of("gpt_oss", device)[0]
    if case == "activation restored":
        module._apply_gate = lambda x: x[:, ::2].sin()
    convert_for_training(module.float(), batch_invariant=True)
    vars(module).pop("_apply_gate", None)
    if case == "new limit":
        module.limit = 0.1
    if case == "own activation":  # which `moe` cannot run
        module._apply_gate = lambda x: x[:, ::2].sin()
    served = torch.nn.ModuleDict({"experts": copy.deepcopy(module)})
    twofold.convert(served, "block", batch_invariant=True)
    inputs = [torch.randn(9, 256, device=device)]
    inputs += [] if case == "batched" else batch(module, 9, device)[1:3]
    with torch.autocast(device, torch.bfloat16):
        assert torch.equal(module(*inputs), served.experts(*inputs))


def scaled_gate(self, x):
    gate, up = x.chunk(2, -1)
    return torch.nn.functional.silu(gate) * up * self.scale


def opaque_gate(self, x):
    return scaled_gate(self, x) if len(x) else x


@pytest.mark.parametrize("gate", [scaled_gate, opaque_gate])
@torch.no_grad()
def test_the_served_forward_pass_follows_a_users_own_setting(gate, device):
    module = experts_of("qwen3_moe", device)[1].bfloat16()
    module.__class__ = type("Scaled", (type(module),), {"_apply_gate": gate})
    module.scale = 1.0
    convert_for_training(module, batch_invariant=True)
    inputs = batch(module, 9, device)[:3]
    before, module.scale = module(*inputs), 2.0
    assert relative_error(module(*inputs), 2 * before.double()) < 0.03


@pytest.mark.filterwarnings("error")
def test_as_many_blocks_of_tokens_as_experts_have_one_reading(device):
    module, _ = experts_of("gpt_oss", device)
    step(module, *batch(module, 9, device))


def llama_4s(device):
    from transformers.models.llama4 import Llama4TextConfig, modeling_llama4

    config = Llama4TextConfig(hidden_size=256, intermediate_size=128, num_local_experts=3)
    module = modeling_llama4.Llama4TextExperts(config).to(device, torch.bfloat16)
    for weight in module.parameters():
        torch.nn.init.normal_(weight, std=0.05)
    return module


@pytest.mark.parametrize("shape", [(10, 256), (6, 128)])
@pytest.mark.parametrize("convert", [convert_for_training, twofold.convert])
def test_llama_4s_experts_refuse_rows_that_they_cannot_share_out(shape, convert):
    convert(model := torch.nn.ModuleDict({"experts": llama_4s("meta")}))
    with pytest.raises(ValueError, match="rows of 256, and as many for each of the 3 experts"):
        model.experts(torch.ones(shape, device="meta"))


def test_llama_4s_experts(device):
    module = llama_4s(device)
    exact = copy.deepcopy(module).double()
    convert_for_training(module)

    def gradients(each, x, dy):
        return torch.autograd.grad(each(x.requires_grad_()), [x, *each.parameters()], dy)

    x, dy = torch.randn(2, 3 * 50, 256, device=device).bfloat16()
    expected = gradients(exact, x.double(), dy.double())
    assert_close(gradients(module, x, dy), expected, "block")


def test_widths_need_not_be_multiples_of_anything(device):
    sizes = {"hidden_size": 250, "moe_intermediate_size": 131, "num_hidden_layers": 1}
    module = small("qwen3_moe", **sizes).model.layers[0].mlp.experts.to(device)
    module.config._experts_implementation = "eager"
    exact = copy.deepcopy(module).double()
    convert_for_training(module)
    x, ids, shares, dy = batch(module, 129, device)
    x, dy = x[:, :250], dy[:, :250]
    expected = step(exact, x.double(), ids, shares.double(), dy.double())
    assert_close(step(module, x, ids, shares, dy), expected, "block")


def test_wrong_shapes_are_refused():
    module, _ = experts_of("qwen3_moe", "cpu")
    x, ids, shares, _ = batch(module, 5, "cpu")
    with pytest.raises(ValueError, match=r"must be \(T, 256\)"):
        module(x[:4], ids, shares)
    with pytest.raises(TypeError, match="top_k_index must be"):
        module(x, shares, shares)


@pytest.mark.L1
def test_a_cuda_graph_follows_new_routing():
    module, _ = experts_of("qwen3_moe", "cuda")
    data = batch(module, 333, "cuda")
    step(module, *data)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        found = step(module, *data)
    for old, new in zip(data, batch(module, 333, "cuda"), strict=True):
        old.copy_(new)
    graph.replay()
    assert all(map(torch.equal, found, step(module, *data)))
