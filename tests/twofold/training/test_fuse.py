"""`fuse` on a model that trains, in full or with LoRA."""

import copy
import weakref
from types import SimpleNamespace

import peft
import pytest
import torch
import transformers
from torch.utils._python_dispatch import TorchDispatchMode

import twofold
from tests.emulation import emulated_kernels
from tests.support import on_the_gpu_if_wide
from tests.twofold.nn.fusion.test_fuse import ATTENTION, LAYER, MLP, build, pickled
from tests.twofold.nn.models import small, tokens
from twofold.common.reference import relative_error
from twofold.ops.fused import end_to_end
from twofold.precompile.programs import model_programs
from twofold.training.norm import Norm

EXPERTS = f"{MLP}.experts"
VOCAB = 520  # the width of nothing else
NORMS = [f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm", "model.norm"]
LORA = {"target_modules": "all-linear", "init_lora_weights": False, "task_type": "CAUSAL_LM"}


def pair(place, kind="llama", recipe="block", lora=False, **changes):
    """A converted model in training mode, and a fused copy."""
    plain = build(kind, place, vocab_size=VOCAB, **changes)
    (twofold.convert if lora else twofold.convert_for_training)(plain, recipe)
    if lora:
        plain = peft.get_peft_model(
            plain, peft.LoraConfig(**LORA | (lora if isinstance(lora, dict) else {}))
        )
    twofold.fuse(fused := copy.deepcopy(plain.train()))
    return plain, fused


def step(model, place, **options):
    model.zero_grad()
    ids = tokens(place)
    loss = model(input_ids=ids, labels=ids.where(ids % 5 > 0, -100), **options).loss
    loss.backward()
    return loss.detach(), {k: x.grad for k, x in model.named_parameters() if x.grad is not None}


def assert_alike(fused, plain, place, **options):
    (loss, ours), (expected, theirs) = step(fused, place, **options), step(plain, place, **options)
    assert abs(loss / expected - 1) < 0.005
    assert [x.shape for x in ours.values()] == [x.shape for x in theirs.values()]
    whole = (torch.cat([x.flatten() for x in each.values()]).double() for each in (ours, theirs))
    assert relative_error(*whole) < 0.13
    for (name, x), y in zip(ours.items(), theirs.values(), strict=True):
        assert relative_error(x, y.double()) < 0.3 or "k_proj.bias" in name, name


class Calls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names, self.shapes = [], []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        self.names.append(func.__name__.partition(".")[0].removesuffix("_out"))
        self.shapes.append(getattr(result, "shape", None))
        return result


def gemms(model, place):
    with Calls() as calls:
        step(model, place)
    ours = "scaled_mm", "weight_gradient", "block_softmax", "glu_gemm", "adapted_linear"
    assert (2, 24, VOCAB) not in calls.shapes or "block_softmax" not in calls.names  # no logits
    return sum(map(calls.names.count, ours))


@pytest.mark.parametrize(
    ("kind", "recipe", "changes"),
    [
        ("llama", "block", {}),
        ("qwen2", "row", {}),  # with biases, and a tied head
        ("qwen3", "tensor", {}),
        ("gemma3_text", "block", {"final_logit_softcapping": 2.0}),
        ("phi3", "block", {}),
        ("granite", "block", {"logits_scaling": 0.25}),
    ],
)
@on_the_gpu_if_wide
def test_each_family_is_as_close_to_floats_as_it_was(place, kind, recipe, changes):
    plain, fused = pair(place, kind, recipe, **changes)
    _, exact = step(build(kind, place, vocab_size=VOCAB, **changes).float().train(), place)
    (loss, ours), (expected, theirs) = step(fused, place), step(plain, place)
    assert abs(loss / expected - 1) < 0.005
    for name, x in exact.items():
        errors = [relative_error(each[name], x.double()) for each in (ours, theirs)]
        assert errors[0] < 1.25 * errors[1] < 0.5 or "k_proj.bias" in name, name
    assert gemms(fused, place) == 3 * 5  # q, k and v; o; gate and up; down; the head


@on_the_gpu_if_wide
def test_experts_keep_their_auxiliary_loss(place):
    changes = {"output_router_logits": True, "router_aux_loss_coef": 1.0, "num_experts": 2}
    assert_alike(*pair(place, "qwen3_moe", **changes)[::-1], place)


def names_of_calls(model, place):
    with Calls() as calls:
        step(model, place)
    return calls.names


def experts_pair(place, **changes):
    """A layer of experts in floats, and fused. Some get no token, and one slot has no expert."""
    model = build("qwen3_moe", place, moe_intermediate_size=128, num_experts=6, **changes).train()
    exact = copy.deepcopy(model.get_submodule(EXPERTS)).float()
    twofold.convert_for_training(model)
    assert EXPERTS in twofold.fuse(model).fused
    return exact, model


def experts_step(layer, place, count, skips=True):
    rng, dtype = torch.Generator().manual_seed(0), layer.down_proj.dtype
    x, dy = (torch.randn(count, 256, generator=rng).bfloat16().to(place, dtype) for _ in "xd")
    weights, ids = (each.to(place) for each in torch.rand(count, 4, generator=rng).topk(2))
    ids[:1, 0], factors = 6 if skips else 0, torch.ones_like(weights)
    factors[:1, 0] = skips  # Not every version of transformers skips a slot.
    layer.zero_grad()
    (y := layer(x.requires_grad_(), ids + (ids == 1), weights.requires_grad_() * factors)).backward(
        dy
    )
    return y.detach(), x.grad, weights.grad, layer.gate_up_proj.grad, layer.down_proj.grad


@pytest.mark.parametrize("frozen", [(), ("down_proj",), ("gate_up_proj", "down_proj")])
@on_the_gpu_if_wide
def test_experts_gate_and_gather_inside_their_gemms(place, frozen):
    exact, model = experts_pair(place)
    exact.config._experts_implementation = "eager"
    for layer in (exact, fused := model.get_submodule(EXPERTS)):
        for name in frozen:
            getattr(layer, name).requires_grad_(False)
    with Calls() as calls:
        found = experts_step(fused, place, 150)
    assert calls.names.count("glu_gemm") == 2
    assert not any(name.startswith("silu") for name in calls.names)
    for x, y in zip(found, experts_step(exact, place, 150, skips=False), strict=True):
        assert x is y is None or (relative_error(x, y.double()) < 0.09 and not x[y == 0].any())
    assert not any(x is not None and x.any() for x in experts_step(fused, place, 0))


@on_the_gpu_if_wide
def test_fused_experts_compile_as_one_graph(place):
    layer = experts_pair(place)[1].get_submodule(EXPERTS)
    eager = [x.clone() for x in experts_step(layer, place, 150)]
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend="aot_eager" if place == "cpu" else "inductor")
    torch.testing.assert_close(list(experts_step(layer, place, 150)), eager)


