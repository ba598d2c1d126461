"""`twofold.fuse` on the blocks of diffusers' transformers."""

import collections
import contextlib
import copy
import io
from unittest import mock

import pytest
import torch
from torch.fx.experimental import _config as fx_config
from torch.utils._python_dispatch import TorchDispatchMode

import twofold
from tests.emulation import emulated_kernels
from tests.support import same_bits
from twofold.common.reference import relative_error
from twofold.nn.fusion.blocks import programs, segments

diffusers = pytest.importorskip("diffusers")
from diffusers.models.transformers import transformer_flux  # noqa: E402

from tests.twofold.integrations.diffusion_models import MODELS, tiny  # noqa: E402

FP32 = torch.float32


@pytest.fixture
def emulated():
    programs._logged.clear()
    with torch.no_grad(), emulated_kernels():
        yield


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.L1)])
def device(request):
    with (
        torch.no_grad(),
        emulated_kernels() if request.param == "cpu" else contextlib.nullcontext(),
    ):
        yield request.param


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.counts = collections.Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.counts[func.__name__.partition(".")[0]] += 1
        return func(*args, **kwargs or {})


def step(model, inputs):
    return model(**inputs).sample


def calls_in(model, inputs):
    with Calls() as calls:
        step(model, inputs)
    return calls.counts


def pair(name, recipe="row", static=False, **options):
    """A converted model, a fused copy, and their inputs."""
    plain, inputs = tiny(name, **options)
    twofold.convert(plain, recipe, calibrate=[inputs] if static else None)
    fused = copy.deepcopy(plain)
    assert twofold.fuse(fused) == (blocks_of(fused), {})
    return plain, fused, inputs


def blocks_of(model):
    lists = [name for name, _ in model.named_children() if name.endswith("blocks")]
    return [f"{name}.{i}" for name in lists for i in range(len(getattr(model, name)))]


def assert_alike(fused, plain, inputs):
    """In fp32 the two round alike, so that only a rare tie in FP8 parts them."""
    assert relative_error(step(fused, inputs), step(plain, inputs).double()) < 1e-3


# The calls of layer_norm_quantize, norm_rope, project and quantize in each model's two blocks.
CALLS = {
    "flux": (5, 5, 13, 4),
    "qwen-image": (8, 6, 18, 6),
    "wan": (6, 8, 14, 6),
    "hunyuan-video": (5, 5, 13, 4),
}


@pytest.mark.parametrize("name", MODELS)
def test_each_block_keeps_its_formula_in_few_calls(emulated, name):
    plain, fused, inputs = pair(name, dtype=FP32)
    assert_alike(fused, plain, inputs)
    assert_alike(fused, plain, tiny(name, FP32, batch=3, text=11, side=6)[1])
    assert_alike(fused, plain, tiny(name, FP32, batch=1)[1])
    counts = calls_in(fused, inputs)
    ours = "layer_norm_quantize", "norm_rope", "project", "quantize"
    assert tuple(counts[x] for x in ours) == CALLS[name]
    outside = 0 if name in ("flux", "qwen-image") else 1  # the text embedder's
    assert counts["gelu"] <= outside and not programs._logged


@pytest.mark.parametrize("name", ["flux", "hunyuan-video"])
def test_text_and_image_are_joined_by_our_kernel(emulated, name):
    plain, fused, inputs = pair(name, dtype=FP32, head_dim=64)
    assert_alike(fused, plain, inputs)
    assert calls_in(fused, inputs)["norm_rope"] == CALLS[name][1] + 1


@pytest.mark.parametrize(("name", "static"), [("flux", False), ("wan", True)])
def test_steps_between_attentions_are_one_call_unless_they_are_large(
    device, monkeypatch, name, static
):
    recipe = "tensor" if static else "row"
    _, fused, inputs = pair(name, recipe, static, device=device, head_dim=64)
    monkeypatch.setattr(segments, "_operator", spy := mock.Mock(wraps=segments._operator))
    recorded = step(fused, inputs)
    assert spy.call_count == {"flux": 4, "wan": 6}[name]
    spy.reset_mock()
    monkeypatch.setattr(segments, "_MOST_RECORDED", 100)
    assert same_bits(step(fused, inputs), recorded) and not spy.called


