"""Each published layout loads to exactly the values that it holds."""

import json

import pytest
import torch
import transformers

import twofold
from tests.support import CUDA
from tests.twofold.integrations.checkpoints.published import (
    LAYOUTS,
    STATIC,
    edit_config,
    float_state,
    layers_of,
    publish,
    tiny,
)
from tests.twofold.nn.models import tokens, typical_error

CASES = [
    *(("qwen3_moe", name) for name in LAYOUTS if "stacks" not in name),
    ("phi3", "autofp8-static"),  # with a merged qkv_proj
    ("llama4_text", "channel-by-token"),
    ("llama4_text", "block-by-group"),
    ("llama4_text", "fbgemm-stacks"),
    ("gpt_oss", "channel-by-token"),
    ("gpt_oss", "block-by-group"),
    ("gpt_oss", "naive"),
    ("qwen3_vl_moe", "channel-by-token"),
    ("qwen3_vl_moe", "fp8-stacks"),
    ("deepseek_v4", "deepseek-v4"),
]


def assert_loads(folder, source, **keywords):
    model, report = twofold.from_pretrained(folder, output_loading_info=True, **keywords)
    assert type(model) is type(source)
    assert not any(report.values())
    expected = source.state_dict()
    for key, x in float_state(model, source).items():
        assert torch.equal(x.to(expected[key]), expected[key]), key
    return model


@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_a_layout_loads(tmp_path, kind, layout):
    publish(source := tiny(kind), tmp_path, layout)
    layers = layers_of(assert_loads(tmp_path, source)).values()
    assert {layer.recipe for layer in layers} == {LAYOUTS[layout].recipe}
    scales = {layer.input_scale and round(float(layer.input_scale), 6) for layer in layers}
    assert scales == {STATIC if LAYOUTS[layout].input_name else None}
    assert sum(layer.weight.dim() == 3 for layer in layers) == (0 if kind == "phi3" else 2)


@pytest.mark.parametrize("width", [128, 256])
def test_a_square_stack_is_transposed_like_its_sibling(tmp_path, width):
    publish(source := tiny("qwen3_vl_moe", moe_intermediate_size=width), tmp_path, "fp8-stacks")
    assert_loads(tmp_path, source)


def test_modelopts_own_file(tmp_path):
    publish(source := tiny("llama"), tmp_path, "modelopt")
    edit_config(tmp_path, lambda config: config.pop("quantization_config"))
    settings = {"quantization": {"quant_algo": "FP8", "kv_cache_quant_algo": None}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_loads(tmp_path, source)


def test_llm_compressors_old_key(tmp_path):
    publish(source := tiny("llama"), tmp_path, "naive")
    edit_config(tmp_path, lambda x: x.update(compression_config=x.pop("quantization_config")))
    assert_loads(tmp_path, source).save_pretrained(tmp_path)
    assert "compression_config" not in (tmp_path / "config.json").read_text()


def test_another_class_stands_in_only_if_it_drops_no_head(tmp_path):
    publish(source := tiny("qwen2"), tmp_path, "fp8")
    assert_loads(tmp_path, source, architectures=["Own"])
    for name, spare in (("OwnForCausalLM", "mtp.weight"), ("Own", "model.layers.9.norm.weight")):
        publish(source, tmp_path, "fp8", {spare: torch.ones(256)})
        assert type(twofold.from_pretrained(tmp_path, architectures=[name])) is type(source)
    publish(source, tmp_path, "fp8", {"score.weight": torch.ones(2, 256)})
    with pytest.raises(ValueError, match=r"Qwen2ForCausalLM .* no place for score\.weight"):
        twofold.from_pretrained(tmp_path, architectures=["Own"])


def test_kv_cache_scales_are_ignored_with_a_log_line(tmp_path, caplog):
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.ones(1) for x in "kv"}
    publish(source := tiny("llama"), tmp_path, "naive", scales)
    scheme = {"kv_cache_scheme": {"type": "float", "num_bits": 8}}
    edit_config(tmp_path, lambda config: config["quantization_config"].update(scheme))
    assert_loads(tmp_path, source)
    assert "KV cache stays in 16 bits" in caplog.text


def test_a_layer_with_no_counterpart_is_dequantised_with_a_log_line(tmp_path, caplog):
    publish(source := tiny("deepseek_v4"), tmp_path, "deepseek-v4")
    model = assert_loads(tmp_path, source)
    assert model.model.layers[0].self_attn.o_a_proj.weight.dtype == torch.bfloat16
    assert "dequantised, such as model.layers.0.self_attn.o_a_proj" in caplog.text


def test_fbgemms_bound_saturates_the_input(tmp_path):
    publish(tiny("llama"), tmp_path, "fbgemm")
    layer = twofold.from_pretrained(tmp_path).model.layers[0].mlp.down_proj
    layer.forward = lambda x: x
    assert layer(torch.tensor([-5000.0, 3.0, 1300.0])).tolist() == [-1200, 3, 1200]


@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForImageTextToText", "AutoProcessor"])
def test_a_vision_language_model_with_an_auto_map(tmp_path, auto):
    publish(source := tiny("qwen3_vl_moe"), tmp_path, "channel-by-token")
    edit_config(tmp_path, lambda config: config.update(auto_map={auto: "own.Own"}))
    assert_loads(tmp_path, source)


def test_a_vision_language_models_own_code(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "m"))
    publish(tiny("qwen3_vl_moe"), tmp_path, "channel-by-token")
    code = "import transformers\nclass Own(transformers.Qwen3VLMoeForConditionalGeneration): ...\n"
    (tmp_path / "own.py").write_text(code)
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForImageTextToText": "own.Own"}}
    edit_config(tmp_path, lambda config: config.update(own))
    model = twofold.from_pretrained(tmp_path, trust_remote_code=True)
    assert (type(model).__name__, len(layers_of(model))) == ("Own", 6)


@pytest.mark.L1
@pytest.mark.parametrize(("kind", "layout"), CASES)
def test_a_layout_runs(tmp_path, kind, layout):
    publish(source := tiny(kind), tmp_path, layout)
    model, ids = twofold.from_pretrained(tmp_path, device_map=CUDA), tokens(CUDA)
    if kind == "deepseek_v4":  # transformers 5.17 cannot run it with the fp32 norms that it loads.
        model, source = model.bfloat16(), source.bfloat16()
    with torch.no_grad():  # Only the activations' rounding is left.
        assert typical_error(model(ids).logits, source.to(CUDA)(ids).logits) < 0.08
