"""Layers and models with 4-bit and MX weights."""

import copy
import io
import zlib

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import twofold
from tests.packed import packed_and_exact
from tests.support import on_the_gpu_if_wide, same_bits
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.common.bench import timing
from twofold.common.device import CARDS
from twofold.common.reference import relative_error
from twofold.nn import Linear
from twofold.nn.convert.restoring import follow_states
from twofold.nn.convert.swapping import projections, swap
from twofold.nn.weights import of_packed
from twofold.precompile import model_programs

INT4 = "int4-32-bfloat16-zero-points"
N, K = 72, 160


def layer_of(layout=INT4, device="cpu", seed=0, k=K):
    packed, exact = packed_and_exact((N, k), layout, device, seed)
    return Linear.from_quantized(packed, bias=torch.randn(N, device=device).bfloat16()), exact


def packed_pair(kind, layout, device):
    """A model of one packed layer, and the float model with its values."""
    plain = small(kind, device, num_hidden_layers=1)
    model = copy.deepcopy(plain)
    for seed, (name, module) in enumerate(list(plain.named_modules())):
        if (found := projections(module)) and name != "lm_head":
            weights = []
            for ours, each in zip(projections(model.get_submodule(name)), found, strict=True):
                packed, exact = packed_and_exact(each.weight.shape, layout, device, seed)
                each.weight.detach().copy_(exact)
                weights.append(of_packed(packed, ours.bias))
            swap(model, [name], weights, False)
    return model, plain


@pytest.mark.parametrize("layout", ["mxfp4", "mxfp8", INT4])
@on_the_gpu_if_wide
def test_only_the_input_is_rounded(layout, device):
    layer, exact = layer_of(layout, device)
    x = torch.randn(2, 5, K, device=device).bfloat16()
    wanted = twofold.dequantize(*twofold.quantize(x, "1x128")).double() @ exact.T + layer.bias
    assert relative_error(layer(x), wanted) < 2e-3
    assert torch.equal(layer.half().packed_weight().dequantize(torch.float64), exact)
    assert (layer.in_features, layer.out_features, layer.weight_shape) == (K, N, (N, K))


def test_bad_arguments_are_named(device):
    layer, _ = layer_of(device=device)
    with pytest.raises(ValueError, match="in_features=160"):
        layer(torch.ones(1, 192, device=device))  # which has as many bytes
    with pytest.raises(ValueError, match="takes no scale"):
        Linear.from_quantized(layer.packed_weight(), 1.0)
    with pytest.raises(ValueError, match=r"must be \(N, K\)"):
        Linear.from_quantized(layer.packed_weight().mT)


def test_it_runs_in_grad_mode_but_has_no_backward_pass(device):
    layer, x = layer_of(device=device)[0], torch.ones(3, K, device=device).bfloat16()
    y = layer(x.clone().requires_grad_())
    assert same_bits(y.detach(), layer(x))
    with pytest.raises(RuntimeError, match="4-bit or MX weights has no backward pass"):
        y.sum().backward()


def test_the_state_and_pickles_keep_the_bits():
    (layer, exact), (other, _) = layer_of(), layer_of(seed=1)
    assert layer.state_dict()["_extra_state"][0] == 2
    other.load_state_dict(layer.state_dict())
    torch.save(layer, file := io.BytesIO())
    file.seek(0)
    for each in (other, torch.load(file, weights_only=False)):
        assert torch.equal(each.packed_weight().dequantize(torch.float64), exact)


@pytest.mark.parametrize(
    ("format", "zeros", "digest"),
    [
        ("mxfp4", False, 3495651754),
        ("mxfp8", False, 801400396),
        ("int4", True, 2471417304),
        ("int4", False, 3769230084),
    ],
)
def test_the_stored_order_is_that_of_version_2(format, zeros, digest):
    """A state_dict holds `pack`'s bytes. A new order needs a new version, and a migration."""
    codes = (torch.arange(16 * 160) * 37 % 101).to(torch.uint8).view(16, 160)
    data = codes.view(torch.float8_e4m3fn) if format == "mxfp8" else codes[:, :80]
    scale = codes[:, :5].half() if format == "int4" else codes[:, :5] % 7 + 120
    zero_point = (codes[:, 5:10] % 8).to(torch.int8) if zeros else None
    state = Linear.from_quantized(
        twofold.pack(data, scale, format, zero_point=zero_point)
    ).state_dict()
    assert zlib.crc32(b"".join(x.numpy().tobytes() for x in state.values())) == digest


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (
            lambda: layer_of("int4-32-float16-zero-points")[0],
            "layer's is packed as int4-32-float16",
        ),
        (lambda: layer_of(k=192)[0], "with K=160, but the layer's is packed as .* with K=192"),
        (lambda: Linear(K, N, recipe="block"), "but the layer's is FP8"),
        (lambda: torch.nn.Linear(K, N), "without its scale"),
    ],
)
def test_a_layer_of_another_form_refuses_the_state(make, words):
    before = copy.deepcopy((other := make()).state_dict())
    with pytest.raises(RuntimeError, match=words):
        other.load_state_dict(layer_of(seed=1)[0].state_dict(), strict=False)
    assert all(same_bits(x, before[key]) for key, x in other.state_dict().items())


