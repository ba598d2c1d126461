import copy
import gc
import io
import weakref

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

import twofold
from tests.support import CUDA, launches, same_bits
from tests.twofold.nn.emulation import emulated_kernels
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.benchmark.generation import Decoding
from twofold.common.bench import timing
from twofold.common.device import CARDS
from twofold.common.reference import relative_error
from twofold.nn.fusion import modules
from twofold.ops.fused import end_to_end
from twofold.precompile import model_programs

L1 = pytest.mark.L1
LAYER, ATTENTION, MLP = (f"model.layers.0{end}" for end in ("", ".self_attn", ".mlp"))


@pytest.fixture(autouse=True)
def _no_grad():
    with torch.no_grad():
        yield


@pytest.fixture
def emulated():
    with emulated_kernels():
        yield


@pytest.fixture
def calls(monkeypatch, place):
    """For each call of a fused operator, its name and whether it took a norm in."""
    seen = []
    for name in ("norm_linear", "gated_mlp"):

        def spy(*args, name=name, real=getattr(modules, name)):  # noqa: B008
            seen.append((name, args[2].weight is not None))
            return real(*args)

        monkeypatch.setattr(modules, name, spy)
    return seen


@torch.no_grad()
def build(kind="llama", device="cpu", seed=0, **changes):
    """One layer, with norms that are not all ones, and weights large enough to matter."""
    model = small(kind, device, num_hidden_layers=1, **changes)
    rng = torch.Generator().manual_seed(seed)
    for name, x in model.named_parameters():
        if "norm" in name or "_proj" in name:
            x += torch.randn(x.shape, generator=rng).to(x) * (0.3 if x.dim() == 1 else 0.03)
    return model.float() if device == "cpu" else model  # A CPU is slow in bf16.


def pair(kind="llama", device="cpu", recipe="row", static=False, **changes):
    """A converted model, and a fused copy."""
    plain = build(kind, device, **changes)
    twofold.convert(plain, recipe, calibrate=[tokens(device)] if static else None)
    twofold.fuse(fused := copy.deepcopy(plain))
    return plain, fused


def assert_alike(fused, plain, device="cpu"):
    """In fp32 the two round alike. In bf16 a last bit can tip a rounding to FP8."""
    ids = tokens(device, length=8)
    assert typical_error(fused(ids).logits, plain(ids).logits) < (0.01 if device == "cpu" else 0.07)


@pytest.mark.parametrize(
    ("name", "first", "second"),
    [("gated_mlp", "add", "batch_invariant"), ("norm_linear", "eps", "weight_offset")],
)
def test_arguments_that_an_op_swaps_show_on_the_cpu(monkeypatch, name, first, second):
    """Only kernels are emulated, so the other tests here run the ops' own code."""
    operator = getattr(modules, name)
    real, schema = operator.run, operator.schema
    i, j = map([x.name for x in schema.arguments].index, (first, second))

    def swapping(op, *args):
        values = schema.flatten(args)
        values[i], values[j] = values[j], values[i]
        return real(op, *schema.unflatten(values))

    with emulated_kernels() as gpu:
        plain, fused = pair("gemma")
        assert_alike(fused, plain)
        monkeypatch.setattr(operator, "run", swapping)
        gpu.forget()
        with pytest.raises(AssertionError):
            assert_alike(fused, plain)


WHOLE = [("norm_linear", True), ("gated_mlp", True)]


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        *((kind, WHOLE) for kind in ("llama", "mistral", "qwen2", "qwen3", "gemma", "phi3")),
        ("gemma3_text", WHOLE),
        ("qwen3_moe", WHOLE[:1]),
        ("gpt_oss", WHOLE[:1]),
        ("llama4_text", [("norm_linear", True), ("gated_mlp", False)]),
        ("qwen2_moe", [("norm_linear", True), ("gated_mlp", False)]),
        ("granite", [("norm_linear", False), ("gated_mlp", False)]),
    ],
)
def test_each_family_computes_what_it_did(place, calls, kind, expected):
    assert_alike(*pair(kind, place)[::-1], place)
    assert calls == expected


@pytest.mark.parametrize(
    ("recipe", "static", "changes"),
    [
        ("row", False, {}),
        ("block", False, {}),
        ("block", False, {"num_key_value_heads": 1, "intermediate_size": 320}),  # cut blocks
        ("tensor", False, {}),
        ("tensor", True, {"attention_bias": True, "mlp_bias": True}),
    ],
)
def test_the_error_is_no_larger(place, recipe, static, changes):
    ids = tokens(place, 4, 64)
    exact = build("llama", place, **changes).double()(ids).logits
    plain, fused = pair("llama", place, recipe, static, **changes)
    errors = [relative_error(model(ids).logits, exact) for model in (fused, plain)]
    print(f"{recipe}: fused {errors[0]:.4f}, unfused {errors[1]:.4f}")
    assert errors[0] <= 1.05 * errors[1] < 0.2