@on_the_gpu_if_wide
def test_a_norm_and_its_mlp_take_no_tokens_and_show_a_nan(place):
    layer = pair(place)[1].get_submodule(LAYER)
    norm = layer.post_attention_layernorm.weight, Norm(1e-6, 0.0)
    for count in (0, 130):
        layer.zero_grad()
        x = torch.randn(count, 256, device=place, dtype=torch.bfloat16, requires_grad=True)
        (dy := torch.ones_like(x))[:1, 0] = torch.nan
        layer.mlp(x, twofold_norm=norm).backward(dy)
        assert x.grad[:1].isnan().all() and x.grad[1:].isfinite().all()
        for each in (norm[0], layer.mlp.up_proj.weight):
            assert each.grad.isnan().any() if count else not each.grad.any()


def test_fused_experts_follow_their_module(place):
    _, model = experts_pair(place)
    for each in (copy.deepcopy(model), pickled(model)):
        assert "glu_gemm" in names_of_calls(each, place)
    hook = model.get_submodule(EXPERTS).act_fn.register_forward_hook(lambda *_: None)
    assert "glu_gemm" not in names_of_calls(model, place)
    hook.remove()
    twofold.convert_for_training(model, "row")
    assert "glu_gemm" not in names_of_calls(model, place)
    assert "'block' recipe" in twofold.fuse(copy.deepcopy(model)).skipped[EXPERTS]
    twofold.convert(model.eval(), "block")
    with torch.no_grad():
        assert torch.equal(pickled(model)(tokens(place)).logits, model(tokens(place)).logits)
    assert twofold.fuse(model).fused == [LAYER, ATTENTION]  # as any model that is served


