import copy

import peft
import pytest
import torch

import twofold
from tests.support import python
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.common.reference import relative_error
from twofold.nn import Linear
from twofold.nn.layer import Layer


def lora(**options):
    return peft.LoraConfig(**{"target_modules": "all-linear", "init_lora_weights": False} | options)


def converted(kind="llama"):
    twofold.convert(model := small(kind, "meta", num_hidden_layers=1))
    return model.to_empty(device="cpu")


@pytest.mark.parametrize("order", ["peft first", "convert first", "low memory", "transformers"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@pytest.mark.filterwarnings("ignore:fan_in_fan_out", "error:convert left")
@torch.no_grad()
def test_either_order_matches_the_float_model(place, tmp_path, order, kind):
    base, ids = small(kind, place, num_hidden_layers=1), tokens(place, length=8)
    source = peft.get_peft_model(copy.deepcopy(base), lora()).eval()
    source.save_pretrained(tmp_path)
    expected, unadapted = source(ids).logits, base(ids).logits
    if order == "peft first":
        twofold.convert(model := copy.deepcopy(source))
    elif order == "transformers":
        twofold.convert(model := base)
        model.load_adapter(tmp_path)
    else:
        twofold.convert(base)
        model = peft.PeftModel.from_pretrained(
            base, tmp_path, low_cpu_mem_usage=order == "low memory"
        )
    wrappers = [x for x in model.modules() if isinstance(x, peft.tuners.lora.Linear)]
    assert [type(x.base_layer) for x in wrappers] == [Linear] * {"llama": 7, "gpt2": 4}[kind]
    assert all(x.lora_A["default"].weight.element_size() > 1 for x in wrappers)
    assert typical_error(model(ids).logits, expected) < 0.1 < typical_error(unadapted, expected) / 2


@pytest.mark.parametrize(
    ("kind", "targets"),
    [
        ("qwen3_moe", {}),
        ("gpt_oss", {"target_modules": [], "target_parameters": ["gate_up_proj", "down_proj"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:Unsupported layer type")
def test_fp8_experts_take_the_float_models_adapter(place, tmp_path, kind, targets):
    base = small(kind, place, num_hidden_layers=1)
    source = peft.get_peft_model(copy.deepcopy(base), lora(r=3, **targets))
    source.save_pretrained(tmp_path)
    twofold.convert(base)
    model = peft.PeftModel.from_pretrained(base, tmp_path, is_trainable=True)
    x, dy = torch.randn(2, 64, 256, device=place).bfloat16()
    ids = torch.arange(128, device=place).view(64, 2) % 3
    weights = torch.full_like(x[:, :2], 0.5).masked_fill(ids == 2, 0)

    def step(model, ids):
        experts = model.base_model.model.model.layers[0].mlp.experts
        y = experts(x.requires_grad_(), ids, weights)
        trained = [each for each in experts.parameters() if each.requires_grad]
        return y, *torch.autograd.grad(y, [x, *trained], dy)

    found, expected = step(model, ids.masked_fill(ids == 2, -1)), step(source, ids)
    assert len(found) == 6
    assert all(relative_error(a, b.double()) < 0.1 for a, b in zip(found, expected, strict=True))
    with model.disable_adapter(), torch.no_grad():
        y = model.base_model.model.model.layers[0].mlp.experts(x, ids, weights)
    assert relative_error(y, expected[0].double()) > 0.2
    with pytest.raises(ValueError, match="cannot be merged"):
        model.merge_and_unload()


def test_a_new_adapter_is_float_and_alone_is_trained():
    model = peft.get_peft_model(converted(), lora())
    model.add_adapter("second", lora(target_modules=["q_proj"]))
    trained = {name: x.dtype for name, x in model.named_parameters() if x.requires_grad}
    assert len(trained) == 14
    assert all("lora_" in name and dtype == torch.float32 for name, dtype in trained.items())
    assert sum(isinstance(x, Linear) for x in model.unload().modules()) == 7


def test_what_experts_keep_in_float_is_frozen():
    rest = (model := converted("qwen3_moe")).model.layers[0].mlp.experts.rest
    rest.act_fn, rest.gain = torch.nn.PReLU(), torch.nn.Parameter(torch.ones(1))
    peft.get_peft_model(model, lora(target_modules=["q_proj"]))
    assert [x.requires_grad for x in rest.parameters()] == [False, False]


@pytest.mark.parametrize("merge", ["merge_and_unload", "merge_adapter"])
@pytest.mark.parametrize("peft_first", [False, True])
def test_merging_says_what_to_do(merge, peft_first):
    model = peft.get_peft_model(small("llama", "meta") if peft_first else converted(), lora())
    twofold.convert(model)
    with pytest.raises(ValueError, match=r"call merge_and_unload\(\), and then twofold.convert"):
        getattr(model, merge)()
    assert not model.get_model_status().merged_adapters


@pytest.mark.parametrize(
    ("kind", "config", "words"),
    [
        ("llama", lora(use_dora=True), "q_proj is FP8, and takes only plain LoRA"),
        ("llama", lora(init_lora_weights="pissa"), "takes only plain LoRA"),
        ("llama", peft.IA3Config(), "takes only plain LoRA"),
        ("llama", lora(target_modules=["q_proj"], modules_to_save=["up_proj"]), "names an FP8"),
        ("llama4_text", lora(target_parameters=["experts.down_proj"]), "of routed experts"),
        ("gpt_oss", lora(target_parameters=["experts.down_proj_bias"]), "of routed experts"),
        ("qwen3_moe", lora(target_modules=["q_proj"], modules_to_save=["experts"]), "names an FP8"),
        ("llama", lora(layer_replication=[[0, 1], [0, 1]]), "layer_replication"),
        ("llama", peft.AdaptionPromptConfig(adapter_len=2, adapter_layers=1), "only plain LoRA"),
    ],
)
def test_what_would_read_an_fp8_weight_is_refused(kind, config, words):
    model = converted(kind)
    layers = [x for x in model.modules() if isinstance(x, Layer)]
    with pytest.raises(ValueError, match=words):
        peft.get_peft_model(model, config)
    assert [x for x in model.modules() if isinstance(x, Layer)] == layers


def test_a_base_that_its_adapter_reads_is_left():
    config = lora(target_modules=["q_proj"], use_dora=True)
    model = peft.get_peft_model(small("llama", num_hidden_layers=1), config).to("meta")
    skipped = twofold.convert(model, include="*").skipped
    prefix = "base_model.model.model.layers.0.self_attn.q_proj"
    assert {name.removeprefix(prefix): why[:24] for name, why in skipped.items()} == {
        ".base_layer": "its adapter reads its we",
        ".lora_A.default": "it belongs to an adapter",
        ".lora_B.default": "it belongs to an adapter",
    }


def test_twofold_imports_no_project_and_follows_a_later_import():
    program = (
        "import sys, twofold; assert not {'peft', 'transformers'} & sys.modules.keys();"
        "import torch.distributed.checkpoint; assert 'twofold.integrations.dcp' in sys.modules"
    )
    assert (result := python("-c", program)).returncode == 0, result.stderr
