"""What `save_pretrained` writes comes back: to twofold bit for bit, and to plain transformers."""

import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import twofold
from tests.support import CUDA, same_bits
from tests.twofold.integrations.checkpoints.published import (
    assert_same,
    float_state,
    layers_of,
    publish,
    settings_of,
    tiny,
)
from tests.twofold.nn.models import tokens, typical_error
from tests.twofold.nn.writers import as_with_a_gpu
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.common.reference import relative_error

RAGGED = {"hidden_size": 320, "intermediate_size": 192, "moe_intermediate_size": 96}


def assert_comes_back(model, source, folder, **options):
    model.save_pretrained(folder, **options)
    assert_same(twofold.from_pretrained(folder), model)
    if settings_of(folder)["quant_method"] == "fp8":  # With a GPU it would fetch its own kernels.
        keywords = {"quantization_config": transformers.FineGrainedFP8Config(dequantize=True)}
    else:
        keywords = {}
        pytest.importorskip("compressed_tensors")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        plain, report = type(source).from_pretrained(folder, output_loading_info=True, **keywords)
        logits = plain(tokens("cpu")).logits  # This dequantises compressed-tensors' layers.
        assert typical_error(logits, source(tokens("cpu")).logits) < 0.15
    assert not report["missing_keys"]
    found = plain.state_dict()
    for key, x in float_state(model, source).items():
        if source.config.model_type == "llama4_text" and ".experts." in key:
            module, name = key.replace("gate_", "").rsplit(".", 1)
            first = found[f"{module}.0.{name}.weight"]
            found[key], x = first.t(), x[0, :, -len(first) :]  # It holds them one by one.
        if x.is_floating_point() and x.any():
            assert relative_error(found[key], x.double()) < 2**-7, key  # Its scales are bf16.


@pytest.mark.filterwarnings("error:transformers cannot read")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("kind", [pytest.param("qwen2", marks=pytest.mark.wide), "qwen3_moe"])
def test_every_recipe_comes_back(convert, tmp_path, kind, recipe, static):
    model = convert(source := tiny(kind), recipe, static)
    assert_comes_back(model, source, tmp_path)
    method = "fp8" if recipe == "block" else "compressed-tensors"
    assert settings_of(tmp_path)["quant_method"] == method
    assert settings_of(tmp_path).get("weight_block_size", [128, 128]) == [128, 128]
    saved = load_file(tmp_path / "model.safetensors")
    assert {x.dtype for key, x in saved.items() if key.endswith("_proj.weight")} == {E4M3}
    assert ("lm_head.weight" in saved) != source.config.tie_word_embeddings
    assert not hasattr(model.config, "quantization_config")


@pytest.mark.filterwarnings("error:transformers cannot read")
@pytest.mark.parametrize(
    ("kind", "recipe", "changes"),
    [
        ("mixtral", "row", {}),
        ("mixtral", "block", {}),
        ("llama4_text", "row", {}),
        ("llama4_text", "block", {}),
        ("qwen2", "block", RAGGED),
        ("qwen3_moe", "block", RAGGED),
    ],
)
def test_other_names_and_sizes(convert, tmp_path, kind, recipe, changes):
    source = tiny(kind, **changes)
    assert_comes_back(convert(source, recipe), source, tmp_path, max_shard_size="500KB")
    assert (tmp_path / "model.safetensors.index.json").exists()


@pytest.mark.parametrize(
    ("kind", "recipe"),
    [("gpt_oss", "block"), ("gpt2", "row"), ("qwen3_vl_moe", "row"), ("granitemoe", "tensor")],
)
def test_what_transformers_would_misread_is_widened(convert, tmp_path, kind, recipe):
    model = convert(source := tiny(kind), recipe, static=recipe == "tensor")
    with pytest.warns(UserWarning, match="saved dequantised"):
        assert_comes_back(model, source, tmp_path)
    (tmp_path / "fp8_scales.twofold").unlink()
    with pytest.raises(FileNotFoundError, match=r"fp8_scales\.twofold is missing"):
        twofold.from_pretrained(tmp_path)