@pytest.mark.parametrize("kind", ["llama", "gemma3_text"])
def test_a_norm_before_a_gemm_writes_only_fp8(place, kind):
    _, model = pair(place, kind)
    layer, calls = model.get_submodule(LAYER), []
    for name, *_ in layer.twofold_fused.pairs:
        layer.get_submodule(name).twofold_fused.normalize = lambda *_: calls.append(None)
    assert names_of_calls(model, place).count("linalg_vector_norm") == 2 and not calls


@pytest.mark.parametrize("name", [ATTENTION, MLP])
def test_a_hook_on_a_block_sees_its_input_normalised(place, name):
    models, seen = pair(place), []
    for model in models:
        model.get_submodule(name).register_forward_pre_hook(
            lambda _, args, kwargs: seen.append(args[0] if args else kwargs["hidden_states"]),
            with_kwargs=True,
        )
    assert_alike(*models[::-1], place)
    assert relative_error(seen[0], seen[1].double()) < 0.05


@pytest.mark.parametrize(
    ("recipe", "settings", "count"),
    [
        ("tensor", {"target_modules": ["q_proj", "v_proj", "up_proj"], "lora_alpha": 24}, 2),
        ("block", {"lora_dropout": 0.3, "rank_pattern": {"k_proj": 4}}, 4),
    ],
)
@on_the_gpu_if_wide
def test_adapters_add_to_joined_layers(place, recipe, settings, count):
    models = [model.bfloat16() for model in pair(place, "qwen2", recipe, settings)]
    copied = pickled(copy.deepcopy(models[1]))
    for model in models:  # for the same dropout
        model.register_forward_pre_hook(lambda *_: torch.manual_seed(0) and None)
    assert_alike(*models[::-1], place)
    names = names_of_calls(copied, place)
    assert (names.count("adapted_linear"), names.count("apply_prologue")) == (count, 2)
    mlp = copied.get_submodule(f"base_model.model.{MLP}")
    assert end_to_end([mlp.gate_proj.weight, mlp.up_proj.weight])
    with models[0].disable_adapter(), models[1].disable_adapter(), torch.no_grad():
        assert relative_error(*(x(tokens(place)).logits.double() for x in models)) < 0.07


@pytest.mark.parametrize(("kind", "recipe"), [("llama", "block"), ("qwen2", "row")])
@on_the_gpu_if_wide
def test_lora_adds_in_the_epilogue_and_gets_the_norms_and_the_head(place, kind, recipe):
    plain, fused = pair(place, kind, recipe, lora=True)
    names = [x.removeprefix("base_model.model.") for x in twofold.fuse(fused).fused]
    assert (names[:3], names[-1], len(names)) == (NORMS, "lm_head", 3 + 2 + 7 + 1)
    assert {ATTENTION, MLP} < set(names)
    with torch.autocast(torch.device(place).type, torch.bfloat16):  # The adapters are fp32.
        assert_alike(fused, plain, place)
        assert gemms(fused, place) == 4 + 2  # and the frozen head has no third


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.enable_adapters(False),
        lambda x: x.set_scale("default", 3),
        lambda x: x.lora_B.default.register_forward_pre_hook(lambda _, y: y[0].tanh()),
        lambda x: x.base_layer.register_forward_hook(lambda *y: 2 * y[2]),
        lambda x: x.base_layer.bias.requires_grad_(),
        lambda x: x.lora_dropout.update({"default": torch.nn.Dropout()}),
        lambda x: x.lora_A.double() and x.lora_B.double(),
    ],
)
@on_the_gpu_if_wide
def test_a_fused_adapter_follows_its_settings(place, change):
    found = []
    for model in pair(place, "qwen2", lora=True):
        layer = model.get_submodule(f"base_model.model.{ATTENTION}.v_proj").float()
        layer.scaling["default"] = 2.0
        change(layer)
        torch.manual_seed(0)
        (y := layer(x := torch.randn(2, 9, 256, device=place, requires_grad=True))).sum().backward()
        found.append([y, x.grad, *(each.grad for each in layer.parameters())])
    torch.testing.assert_close(*found, atol=1e-3, rtol=1e-3)