def test_the_report():
    twofold.convert(model := small("llama", "meta", num_hidden_layers=1))
    assert twofold.fuse(model) == twofold.fuse(model) == ([LAYER, ATTENTION, MLP], {})
    twofold.convert(model := small("granite", "meta", num_hidden_layers=1), skip="up_proj")
    fused, skipped = twofold.fuse(model)
    assert (fused, list(skipped)) == ([ATTENTION], [LAYER, MLP])
    assert "on a probe" in skipped[LAYER]
    twofold.convert(model := small("qwen3_moe", "meta", num_hidden_layers=1))
    assert twofold.fuse(model).skipped == {f"{LAYER}.post_attention_layernorm": "mlp is not fused"}
    with pytest.raises(ValueError, match=r"call twofold\.convert first"):
        twofold.fuse(small("llama", "meta"))


def changed(module, function):
    base = type(module)
    forward = lambda self, x: function(lambda y: base.forward(self, y), x)  # noqa: E731
    module.__class__ = type(base.__name__, (base,), {"forward": forward})


@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("mlp", lambda f, x: f(x) * 1.001),
        ("mlp", lambda f, x: f(x.clamp(-1000, 1000))),
        ("mlp.act_fn", lambda f, x: f(x).clamp(max=50)),
        ("input_layernorm", lambda f, x: f(x - x.mean(-1, keepdim=True))),
        ("input_layernorm", lambda f, x: f(x * 2)),  # which differs only in eps
        ("post_attention_layernorm", lambda f, x: f(x) + 0.01),
    ],
)
def test_a_small_difference_is_left_unfused(place, calls, name, function):
    twofold.convert(model := build(device=place))
    changed(model.get_submodule(f"{LAYER}.{name}"), function)
    twofold.fuse(model)
    model(tokens(place, length=2))
    assert WHOLE[name != "input_layernorm"] not in calls
    assert WHOLE[name == "input_layernorm"] in calls


@pytest.mark.parametrize("before", [False, True])
def test_no_hook_is_skipped(emulated, before):
    plain, model = pair()
    names = [name for name, _ in plain.named_modules() if name.startswith(LAYER)]
    for name in names:
        seen = []
        for each in (plain, model):
            hook = each.get_submodule(name).register_forward_pre_hook(
                lambda _, args, kwargs, seen=seen: seen.append([*args, *kwargs.values()][0]),
                with_kwargs=True,
            )
            if before and each is model:
                twofold.fuse(model)
            each(tokens("cpu", 1, 2))
            hook.remove()
        assert torch.allclose(*seen, atol=0.02), name


def test_recorded_outputs_keep_it_fused(place, calls):
    _, model = pair(device=place)
    model.set_attn_implementation("eager")
    result = model(tokens(place), output_attentions=True, output_hidden_states=True)
    assert (len(result.attentions), len(result.hidden_states), calls) == (1, 2, WHOLE)


def test_the_state_is_unchanged_and_held_once(emulated, tmp_path):
    plain, fused = pair("qwen2")
    before, state = plain.state_dict(), fused.state_dict()
    assert list(before) == list(state)
    assert all(same_bits(before[key], state[key]) for key in state)

    def size(model):
        storages = (x.untyped_storage() for x in (*model.parameters(), *model.buffers()))
        return sum({each.data_ptr(): each.nbytes() for each in storages}.values())

    assert size(fused) == size(plain)
    save_file(fused.model.state_dict(), tmp_path / "state")
    for name, model in (("plain", plain), ("fused", fused)):
        model.save_pretrained(tmp_path / name)
    saved = [load_file(tmp_path / name / "model.safetensors") for name in ("plain", "fused")]
    assert saved[0].keys() == saved[1].keys()
    assert all(same_bits(saved[0][key], saved[1][key]) for key in saved[0])


