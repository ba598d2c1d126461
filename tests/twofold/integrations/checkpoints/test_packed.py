"""Loading and saving checkpoints with 4-bit and MX weights."""

import copy
import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file

import twofold
from tests.emulation import emulated_kernels
from tests.packed import drawn
from tests.support import on_the_gpu_if_wide, same_bits
from tests.twofold.integrations.checkpoints.packed_writers import write
from tests.twofold.integrations.checkpoints.published import (
    assert_same,
    edit_config,
    float_state,
    layers_of,
    settings_of,
    tiny,
)
from tests.twofold.integrations.checkpoints.test_pretrained import edit, group, remove, replace
from tests.twofold.nn.models import tokens, typical_error
from tests.twofold.nn.writers import as_with_a_gpu
from twofold.common.dtypes import E4M3, E8M0

pytestmark = pytest.mark.filterwarnings("ignore:You passed `quantization_config`")

Q, UP = "model.layers.0.self_attn.q_proj", "model.layers.0.mlp.experts.1.up_proj"
EXPERTS = "model.layers.0.mlp.experts"
SIZES = {"qwen3_moe": {"num_experts": 11}, "gpt_oss": {"hidden_size": 288}}

# The writer, the architecture, and the layouts that its layers get. None is plain FP8.
CASES = [
    ("W4A16", "qwen3_moe", {"int4-128-float32"}),
    ("W4A16_ASYM", "qwen2", {"int4-128-float32-zero-points"}),
    ("MXFP4A16", "mixtral", {"mxfp4"}),
    ("MXFP8", "qwen3_moe", {"mxfp8"}),
    ("gptq", "qwen3_moe", {"int4-128-float16"}),
    ("gptq-zeros", "qwen2", {"int4-64-float16-zero-points"}),
    ("gptq-v2", "qwen2", {"int4-128-float16-zero-points"}),
    ("gptq-rows", "qwen2", {"int4-128-float16"}),
    ("gptq-long", "qwen2", {"int4-128-float16"}),
    ("awq", "qwen3_moe", {"int4-32-float16-zero-points"}),
    ("gpt-oss", "gpt_oss", {"mxfp4"}),
    ("minimax-m3", "mixtral", {"mxfp8"}),
    ("deepseek-v4", "deepseek_v4", {"mxfp4", None}),
    ("deepseek-v4.1", "deepseek_v4", {"mxfp4", "mxfp8"}),
]
KINDS = {name: kind for name, kind, _ in CASES}


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    """A writer's folder, and the float model with its values."""
    made = {}

    def of(name):
        if name not in made:
            folder, kind = tmp_path_factory.mktemp("packed"), KINDS[name]
            made[name] = folder, write(tiny(kind, **SIZES.get(kind, {})), folder, name)
        return made[name]

    return of


@pytest.fixture
def checkpoint(original, tmp_path):
    return lambda name: shutil.copytree(original(name)[0], tmp_path / "copy")


def assert_values(found, exact):
    for key, x in exact.state_dict().items():
        assert torch.equal(found[key].cpu(), x), key


@pytest.mark.parametrize(("name", "kind", "layouts"), CASES)
def test_every_weight_keeps_its_value(original, name, kind, layouts, caplog):
    folder, exact = original(name)
    model, report = twofold.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert {layer.layout for layer in layers_of(model).values()} == layouts
    assert_values(float_state(model, exact), exact)
    assert not any(report.values()) and "activations are quantised to FP8" in caplog.text
    assert not any(x.is_meta for x in (*model.parameters(), *model.buffers()))


@pytest.mark.parametrize("name", ["gptq-zeros", "awq", "gpt-oss", "deepseek-v4.1"])
@on_the_gpu_if_wide
@torch.no_grad()
def test_a_loaded_model_runs_as_its_float_form(original, name, device):
    folder, exact = original(name)
    # transformers 5.17 keeps DeepSeek-V4's norms in fp32, and so cannot run it in bf16 at all.
    fp32_norms = "norm" in (exact._keep_in_fp32_modules_strict or ())
    dtype = torch.float32 if fp32_norms else torch.bfloat16
    model, ids = (
        twofold.from_pretrained(folder, device_map=device, dtype=dtype),
        tokens("cpu", 1, 8),
    )
    assert typical_error(model(ids.to(device)).logits.cpu(), exact(ids).logits) < 0.1


@pytest.mark.parametrize("name", KINDS)
def test_saving_gives_back_the_same_codes(original, name, tmp_path):
    folder, _ = original(name)
    twofold.from_pretrained(folder).save_pretrained(tmp_path)
    assert_same(twofold.from_pretrained(tmp_path), twofold.from_pretrained(folder))
    if not name.startswith(("gptq", "awq", "MXFP8")):  # These change their format.
        before, after = (load_file(x / "model.safetensors") for x in (folder, tmp_path))
        coded = [key for key, x in before.items() if x.itemsize == 1 or x.dtype == torch.int32]
        assert all(same_bits(before[key], after[key]) for key in coded if "wo_a" not in key)
        assert settings_of(tmp_path)["quant_method"] == settings_of(folder)["quant_method"]