@pytest.mark.wide
@pytest.mark.parametrize(
    ("kind", "lora"), [("llama", False), ("qwen2_moe", False), ("llama", True)]
)
def test_warm_up_lists_all_that_a_step_launches(kind, lora):
    with emulated_kernels(note_launches=True) as gpu:
        model = pair("cpu", kind, lora=lora)[1].bfloat16()
        gpu.launched.clear()
        step(model, "cpu")
        listed = model_programs(model, gpu.card, torch.bfloat16, backward=True)
    assert {each.program for each in gpu.launched} <= set(listed)


def test_the_report_and_a_head_in_float(place):
    plain, model = pair(place)
    assert twofold.fuse(model) == ([LAYER, ATTENTION, MLP, *NORMS, "lm_head"], {})
    assert twofold.fuse(model, head=False).skipped == {"lm_head": "fuse was given head=False"}
    assert gemms(model, place) == 3 * 4
    model.loss_function = lambda logits, **_: logits.mean()
    assert "loss is not" in twofold.fuse(model).skipped["lm_head"]
    assert list(model.state_dict()) == list(plain.state_dict())
    twofold.convert_for_training(biased := build(mlp_bias=True, num_key_value_heads=1))
    skipped = twofold.fuse(biased).skipped
    assert "bias" in skipped[MLP] and "would span" in skipped[ATTENTION]


@pytest.mark.parametrize(
    "options", [{"num_items_in_batch": 7}, {"shift_labels": torch.arange(48).view(2, 24)}]
)
def test_transformers_own_arguments_reach_the_loss(place, options):
    assert_alike(*pair(place)[::-1], place, **options)


@on_the_gpu_if_wide
def test_logits_are_right_or_refused(place):
    _, model = pair(place, "gemma3_text", final_logit_softcapping=2.0)
    ids = tokens(place)
    expected = model(ids).logits
    assert isinstance(model.eval()(ids, labels=ids).logits, torch.Tensor)
    read, unread = (model.train()(ids, labels=ids) for _ in "ru")
    assert read.logits.shape == expected.shape and isinstance(read.logits.float(), torch.Tensor)
    for use in (
        lambda x: x[..., :-1, :].argmax(-1),
        lambda x: torch.stack([2 * x, -x / 3 + 1, expected - x]),
        lambda x: torch.nn.functional.log_softmax(x.float(), dim=-1),
    ):
        assert torch.equal(use(read.logits), use(expected))
    (gradient,) = torch.autograd.grad(read.logits.sum(), model.model.norm.weight)
    assert gradient.any()
    unread.loss.backward()
    with pytest.raises(RuntimeError, match="read them before the backward pass"):
        unread.logits.argmax(-1)


class Widened(transformers.LlamaForCausalLM):
    def forward(self, input_ids, labels):
        logits = self.change(self.lm_head(self.model(input_ids)[0]).contiguous().float())
        return SimpleNamespace(loss=self.loss_function(logits, labels, VOCAB))


def test_a_model_that_changes_its_logits_keeps_the_change(place):
    plain, fused = models = pair(place)
    for model in models:
        model.__class__, model.change = Widened, lambda x: x.clamp(max=0.3)
    twofold.fuse(fused)
    with pytest.warns(UserWarning, match="changes or reads its logits"):
        assert_alike(fused, plain, place)
    for model in models:
        model.change = lambda x: 3 * (x / 2).tanh()
    assert_alike(fused, plain, place)
    assert gemms(fused, place) == 15


@pytest.mark.parametrize("name", ["lm_head", f"{MLP}.act_fn", f"{ATTENTION}.k_proj", NORMS[0]])
@pytest.mark.parametrize("kind", ["register_forward_hook", "register_full_backward_hook"])
def test_no_hook_is_skipped(place, name, kind):
    (_, model), seen = pair(place), []
    getattr(model.get_submodule(name), kind)(lambda *_: seen.append(None))
    step(model, place)
    assert len(seen) == 1


