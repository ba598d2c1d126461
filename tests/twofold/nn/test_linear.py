import copy
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import twofold
from tests.support import (
    CUDA,
    ROOT,
    assert_right,
    label,
    launches,
    quantised_by_definition,
    randn,
    same_bits,
)
from twofold.common.dtypes import E4M3, FLOATS
from twofold.common.formats import RECIPES
from twofold.common.kernel.quantize import Quantize
from twofold.hopper.kernel.dense_gemm.kernel import HopperGemm
from twofold.nn import Linear
from twofold.ops import QuantizeOp, ScaledMmOp, use_kernels

L1 = pytest.mark.L1
VERSION_1 = ROOT / "tests/twofold/nn/linear-v1.safetensors"


def parts(n, k, recipe, device="cpu"):
    """A weight whose rows and blocks differ in size, its scale, and a bias."""
    rng = torch.Generator().manual_seed(n + k)
    weight = (
        torch.randn(n, k, generator=rng)
        * torch.linspace(1, 9, n)[:, None]
        * torch.linspace(1, 9, k)
    )
    data, scale = quantised_by_definition(weight / 1000, RECIPES[recipe][1])
    bias = torch.randn(n, generator=rng).bfloat16()
    return data.to(device), scale.contiguous().to(device), bias.to(device)


def make(n, k, recipe, device="cpu", **options):
    return Linear.from_quantized(*parts(n, k, recipe, device), **options)


def assert_computes(layer, x):
    """Twice, as a repeated call takes a shorter way."""
    y, rows = layer(x), x.detach().reshape(-1, x.shape[-1])
    assert (y.shape, y.dtype) == ((*x.shape[:-1], layer.out_features), x.dtype)
    assert same_bits(layer(x), y)
    if (scale := layer.input_scale) is None:
        a, scale = quantised_by_definition(rows, RECIPES[layer.recipe][0])
    else:
        a = (rows.float() / scale).clamp(-448, 448).to(E4M3)
    bias = 0.0 if layer.bias is None else layer.bias.double()
    assert_right(y.view(len(rows), -1), a, layer.weight.t(), scale, layer.weight_scale.t(), bias)


def same_state(one, other):
    return one.keys() == other.keys() and all(same_bits(one[key], other[key]) for key in one)


@pytest.mark.parametrize("recipe", RECIPES)
def test_from_quantized_copies_nothing(recipe):
    given = parts(320, 384, recipe)
    layer = Linear.from_quantized(*given)
    held = layer.weight, layer.weight_scale, layer.bias
    assert [x.data_ptr() for x in held] == [x.data_ptr() for x in given]
    assert (layer.recipe, layer.in_features, layer.out_features) == (recipe, 384, 320)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"weight": torch.ones(320, 384)}, "weight must be one of torch.float8"),
        ({"weight": torch.ones(384).to(E4M3)}, "weight must be (N, K)"),
        ({"scale": torch.ones(3)}, "repeat the scales so that each row has its own"),
        ({"scale": torch.ones(2, 3)}, "scale of shape (2, 3) does not fit"),
        ({"scale": torch.ones(320, device="meta")}, "scale is on meta"),
        ({"scale": None}, "scale must be a tensor or a float"),
        ({"bias": torch.ones(384)}, "bias must have shape (320,)"),
        ({"input_scale": torch.ones(2)}, "input_scale must be one number"),
        ({"input_scale": 0.0}, "input_scale must be finite and above 0"),
        ({"scale": 1.0, "batch_invariant": True}, "depends on the whole batch"),
    ],
)
def test_bad_tensors_are_named(change, words):
    given = dict(zip(("weight", "scale", "bias"), parts(320, 384, "row"), strict=True))
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        Linear.from_quantized(**given | change)