@pytest.mark.parametrize("name", [x for x in KINDS if x not in ("gptq-v2", "gptq-long", "awq")])
def test_transformers_reads_the_same_values(original, name, tmp_path):
    """It raises an error for experts with zero points."""
    folder, exact = original(name)
    twofold.from_pretrained(folder, dtype=torch.float32).save_pretrained(tmp_path)
    assert_transformers_reads(tmp_path, exact.state_dict())


def assert_transformers_reads(folder, state):
    reader = {
        "compressed-tensors": transformers.CompressedTensorsConfig,
        "mxfp4": transformers.Mxfp4Config,
    }.get(settings_of(folder)["quant_method"], transformers.FineGrainedFP8Config)
    if reader is transformers.CompressedTensorsConfig:
        pytest.importorskip("compressed_tensors")
    with as_with_a_gpu():
        found = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.float32, quantization_config=reader(dequantize=True)
        ).state_dict()
    for key, x in state.items():  # It may multiply in the scales' 16-bit type.
        assert torch.allclose(found[key].to(x), x, rtol=2**-8, atol=0), key


@pytest.mark.filterwarnings("ignore:transformers cannot read FP8")
@pytest.mark.parametrize("name", ["gpt-oss", "gptq-zeros", "deepseek-v4.1"])
def test_layers_that_were_converted_afterwards_are_saved_too(original, name, tmp_path):
    folder, exact = original(name)
    model = twofold.from_pretrained(folder, dtype=torch.float32)
    model.config.tie_word_embeddings = False
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    with emulated_kernels():
        twofold.convert(model, "row", include=["lm_head"])
    assert model.lm_head.layout is None
    model.save_pretrained(tmp_path)
    assert_same(twofold.from_pretrained(tmp_path), model)
    assert_transformers_reads(tmp_path, float_state(model, exact))


@pytest.mark.parametrize("dense", ["fp8", "int4", "mxfp4"])
def test_dense_layers_may_have_another_form_than_the_experts(original, dense, tmp_path):
    """As Kimi's have. The INT4 layers differ in their groups and zero points too."""
    folder, exact = original("gptq")
    model = twofold.from_pretrained(folder, dtype=torch.float32)
    attention = model.model.layers[0].self_attn
    for i, (name, layer) in enumerate(layers_of(attention).items()):
        (n, k), options = layer.weight_shape, {"group": 32 << i % 2, "zeros": i == 0}
        if dense == "fp8":
            given = layer.packed_weight().dequantize().to(E4M3), torch.rand(n, 1)
        else:
            found = drawn((n, k), dense, dtype=torch.float32, **options if dense == "int4" else {})
            if found["zero_point"] is not None:
                found["zero_point"].clamp_(max=7)
            given = [twofold.pack(**found)]
        setattr(attention, name, twofold.nn.Linear.from_quantized(*given))
    model.save_pretrained(tmp_path)
    (exact := copy.deepcopy(exact)).load_state_dict(float_state(model, exact))
    assert_values(float_state(twofold.from_pretrained(tmp_path), exact), exact)
    assert_transformers_reads(tmp_path, exact.state_dict())


def test_a_layer_that_cannot_be_packed_is_dequantised(tmp_path, caplog):
    """Mamba's code reads some of its weights."""
    exact = write(tiny("mamba", time_step_rank=128, state_size=18), tmp_path, "W4A16_ASYM")
    model = twofold.from_pretrained(tmp_path, dtype=torch.float32)
    assert type(model.backbone.layers[0].mixer.x_proj) is torch.nn.Linear
    assert "were dequantised" in caplog.text
    assert_values(float_state(model, exact), exact)


def test_zero_points_of_a_layer_with_eight_outputs(tmp_path):
    """They fill one row of words."""
    heads = {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 8}
    exact = write(tiny("qwen2", **heads), tmp_path, "W4A16_ASYM")
    model = twofold.from_pretrained(tmp_path, dtype=torch.float32)
    assert model.model.layers[0].self_attn.k_proj.weight_shape == (8, 256)
    assert_values(float_state(model, exact), exact)


def test_a_device_map_counts_packed_bytes(original, monkeypatch):
    sizes, real = [], transformers.modeling_utils.PreTrainedModel._load_pretrained_model

    def spy(model, *args, **kwargs):
        sizes.append(sum(x.nbytes for x in (*model.parameters(), *model.buffers())))
        return real(model, *args, **kwargs)

    kind = transformers.modeling_utils.PreTrainedModel
    monkeypatch.setattr(kind, "_load_pretrained_model", staticmethod(spy))
    model = twofold.from_pretrained(original("gpt-oss")[0])
    assert sizes == [sum(x.nbytes for x in (*model.parameters(), *model.buffers()))]


def weights(**changes):
    return lambda settings: group(settings)["weights"].update(changes)


def setting(**changes):
    return lambda settings: settings.update(changes)


def add(key, x):
    return lambda state: state.update({key: x})