@pytest.mark.filterwarnings("ignore:transformers cannot read")
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
def test_widened_weights_keep_their_bits_in_any_dtype(convert, tmp_path, dtype):
    source = tiny("gpt2").to(dtype)
    source.transformer.h[0].mlp.c_fc.weight.data *= torch.logspace(-6, 3, 1024, dtype=dtype)
    (model := convert(source, "row")).save_pretrained(tmp_path)
    assert_same(twofold.from_pretrained(tmp_path), model)


def test_a_fused_model_comes_back(convert, tmp_path):
    model = convert(source := tiny("qwen2"), "row")
    assert twofold.fuse(model).fused
    assert_comes_back(model, source, tmp_path)


def test_a_mixture_of_recipes(convert, tmp_path):
    source = tiny("qwen3_moe")
    model = convert(source, "block", skip=["experts", "q_proj", "o_proj"])
    twofold.convert(model.model.layers[0].mlp, "tensor")
    twofold.convert(model, "row", skip="o_proj")
    assert_comes_back(model, source, tmp_path)
    assert len(settings_of(tmp_path)["config_groups"]) == 3


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_a_converted_head_that_was_tied(convert, tmp_path, recipe):
    source = tiny("qwen2")
    with pytest.warns(UserWarning, match="such as lm_head.weight"):
        assert_comes_back(convert(source, recipe, include="lm_head"), source, tmp_path)


@pytest.mark.parametrize("layout", ["fp8", "autofp8-static", "tensor-by-token", "fbgemm"])
def test_a_loaded_model_is_saved_again(tmp_path, layout):
    publish(tiny("llama" if layout == "fbgemm" else "qwen3_moe"), tmp_path, layout)
    model = twofold.from_pretrained(tmp_path)
    model.save_pretrained(tmp_path / "again")
    assert_same(twofold.from_pretrained(tmp_path / "again"), model)
    limit = settings_of(tmp_path / "again").get("activation_scale_ub")
    assert limit == (1200 if layout == "fbgemm" else None)


def test_a_copy_saves_itself_and_a_float_model_is_saved_as_before(convert, tmp_path):
    torch.save(convert(source := tiny("llama"), "row"), tmp_path / "pickle")
    model = torch.load(tmp_path / "pickle", weights_only=False)
    model.save_pretrained(tmp_path, state_dict=model.state_dict())
    assert_same(twofold.from_pretrained(tmp_path), model)
    source.save_pretrained(tmp_path)
    assert_same(type(source).from_pretrained(tmp_path), source)


def test_what_cannot_be_saved_is_refused_before_any_file(convert, tmp_path):
    model = convert(source := tiny("llama"), "row")
    with pytest.raises(ValueError, match="state_dict differs"):
        model.save_pretrained(tmp_path, state_dict=source.state_dict())
    model.model.extra = next(iter(layers_of(model).values()))
    with pytest.raises(ValueError, match=r"model\.extra is FP8"):
        model.save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


def _distilbert():
    config = transformers.DistilBertConfig(vocab_size=64, dim=128, hidden_dim=128, n_heads=2)
    config.n_layers = 1
    return transformers.DistilBertForSequenceClassification(config)


def _switch():
    sizes = {"vocab_size": 64, "d_model": 128, "d_ff": 128, "num_heads": 2, "num_experts": 2}
    config = transformers.SwitchTransformersConfig(**sizes, num_layers=2, num_decoder_layers=2)
    config.encoder_sparse_step = 1
    return transformers.SwitchTransformersEncoderModel(config)


@pytest.mark.parametrize(
    ("make", "method"),
    [
        (lambda: tiny("mamba"), "fp8"),  # The holder of in_proj has a matrix of its own.
        (_distilbert, "compressed-tensors"),  # "pre_classifier" ends as its head does.
        (_switch, "compressed-tensors"),  # Its experts are no stack.
    ],
)
def test_transformers_own_fp8_layers_get_every_scale(convert, tmp_path, make, method):
    (model := convert(make(), "block")).save_pretrained(tmp_path)
    assert settings_of(tmp_path)["quant_method"] == method
    assert_same(twofold.from_pretrained(tmp_path), model)
    pytest.importorskip("compressed_tensors")
    with as_with_a_gpu():
        _, report = type(model).from_pretrained(tmp_path, output_loading_info=True)
    assert not any(report.values())