@pytest.mark.parametrize("dim", [0, 1])
@pytest.mark.parametrize("inference", [False, True])
def test_a_shard_is_right_or_refused(dim, inference):
    with torch.inference_mode(inference):
        weight, scale, _ = parts(576, 576, "block")
        whole = twofold.dequantize(weight, scale)
        for start in range(0, 576, 64):
            for stop in range(start + 64, 577, 64):
                shard, blocks = weight.narrow(dim, start, stop - start), -(-stop // 128)
                scales = scale.narrow(dim, start // 128, blocks - start // 128)
                if start % 128:
                    with pytest.raises(ValueError, match=r"scale block of 128|cuts a block"):
                        Linear.from_quantized(shard, scales)
                else:
                    layer = Linear.from_quantized(shard, scales)
                    found = twofold.dequantize(layer.weight, layer.weight_scale)
                    assert torch.equal(found, whole.narrow(dim, start, stop - start))


def test_a_copied_shard_is_known_by_its_scale():
    weight, scale, _ = parts(128, 384, "block")
    with pytest.raises(ValueError, match="may start inside a scale block"):
        Linear.from_quantized(weight[:, 192:].contiguous(), scale[:, 1:])


def test_whole_weights_in_one_buffer_are_not_shards():
    weight, scale, _ = parts(192, 256, "block")
    stack, flat = torch.stack([weight, weight]), torch.cat([weight.flatten()] * 2)
    for view in (stack[1], flat[weight.numel() :].view(192, 256)):
        assert Linear.from_quantized(view, scale).weight.data_ptr() == view.data_ptr()


@pytest.mark.parametrize(
    "cast", [lambda m: m.half(), lambda m: m.to(torch.float16), lambda m: m.type(torch.float16)]
)
def test_a_cast_reaches_only_the_bias(cast):
    layer = make(32, 256, "row", input_scale=1e-9)
    before = copy.deepcopy(layer.state_dict())
    cast(torch.nn.Sequential(layer))
    assert same_state(layer.state_dict(), before | {"bias": before["bias"].half()})
    layer.to("meta", torch.bfloat16)
    held = layer.weight, layer.weight_scale, layer.input_scale, layer.bias
    assert [x.dtype for x in held] == [E4M3, torch.float32, torch.float32, torch.bfloat16]
    assert all(x.is_meta for x in held)


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("static", [None, 0.5])
@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_the_state_survives_safetensors(tmp_path, recipe, static, device):
    weight, scale, bias = parts(144, 384, recipe)
    shard = weight[:, :256], scale[:, :2] if recipe == "block" else scale
    saved = torch.nn.Sequential(Linear.from_quantized(*shard, bias, input_scale=static))
    save_file(saved.state_dict(), tmp_path / "x")
    fresh = torch.nn.Sequential(Linear(256, 144, True, device, torch.bfloat16, recipe=recipe))
    fresh.load_state_dict(load_file(tmp_path / "x"), assign=device == "meta")
    torch.save(saved, tmp_path / "whole")
    for model in (fresh, copy.deepcopy(saved), torch.load(tmp_path / "whole", weights_only=False)):
        assert same_state(model.state_dict(), saved.state_dict())


def test_a_version_1_state_opens_whole():
    layer = Linear(256, 2, recipe="block")
    layer.load_state_dict(load_file(VERSION_1))
    weight = twofold.dequantize(layer.weight, layer.weight_scale)
    assert weight[:, [0, 255]].tolist() == [[0.25, 3.0], [-0.5, -6.0]]
    assert (layer.bias.tolist(), layer.input_scale.item()) == ([1.0, -1.0], 0.125)
    assert same_state(layer.state_dict(), load_file(VERSION_1))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"_extra_state": torch.tensor([3, 2])}, "format version 3"),
        ({"_extra_state": torch.tensor([1, 1])}, "the recipe 'row', but the layer has 'block'"),
        ({"_extra_state": None}, "not the state of a twofold layer"),
        ({"weight": torch.ones(2, 256)}, "weight must be torch.float8_e4m3fn"),
        ({"weight_scale": torch.ones(1, 2).half()}, "weight_scale must be torch.float32"),
        ({"weight_scale": None}, "weight_scale is missing"),
        ({"input_scale": torch.ones(2)}, "input_scale must be"),
        ({"bias": torch.ones(3)}, "bias must have shape (2,)"),
    ],
)
def test_another_state_is_refused_and_changes_nothing(change, words):
    layer = Linear(256, 2, recipe="block")
    before = copy.deepcopy(layer.state_dict())
    state = {key: x for key, x in (load_file(VERSION_1) | change).items() if x is not None}
    with pytest.raises(RuntimeError, match=re.escape(words)):
        layer.load_state_dict(state, strict=False)
    assert same_state(layer.state_dict(), before)


@pytest.mark.parametrize(
    ("x", "words"),
    [
        (torch.ones(2, 48), "in_features=32; got shape (2, 48)"),
        (torch.ones(()), "in_features=32"),
        (torch.ones(2, 32).long(), "the input must be one of"),
        ([1.0] * 32, "the input must be a torch.Tensor"),
        (torch.ones(2, 32), "must be on a CUDA device"),
    ],
)
def test_a_bad_input_is_named(x, words):
    with pytest.raises((TypeError, ValueError), match=re.escape(words)):
        Linear(32, 16)(x)


@L1
@pytest.mark.smoke
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("static", [None, 0.005])
def test_any_input(recipe, static):
    layer, x = make(320, 576, recipe, input_scale=static).to(CUDA), randn(3, 10, 1152)
    half = x[..., :576]
    for view in (
        half.contiguous(), half, x[0, 0, :576], x[:, -1, 576:], half[:, 2:5], half.transpose(0, 1),
        half[None, :, None], x[:1, :1, :576].expand(2, 3, 576), x[..., ::2],
    ):  # fmt: skip
        assert_computes(layer, view)
    for empty in (half[:0], half[:, :0], half[0, :0]):
        assert layer(empty).shape == layer(empty).shape == (*empty.shape[:-1], 320)


@L1
@pytest.mark.parametrize("dtype", FLOATS, ids=label)
def test_any_type_and_width(dtype):
    layer = make(3, 50, "row", CUDA).to(dtype)
    assert_computes(layer, randn(7, 50, dtype=dtype))