@pytest.mark.parametrize(
    ("name", "recipe", "static", "dtype"),
    [
        ("flux", "row", False, torch.bfloat16),
        ("qwen-image", "block", False, torch.bfloat16),
        ("wan", "tensor", True, torch.bfloat16),
        ("hunyuan-video", "tensor", False, torch.float16),
    ],
)
def test_it_is_as_close_to_float_as_before(device, name, recipe, static, dtype):
    plain, fused, inputs = pair(name, recipe, static, dtype=dtype, device=device, head_dim=64)
    source = tiny(name, dtype, device, head_dim=64)[0]
    exact = step(source, inputs).double()
    assert calls_in(fused, inputs)["norm_rope"] >= 4
    errors = [relative_error(step(model, inputs), exact) for model in (fused, plain)]
    assert errors[0] < min(1.2 * errors[1], 0.05)


@pytest.mark.parametrize(
    "name", [x if x == "qwen-image" else pytest.param(x, marks=pytest.mark.wide) for x in MODELS]
)
@fx_config.patch(use_duck_shape=False)  # or sizes that happen to be equal must stay so
def test_repeated_blocks_compile_once_for_every_length(device, name):
    _, model, inputs = pair(name, device=device)
    cases = inputs, tiny(name, device=device, text=11, side=6)[1]
    expected, graphs = [step(model, x) for x in cases], []

    def backend(graph, _):
        graphs.extend([graph] * ("block_segment" in graph.code))
        return graph

    programs._programs.clear()
    torch.compiler.reset()
    model.compile_repeated_blocks(fullgraph=True, dynamic=True, backend=backend)
    assert same_bits(step(model, cases[0]), expected[0])
    count = len(graphs)  # Dynamo tells a first block's input, which is a view, from the others'.
    assert count in (1, 2)
    assert same_bits(step(model, cases[1]), expected[1]) and len(graphs) == count


@pytest.mark.parametrize(
    ("name", "config", "more"),
    [
        ("wan", {}, {"timestep": (2, 16)}),  # Wan 2.2 modulates each token.
        (
            "wan",
            {"image_dim": 32, "added_kv_proj_dim": 64},
            {"encoder_hidden_states": (2, 512, 32), "encoder_hidden_states_image": (2, 5, 32)},
        ),
        ("qwen-image", {"zero_cond_t": True}, {"hidden_states": (2, 20, 16)}),
    ],
    ids=["timestep-by-token", "image-to-video", "editing"],
)
def test_other_forms_of_a_call(emulated, name, config, more):
    usual, inputs = tiny(name, FP32)
    twofold.convert(plain := type(usual).from_config(usual.config, **config).eval())
    twofold.fuse(fused := copy.deepcopy(plain))
    inputs |= {key: torch.rand(shape) for key, shape in more.items()}
    if "img_shapes" in inputs:
        inputs["img_shapes"] = [[(1, 4, 4), (1, 2, 2)]] * 2
    assert_alike(fused, plain, inputs)
    assert calls_in(fused, inputs)["layer_norm_quantize"] == CALLS[name][0]


def test_diffusers_cache_of_the_first_block_wraps_a_fused_one(emulated):
    plain, fused, inputs = pair("flux", dtype=FP32)
    for model in (plain, fused):
        model.enable_cache(diffusers.FirstBlockCacheConfig(threshold=0.0))
    with plain.cache_context("a"), fused.cache_context("a"):
        assert_alike(fused, plain, inputs)
        inputs["timestep"] /= 2
        assert calls_in(fused, inputs)["norm_rope"] == 5


class OwnProcessor(transformer_flux.FluxAttnProcessor):
    def __call__(self, *args, **kwargs):
        return tuple(2 * x for x in super().__call__(*args, **kwargs))


def add_adapter(block):
    peft = pytest.importorskip("peft")
    torch.manual_seed(0)
    config = peft.LoraConfig(target_modules=["to_k", "proj"], init_lora_weights=False)
    peft.inject_adapter_in_model(config, block)