def pickled(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("assign", [False, True])
@pytest.mark.parametrize(
    "step", [copy.deepcopy, pickled, lambda x: x.to("meta").to_empty(device="cpu")]
)
def test_no_stale_weight_is_run(place, calls, step, assign):
    _, original = pair("qwen2", place)
    model, (other, _) = step(original).to(place), pair("qwen2", place, seed=1)
    model.model.rotary_emb = other.model.rotary_emb  # Its buffer is not in the state.
    model.load_state_dict(copy.deepcopy(other.state_dict()), assign=assign)
    assert_alike(model, other, place)
    assert calls == WHOLE
    attention = model.get_submodule(ATTENTION)
    assert end_to_end([attention.q_proj.weight, attention.k_proj.weight, attention.v_proj.weight])


@pytest.mark.filterwarnings("ignore:fused weights were replaced")
def test_later_edits_are_followed(place):
    models = pair(device=place)
    for edit in (
        lambda x: x.self_attn.v_proj.weight_scale.mul_(3),
        lambda x: setattr(x.mlp.up_proj.weight, "data", x.mlp.gate_proj.weight.clone()),
        lambda x: setattr(x.input_layernorm, "variance_epsilon", 1e-3),
        lambda x: setattr(x.mlp, "act_fn", nn.Tanh()),
        lambda x: setattr(x, "input_layernorm", nn.Identity()),
    ):
        for model in models:
            edit(model.get_submodule(LAYER))
        assert_alike(*models, place)


@pytest.mark.parametrize("target", ["k_proj", "o_proj", "down_proj"])
def test_no_adapter_is_skipped(place, target):
    models, config = [], peft.LoraConfig(target_modules=[target], init_lora_weights=False)
    for model in pair(device=place):
        torch.manual_seed(0)
        models.append(peft.get_peft_model(model, config))
    assert_alike(*models, place)
    twofold.fuse(models[1])
    assert_alike(*models, place)


def test_a_gradient_takes_the_unfused_path(place, calls):
    _, model = pair(device=place)
    with torch.enable_grad():
        assert model(tokens(place)).logits.requires_grad
    assert not calls


def test_a_deleted_model_is_freed_at_once(emulated):
    _, model = pair()
    weight = weakref.ref(model.get_submodule(MLP).up_proj.weight)
    gc.collect()
    gc.disable()
    try:
        del model
        assert weight() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("recipe", ["row", "block", "tensor"])
@pytest.mark.filterwarnings("error:fused weights were replaced")
def test_all_its_kernels_are_known_ahead(fake_gpu, recipe):
    with emulated_kernels():
        _, model = pair("qwen2", recipe=recipe)
    ahead = set(model_programs(model, CARDS["H100"], torch.float32))
    for length in (1, 40, 300):
        model.model(tokens("cpu", 1, length))
    # With one row, the down projection quantises its own input.
    assert len(fake_gpu.launched) == {"row": 3 * 8 - 1, "block": 3 * 7, "tensor": 3 * 10}[recipe]
    assert {launch.program for launch in fake_gpu.launched} <= ahead


@pytest.mark.parametrize("kind", ["qwen2", pytest.param("gemma3_text", marks=pytest.mark.wide)])
def test_it_traces_as_one_graph_and_follows_a_new_child(fake_gpu, kind):
    with emulated_kernels():
        _, model = pair(kind)
    torch.compiler.reset()
    graphs = []
    compiled = torch.compile(
        model.model, fullgraph=True, backend=lambda graph, _: graphs.append(graph.code) or graph
    )
    compiled(tokens("cpu"), use_cache=False)
    assert all(
        graphs[0].count(f"twofold.{x}.") == 1 for x in ("norm_linear", "linear", "gated_mlp")
    )
    assert graphs[0].count("rsqrt(") == {"qwen2": 1, "gemma3_text": 5}[kind]  # the unfused norms
    mlp = model.get_submodule(MLP)
    mlp.up_proj = nn.Sequential(mlp.up_proj)
    compiled(tokens("cpu"), use_cache=False)
    assert "gated_mlp" not in graphs[1]


@L1
def test_generate_a_graph_and_inductor():
    plain, model = pair(device=CUDA)
    ids = tokens(CUDA)
    assert model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=3).shape == (
        2,
        27,
    )
    eager, captured, logits = Decoding(model, 3), Decoding(model, 3), []
    graph = timing.capture([lambda: logits.append(captured())])
    assert same_bits(logits[0], eager())
    for _ in range(3):
        graph.replay()
        assert same_bits(logits[-1], eager())
    torch.compiler.reset()
    assert_alike(torch.compile(model, fullgraph=True), plain, CUDA)


@L1
@pytest.mark.alone
def test_a_fused_mlp_is_three_launches():
    _, model = pair(device=CUDA, recipe="block")
    x = torch.ones(2, 3, 256, dtype=torch.bfloat16, device=CUDA)
    assert len(launches(lambda: model.get_submodule(MLP)(x))) == 3


@L1
def test_generate_with_a_static_cache():
    """transformers then compiles the model, and replays CUDA graphs of it."""
    (plain, model), ids = pair(device=CUDA), tokens(CUDA)
    torch.compiler.reset()
    made = model.generate(
        ids, attention_mask=torch.ones_like(ids), max_new_tokens=5, cache_implementation="static",
        output_logits=True, return_dict_in_generate=True,
    )  # fmt: skip
    expected = plain(made.sequences[:, :-1]).logits[:, -5:]
    assert typical_error(torch.stack(made.logits, 1), expected) < 0.07