@L1
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("device", ["cpu", CUDA])
def test_from_float(recipe, device):
    source = torch.nn.Linear(576, 320, device=device, dtype=torch.bfloat16)
    layer = Linear.from_float(source, recipe)
    data, scale = quantised_by_definition(source.weight.detach(), RECIPES[recipe][1])
    assert same_bits(layer.weight, data)
    assert torch.equal(layer.weight_scale.flatten(), scale.flatten())
    assert_computes(layer.to(CUDA), randn(5, 576))


@L1
@pytest.mark.parametrize("recipe", RECIPES)
def test_tensor_parallel_shards(recipe):
    weight, scale, bias = parts(320, 576, recipe, CUDA)
    whole, x = twofold.dequantize(weight, scale), randn(5, 576)
    for rows, columns in ((slice(128, 320), slice(0, 576)), (slice(0, 320), slice(256, 576))):
        blocks = tuple(slice(each.start // 128, None) for each in (rows, columns))
        cut = {"tensor": (), "row": rows, "block": blocks}[recipe]
        layer = Linear.from_quantized(weight[rows, columns], scale[cut], bias[rows])
        assert layer.weight.data_ptr() == weight[rows, columns].data_ptr()
        assert torch.equal(
            twofold.dequantize(layer.weight, layer.weight_scale), whole[rows, columns]
        )
        assert_computes(layer, x[:, columns])


@L1
@pytest.mark.parametrize("recipe", RECIPES)
def test_fused_qkv(recipe):
    """Each part has its own scales, and k starts inside a block."""
    qkv, x = [parts(n, 576, recipe, CUDA)[:2] for n in (192, 64, 80)], randn(5, 576)
    repeats = {"tensor": 192, "row": 1, "block": 128}[recipe]
    scales = [torch.atleast_2d(s).repeat_interleave(repeats, 0)[: len(w)] for w, s in qkv]
    weight = torch.cat([w for w, _ in qkv])
    fused = Linear.from_quantized(weight, torch.cat(scales))
    apart = torch.cat([twofold.dequantize(*part) for part in qkv])
    assert torch.equal(twofold.dequantize(fused.weight, fused.weight_scale), apart)
    assert_computes(fused, x)
    assert_computes(Linear.from_quantized(weight[192:256], scales[1]), x)


@L1
def test_new_weights_reach_the_next_call():
    layer, x = make(320, 576, "row", CUDA), randn(5, 576)
    assert_computes(layer, x)
    layer.weight_scale.mul_(2)
    assert_computes(layer, x)
    other = Linear.from_quantized(
        layer.weight.view(torch.uint8).flip(0).view(E4M3),
        layer.weight_scale,
        layer.bias,
        input_scale=0.01,
    )
    layer.load_state_dict(other.state_dict(), assign=True)
    assert_computes(layer, x)


@L1
def test_batch_invariance():
    layer, x = make(320, 7168, "row", CUDA, batch_invariant=True), randn(512, 7168)
    assert all(same_bits(layer(x[:m])[0], layer(x)[0]) for m in (1, 32))


@L1
@pytest.mark.alone
def test_a_call_is_two_launches():
    layer, x = make(320, 576, "row", CUDA), randn(2, 3, 576)
    assert len(launches(lambda: layer(x))) == 2


@L1
def test_a_users_kernels_get_whole_operands():
    layer, x, seen = make(320, 576, "row", CUDA), randn(2, 3, 576), []

    class Gemm(HopperGemm):
        def __call__(self, problem, operands):
            seen.append(operands.b.shape)
            super().__call__(problem, operands)

    class Cast(Quantize):
        def __call__(self, task, x, data, scale):
            seen.append(x.shape)
            super().__call__(task, x, data, scale)

    assert_computes(layer, x)
    with use_kernels(ScaledMmOp, {"gemm": Gemm}):
        assert_computes(layer, x)
    with use_kernels(QuantizeOp, {"quantize": Cast}):
        assert_computes(layer, x)
    assert seen == [(576, 320)] * 2 + [(6, 576)] * 2


@L1
@pytest.mark.parametrize("compiled", [False, True])
def test_grad_mode_runs_forward_and_backward(compiled):
    layer, x = make(320, 576, "row", CUDA), randn(2, 3, 576).requires_grad_()
    model = torch.nn.Sequential(layer, torch.nn.ReLU(inplace=True))
    run = torch.compile(model, fullgraph=True, backend="aot_eager") if compiled else model
    for _ in range(2):
        y = run(x)
        assert torch.equal(y, layer(x.detach()).relu())
        assert torch.autograd.grad(y.sum(), x)[0].any()
    with torch.inference_mode():
        assert torch.equal(run(x.clone()), y)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=label)
def test_autocast_gives_its_dtype(place, dtype):
    layer, x = make(320, 576, "row", place).float(), torch.randn(5, 576, device=place)
    with torch.autocast(place, dtype):
        y = layer(x)
    assert same_bits(y, layer(x.to(dtype)))
    assert (y.dtype, layer(x).dtype) == (dtype, torch.float32)