@pytest.mark.parametrize("recipe", ["row", "block"])
def test_transformers_may_take_the_head_off_or_put_it_on(convert, tmp_path, recipe):
    pytest.importorskip("compressed_tensors")
    model = convert(tiny("qwen2"), recipe, skip="q_proj")
    for saved, read in ((model, model.model), (model.model, model)):
        saved.save_pretrained(tmp_path)
        with as_with_a_gpu():
            _, report = type(read).from_pretrained(tmp_path, output_loading_info=True)
        assert not any(report.values())


@pytest.mark.filterwarnings("ignore:transformers cannot read")
@pytest.mark.parametrize(("recipe", "skip"), [("row", "experts"), ("block", ())])
def test_llama4s_float_and_widened_experts(convert, tmp_path, recipe, skip):
    source = tiny("llama4_text", intermediate_size=192)
    assert_comes_back(convert(source, recipe, skip=skip), source, tmp_path)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.filterwarnings("ignore:transformers cannot read")
@pytest.mark.parametrize("variant", [None, "fp8"])
def test_a_save_replaces_every_file_of_an_earlier_one(convert, tmp_path, variant):
    convert(tiny("gpt2"), "row").save_pretrained(tmp_path / "used", variant=variant)
    model = convert(tiny("llama"), "row")
    for size in ("500KB", "1GB"):
        for folder in ("used", size):
            model.save_pretrained(tmp_path / folder, max_shard_size=size, variant=variant)
        assert contents(tmp_path / "used") == contents(tmp_path / size)
        assert_same(twofold.from_pretrained(tmp_path, subfolder="used", variant=variant), model)


def test_a_save_spoils_no_other_checkpoint(convert, tmp_path):
    (source := tiny("llama")).save_pretrained(blobs := tmp_path / "blobs")
    model, before = convert(source, "row"), contents(blobs)
    (links := tmp_path / "links").mkdir()
    for path in blobs.iterdir():  # as in the Hub's cache
        (links / path.name).symlink_to(path)
    model.save_pretrained(links)
    assert_same(twofold.from_pretrained(links), model)
    with pytest.raises(ValueError, match=r"model\.safetensors would be misread"):
        model.save_pretrained(blobs, variant="fp8")
    with pytest.raises(NotADirectoryError):
        model.save_pretrained(blobs / "config.json")
    model.save_pretrained(blobs, is_main_process=False)
    model.generation_config.temperature = 0.5  # refused once config.json has been written
    with pytest.raises(ValueError, match="temperature"):
        model.save_pretrained(blobs)
    assert contents(blobs) == before


@pytest.mark.filterwarnings("ignore:transformers cannot read")
@pytest.mark.parametrize("factor", [1.03, 4])
def test_a_widened_weight_that_was_changed_is_refused(convert, tmp_path, factor):
    convert(tiny("gpt2"), "row").save_pretrained(tmp_path)
    state = load_file(tmp_path / "model.safetensors")
    state[key] = state[key := "transformer.h.0.mlp.c_fc.weight"] * factor
    save_file(state, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=f"{key} was changed"):
        twofold.from_pretrained(tmp_path)


def test_a_loaded_models_config_is_the_checkpoints(convert, tmp_path):
    convert(tiny("llama"), "row").save_pretrained(tmp_path)
    model, settings = twofold.from_pretrained(tmp_path), settings_of(tmp_path)
    assert model.config.quantization_config.to_dict() == settings  # as peft reads it
    model.config.save_pretrained(tmp_path)
    assert settings_of(tmp_path) == settings
    assert_same(twofold.from_pretrained(tmp_path, config=model.config), model)


@pytest.mark.L1
@pytest.mark.filterwarnings("ignore:transformers cannot read")
@pytest.mark.parametrize("static", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize(
    "kind", ["qwen2", "qwen3_moe", pytest.param("gpt_oss", marks=pytest.mark.wide)]
)
def test_a_reloaded_model_runs(tmp_path, kind, recipe, static):
    model, ids = tiny(kind).to(CUDA), tokens(CUDA)
    with torch.no_grad():
        expected = model(ids).logits
        twofold.convert(model, recipe, calibrate=[ids] if static else None)
        model.save_pretrained(tmp_path)
        again = twofold.from_pretrained(tmp_path, device_map=CUDA)
        assert_same(again, model)
        assert same_bits(again(ids).logits, model(ids).logits)
        assert typical_error(again(ids).logits, expected) < 0.15