def test_a_float_layer_of_a_converted_model_takes_the_saved_form():
    model, plain = packed_pair("qwen3_moe", "mxfp4", "cpu")
    follow_states(plain, False)
    plain.load_state_dict(state := model.state_dict())
    assert all(same_bits(x, state[key]) for key, x in plain.state_dict().items())


@pytest.mark.parametrize(("kind", "layout"), [("qwen2", INT4), ("gpt_oss", "mxfp4")])
@on_the_gpu_if_wide
@torch.no_grad()
def test_a_model_runs_fused_and_compiled(kind, layout, device):
    (model, plain), ids = packed_pair(kind, layout, device), tokens(device, 1, 8)
    found = model(ids).logits
    assert typical_error(found, plain(ids).logits) < 0.15
    report = twofold.fuse(model)
    assert "model.layers.0.self_attn" in report.fused
    assert kind != "qwen2" or not report.skipped
    assert typical_error(fused := model(ids).logits, found) < 0.07
    torch.compiler.reset()
    model.model.layers[0].compile(backend="aot_eager", fullgraph=True)
    assert same_bits(model(ids, use_cache=False).logits, fused)


@on_the_gpu_if_wide
@torch.no_grad()
def test_experts_run_alike_step_by_step(device):
    experts = packed_pair("qwen3_moe", INT4, device)[0].model.layers[0].mlp.experts
    x = torch.randn(9, 256, device=device).bfloat16()
    weights, ids = torch.rand(9, 12, device=device).topk(2)
    assert experts.moe_arguments()
    at_once = experts(x, ids, weights)
    experts.up.register_forward_hook(lambda *_: None)
    assert relative_error(experts(x, ids, weights), at_once.double()) < 0.03


@on_the_gpu_if_wide
@torch.no_grad()
def test_it_has_the_flops_of_its_float_form(device):
    def flops(model):
        model.set_attn_implementation("eager")  # torch 2.11 cannot count SDPA with shared KV heads.
        with FlopCounterMode(display=False) as counter:
            model(tokens(device, 1, 8))
        return counter.get_total_flops()

    model, plain = packed_pair("qwen3_moe", "mxfp4", device)
    twofold.convert(plain, "block")
    assert flops(model) == flops(plain)


@on_the_gpu_if_wide
@torch.no_grad()
def test_lora_adds_its_update(device):
    peft = pytest.importorskip("peft")
    model, ids = packed_pair("llama", INT4, device)[0], tokens(device, 1, 8)
    layer, x = model.model.layers[0].self_attn.q_proj, torch.randn(3, 256, device=device).bfloat16()
    config = peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False)
    wrapper = peft.get_peft_model(model, config).base_model.model.model.layers[0].self_attn.q_proj
    update = x.float() @ wrapper.get_delta_weight("default").float().T
    assert relative_error(wrapper(x), layer(x).double() + update) < 5e-3
    assert model(ids).logits.isfinite().all()
    with pytest.raises(ValueError, match="cannot be merged"):
        wrapper.merge()


@pytest.mark.parametrize("kind", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_it_launches_only_what_is_listed(fake_gpu, kind):
    model = packed_pair(kind, "mxfp4", "cpu")[0]
    twofold.fuse(model)
    listed = model_programs(model, CARDS["H100"], torch.bfloat16, backward=True)
    for length in (1, 40, 300):
        model.model(tokens("cpu", 1, length))
    assert {launch.program for launch in fake_gpu.launched} <= set(listed)
    with pytest.raises(ValueError, match=r"Hopper|sm_100"):
        model_programs(model, CARDS["B200"], torch.bfloat16)


@pytest.mark.L1
def test_a_graph_replays_it():
    layer, x = layer_of(device="cuda")[0], torch.zeros(3, K, device="cuda").bfloat16()
    y = layer(x)
    graph = timing.capture([lambda: y.copy_(layer(x))])
    x.normal_()
    graph.replay()
    assert same_bits(y, layer(x))