def test_frozen_layers_get_no_gradient(place):
    models = pair(place)
    for names in (["k_proj", "down_proj"], ["embed", "norm", "gate_proj", "up_proj", "attn"]):
        for model in models:
            for key, x in model.named_parameters():
                x.requires_grad_(not any(name in key for name in names))
        assert_alike(*models[::-1], place)


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing_enable")
@pytest.mark.parametrize("reentrant", [False, True])
@on_the_gpu_if_wide
def test_autocast_and_checkpointing(place, reentrant):
    models = [model.float() for model in pair(place)]
    models[1].gradient_checkpointing_enable({"use_reentrant": reentrant})
    with torch.autocast(torch.device(place).type, torch.bfloat16):
        assert_alike(*models[::-1], place)


@pytest.mark.parametrize("copied", [copy.deepcopy, pickled])
def test_a_copy_is_fused_and_follows_its_own_weights(place, copied):
    plain, original = pair(place)
    model, other = copied(original), build(device=place, seed=1, vocab_size=VOCAB)
    for each in (plain, model):
        each.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)
    assert_alike(model, plain, place)
    assert gemms(model, place) == 15
    mlp = model.get_submodule(MLP)
    assert end_to_end([mlp.gate_proj.weight, mlp.up_proj.weight])
    mlp.up_proj.weight.data = mlp.up_proj.weight.data.clone()  # as when FSDP gathers them
    assert_alike(model, plain, place)


@on_the_gpu_if_wide
def test_it_can_be_served_afterwards(place):
    models = pair(place)
    weight = weakref.ref(models[1].get_submodule(MLP).up_proj.weight)
    for model in models:
        twofold.convert(model.eval(), "block")
    assert weight() is None
    models = models[0], pickled(models[1])
    with torch.no_grad():
        logits = [model(tokens(place)).logits.double() for model in models]
    assert relative_error(*logits) < 0.07
    assert twofold.fuse(models[1]) == ([LAYER, ATTENTION, MLP], {})


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.wide)])
@on_the_gpu_if_wide
def test_it_compiles_as_one_graph(place, lora):
    plain, fused = pair(place, "gemma3_text", lora=lora, final_logit_softcapping=2.0)
    torch.compiler.reset()
    backend = "aot_eager" if place == "cpu" else "inductor"
    fused.compile(fullgraph=True, backend=backend)
    assert_alike(fused, plain, place, use_cache=False)


@on_the_gpu_if_wide
def test_trainer_accumulates_and_saves(place, tmp_path):
    losses = []
    for model in pair(place):
        settings = transformers.TrainingArguments(
            tmp_path, max_steps=2, per_device_train_batch_size=1, gradient_accumulation_steps=2,
            use_cpu=place == "cpu", bf16=True, learning_rate=1e-3, save_strategy="no",
        )  # fmt: skip
        data = [{"input_ids": x, "labels": x.where(x % 3 > 0, -100)} for x in tokens("cpu")]
        trainer = transformers.Trainer(model, settings, train_dataset=data)
        losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=0.01)
    trainer.save_model()
    saved = transformers.AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    assert all(torch.equal(x.cpu(), saved[key]) for key, x in model.state_dict().items())


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.wide)])
def test_layers_that_are_compiled_one_by_one_share_a_graph(lora):
    with emulated_kernels():
        model, graphs = small("llama", num_hidden_layers=3).train(), []
        (twofold.convert if lora else twofold.convert_for_training)(model, "block")
        if lora:
            peft.get_peft_model(model, peft.LoraConfig(**LORA), autocast_adapter_dtype=False)
        twofold.fuse(model)
        model.enable_input_require_grads()
        torch.compiler.reset()
        options = {"backend": lambda graph, _: graphs.append(graph) or graph, "fullgraph": True}
        for layer in model.model.layers:
            layer.compile(**options)
        model.model(tokens("cpu"), use_cache=False)
    assert len(graphs) == 1