@pytest.mark.parametrize(
    ("name", "tensors", "settings", "words"),
    [
        ("MXFP4A16", None, weights(group_size=16, strategy="tensor_group"), "is NVFP4"),
        ("MXFP4A16", add(f"{Q}.weight_global_scale", torch.ones(1)), None, "NVFP4"),
        ("W4A16", None, weights(actorder="group"), "actorder is 'group'"),
        ("W4A16", None, weights(num_bits=8, group_size=32), "num_bits is 8"),
        ("W4A16", None, weights(group_size=16), "group_size is 16"),
        ("W4A16", None, weights(group_size=64), "weight_scale has shape"),
        ("W4A16", None, weights(symmetric=False), "weight_zero_point is missing"),
        ("W4A16", remove(f"{UP}.weight_scale"), None, f"{UP}.weight_scale is missing"),
        ("W4A16", remove(f"{UP}.weight_packed", f"{UP}.weight_scale"), None, "may be missing"),
        ("W4A16", add(f"{Q}.weight", torch.ones(1)), None, "two versions of one weight"),
        ("gptq", None, setting(bits=8), "bits is 8"),
        ("gptq", None, setting(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        ("gptq", replace(f"{Q}.g_idx", lambda x: x.flip(0)), None, f"{Q}.g_idx reorders"),
        ("gptq", remove(f"{Q}.qzeros"), None, f"{Q}.qzeros is missing"),
        ("gptq", None, lambda x: x.clear(), "GPTQ or AWQ"),
        ("gptq", None, setting(quant_method="awq"), "qweight has 16 input features"),
        ("awq", None, setting(version="gemv"), "version is 'gemv'"),
        ("awq", add("model.layers.0.mlp.act.scales", torch.ones(1)), None, "smoothed"),
        ("awq", add("model.layers.0.mlp.gelu_impl.scales", torch.ones(1)), None, "smoothed"),
        ("gpt-oss", replace(f"{EXPERTS}.down_proj_scales", lambda x: x.mT), None, "has shape"),
        ("minimax-m3", remove(f"{Q}.weight_scale_inv"), None, "weight_scale_inv is missing"),
        ("deepseek-v4", None, setting(expert_dtype="fp8"), "integers or FP4"),
        ("deepseek-v4", None, setting(expert_dtype="fp6"), "expert_dtype is 'fp6'"),
    ],
)
def test_what_is_not_taken_is_named_before_a_weight_is_read(
    checkpoint, monkeypatch, name, tensors, settings, words
):
    edit(folder := checkpoint(name), tensors, settings)
    monkeypatch.delattr(transformers.PreTrainedModel, "_load_pretrained_model")
    with pytest.raises(ValueError, match=re.escape(words)):
        twofold.from_pretrained(folder)


@pytest.mark.parametrize(
    ("name", "key", "change", "words"),
    [
        ("gpt-oss", f"{EXPERTS}.down_proj_scales", lambda x: x | 255, "NaN in E8M0"),
        ("gptq", f"{Q}.scales", lambda x: x / 0, "an infinity or a NaN"),
        ("gptq", f"{Q}.qzeros", lambda x: x + 0x11111111, "checkpoint_format is not 'gptq'"),
        ("minimax-m3", f"{Q}.weight_scale_inv", lambda x: x.float(), "powers of two"),
    ],
)
def test_a_scale_or_zero_point_that_cannot_be_right_is_named(checkpoint, name, key, change, words):
    edit(folder := checkpoint(name), replace(key, change))
    with pytest.raises(ValueError, match=words):
        twofold.from_pretrained(folder)


def test_the_zero_biases_that_autogptq_adds_change_nothing(original, checkpoint):
    def add_biases(state):
        for key in [key for key in state if key.endswith(".qweight")]:
            state.setdefault(
                key.replace("qweight", "bias"), torch.zeros(state[key].shape[1]).half()
            )

    edit(folder := checkpoint("gptq"), add_biases)
    assert_same(twofold.from_pretrained(folder), twofold.from_pretrained(original("gptq")[0]))


def test_deepseeks_other_spellings_give_the_same_bits(original, checkpoint):
    """V4 has expert_dtype at the top of its config, and UE8M0 scales may be held in fp32."""

    def widen(state):
        state.update({key: x.float() for key, x in state.items() if x.dtype == E8M0})

    edit(folder := checkpoint("deepseek-v4.1"), widen, lambda x: x.pop("expert_dtype"))
    edit_config(folder, lambda config: config.update(expert_dtype="fp4"))
    wanted = twofold.from_pretrained(original("deepseek-v4.1")[0])
    assert_same(twofold.from_pretrained(folder), wanted)


def test_what_no_format_holds_is_not_saved(original, tmp_path):
    model = twofold.from_pretrained(original("gptq-zeros")[0])
    model.get_submodule(Q).input_scale = torch.tensor(1.0)
    with pytest.raises(ValueError, match=f"can hold {Q}"):
        model.save_pretrained(tmp_path)
    assert not any(tmp_path.iterdir())