CHANGES = {
    "eps": (lambda x: setattr(x.norm2, "eps", 10.0), None),
    "activation": (lambda x: setattr(x.ff.net, "0", torch.nn.Linear(64, 256).eval()), None),
    "bias": (lambda x: setattr(x.attn.to_v, "bias", None), None),
    "weight": (lambda x: setattr(x.attn.to_v, "weight_scale", 2 * x.attn.to_v.weight_scale), None),
    "adapter": (add_adapter, None),
    "hook": (lambda x: x.attn.to_v.register_forward_hook(lambda *a: 2 * a[2]), "to_v has a hook"),
    "processor": (lambda x: x.attn.set_processor(OwnProcessor()), "OwnProcessor.__call__"),
}


@pytest.mark.parametrize(
    ("change", "compiled"),
    [
        *((x, False) for x in CHANGES),
        # torch itself ignores a hook that is added to compiled code.
        *(pytest.param(x, True, marks=pytest.mark.wide) for x in CHANGES if x != "hook"),
    ],
)
def test_a_later_change_is_followed(emulated, caplog, change, compiled):
    plain, fused, inputs = pair("flux", dtype=FP32)
    if compiled:
        torch.compiler.reset()
        fused.transformer_blocks[0].compile(fullgraph=True, backend="eager")
    before, (apply, words) = step(fused, inputs), CHANGES[change]
    for model in (plain, fused):
        torch.manual_seed(0)
        apply(model.transformer_blocks[0])
    assert_alike(fused, plain, inputs)
    assert relative_error(step(fused, inputs), before.double()) > 3e-3
    assert words in caplog.text if words else "unfused" not in caplog.text


@pytest.mark.parametrize("comes_first", [False, True])
def test_with_diffusers_own_fused_projections(emulated, comes_first):
    model, inputs = tiny("flux", FP32)
    steps = [model.fuse_qkv_projections, lambda: twofold.convert(model)]
    for each in steps if comes_first else steps[::-1]:
        each()
    twofold.fuse(fused := copy.deepcopy(model))
    assert_alike(fused, model, inputs)
    assert calls_in(fused, inputs)["norm_rope"] == 5


def test_a_patched_function_is_run(emulated, monkeypatch):
    plain, fused, inputs = pair("flux", dtype=FP32)
    step(fused, inputs)
    monkeypatch.setattr(transformer_flux, "apply_rotary_emb", lambda x, *_, **__: 3 * x)
    assert same_bits(step(fused, inputs), step(plain, inputs))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("x = x if x.shape[1] > 4 else -x", "branches on a size"),
        ("x = x if x.sum() > 0 else -x", "cannot be traced"),
        ("x *= 2", "in place, with mul"),
        ("self.last = x", "keeps state in last"),
    ],
)
def test_code_that_one_trace_cannot_speak_for_is_left(emulated, monkeypatch, line, words):
    model, _ = tiny("flux")
    twofold.convert(model)
    scope = {"__name__": diffusers.__name__}
    exec(f"def forward(self, x):\n {line}\n return x", scope)
    monkeypatch.setattr(transformer_flux.FeedForward, "forward", scope["forward"])
    fused, skipped = twofold.fuse(model)
    assert fused == ["single_transformer_blocks.0"] and words in skipped["transformer_blocks.0"]


def test_gradients_and_autocast_take_the_blocks_own_code(emulated):
    plain, fused, inputs = pair("flux", dtype=FP32)
    with torch.autocast("cpu"):
        assert same_bits(step(fused, inputs), step(plain, inputs))
    with torch.enable_grad():
        x = inputs["hidden_states"].requires_grad_()
        assert same_bits(
            *(torch.autograd.grad(step(m, inputs).sum(), x)[0] for m in (fused, plain))
        )


def test_a_fused_model_is_copied_stored_and_saved(emulated, tmp_path):
    plain, fused, inputs = pair("wan")
    expected = step(fused, inputs)
    assert list(fused.state_dict()) == list(plain.state_dict())
    torch.save(fused, file := io.BytesIO())
    fused.save_pretrained(tmp_path, max_shard_size="20KB")
    twofold.fuse(loaded := twofold.from_pretrained(tmp_path))
    pickled = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with torch.inference_mode():
        for model in (copy.deepcopy(fused), pickled, loaded):
            assert same_bits(step(model, inputs), expected)
