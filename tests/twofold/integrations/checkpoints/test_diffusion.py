"""Converted models and pipelines of diffusers come back from a folder."""

import json

import pytest
import torch

import twofold
from tests.emulation import emulated_kernels
from tests.support import RECIPES, same_bits
from tests.twofold.integrations.checkpoints.kills import after_each_step, assert_is_clean, seen
from tests.twofold.integrations.checkpoints.published import assert_same, layers_of

diffusers = pytest.importorskip("diffusers")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore:convert left")


@pytest.fixture(autouse=True)
def emulated():
    with emulated_kernels(), torch.no_grad():
        yield


def inputs():
    torch.manual_seed(0)
    floats = {"hidden_states": (1, 16, 16), "encoder_hidden_states": (1, 8, 32)}
    floats |= {"pooled_projections": (1, 32), "timestep": (1,), "img_ids": (16, 3)}
    return {key: torch.rand(x).bfloat16() for key, x in (floats | {"txt_ids": (8, 3)}).items()}


def flux(recipe=None, **options):
    sizes = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6)}
    sizes |= {"joint_attention_dim": 32, "pooled_projection_dim": 32, "in_channels": 16}
    model = diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, **sizes)
    model = model.bfloat16().eval()
    if recipe:
        assert twofold.convert(model, recipe, **options).converted
    return model


@pytest.mark.parametrize(
    ("recipe", "static", "options"),
    [
        *((recipe, False, {}) for recipe in RECIPES),
        ("tensor", True, {"max_shard_size": "20KB", "variant": "fp8"}),
    ],
)
def test_a_model_comes_back(tmp_path, recipe, static, options):
    model = flux(recipe, calibrate=[inputs()] if static else None, skip="to_v")
    model.save_pretrained(tmp_path, **options)
    model.save_config(tmp_path)
    again = twofold.from_pretrained(tmp_path, variant=options.get("variant"))
    assert_same(again, model)
    assert same_bits(again(**inputs()).sample, model(**inputs()).sample)
    assert "quantization_config" not in {*model.config, *again.config}
    with pytest.raises(ValueError, match="Unknown quantization type, got twofold"):
        type(model).from_pretrained(tmp_path, variant=options.get("variant"))


def test_keywords(tmp_path):
    flux("row").save_pretrained(tmp_path / "transformer")
    keywords = {"subfolder": "transformer", "device_map": "cpu", "batch_invariant": True}
    model = twofold.from_pretrained(tmp_path, torch_dtype=torch.float16, **keywords)
    assert {x.dtype for x in model.parameters()} == {torch.float16, torch.float8_e4m3fn}
    kinds = {(x.weight_scale.dtype, x.batch_invariant) for x in layers_of(model).values()}
    assert kinds == {(torch.float32, True)}
    for wrong, words in [({"device_map": "auto"}, "one device"), ({"x": 1}, "does not take x")]:
        with pytest.raises(ValueError, match=words):
            twofold.from_pretrained(tmp_path, **keywords | wrong)


def test_what_is_not_ours_is_named(tmp_path):
    flux("row").save_pretrained(tmp_path)
    config = json.loads((path := tmp_path / "config.json").read_text())
    for change, words in [
        ({"num_layers": 2}, "describes transformer_blocks.1"),
        ({"_class_name": "Mine"}, "names the class 'Mine'"),
        ({"quantization_config": config["quantization_config"] | {"version": 2}}, "version 2"),
    ]:
        path.write_text(json.dumps(config | change))
        with pytest.raises(ValueError, match=words):
            twofold.from_pretrained(tmp_path)
    (source := flux()).save_pretrained(tmp_path, max_shard_size="20KB")
    assert_same(type(source).from_pretrained(tmp_path, torch_dtype=torch.bfloat16), source)
    with pytest.raises(ValueError, match="no quantization_config of twofold's"):
        twofold.from_pretrained(tmp_path)


def test_another_librarys_weights_are_not_deleted(tmp_path):
    (tmp_path / "model.safetensors").write_bytes(b"mine")
    with pytest.raises(ValueError, match="save to another folder"):
        flux("row").save_pretrained(tmp_path)
    assert_is_clean(tmp_path, {"model.safetensors": b"mine"})


def add_adapter(model, _):
    model.add_adapter(pytest.importorskip("peft").LoraConfig(target_modules=["to_q"]))


def offload(model, folder):
    options = {"offload_type": "leaf_level", "offload_to_disk_path": str(folder)}
    model.enable_group_offload(torch.device("cpu"), **options)


@pytest.mark.parametrize(
    ("spoil", "words"),
    [
        (lambda m, _: next(iter(layers_of(m).values())).weight_scale.fill_(torch.nan), "finite"),
        (lambda m, _: m.add_module("extra", twofold.nn.Linear(16, 16)), "extra is FP8"),
        (lambda m, _: {"safe_serialization": False}, "only as safetensors"),
        (add_adapter, "unload any adapters"),
        (offload, "offloaded to disk"),
    ],
)
def test_what_would_not_load_is_not_saved(tmp_path, spoil, words):
    (model := flux("row")).save_pretrained(folder := tmp_path / "model")
    before, options = seen(folder), spoil(model, tmp_path / "offloaded")
    with pytest.raises(ValueError, match=words):
        model.save_pretrained(folder, **options if isinstance(options, dict) else {})
    assert_is_clean(folder, before)


def pipeline(recipe):
    sizes = {"vocab_size": 16, "d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2}
    t5 = transformers.T5EncoderModel(transformers.T5Config(num_layers=1, **sizes)).bfloat16()
    vae = diffusers.AutoencoderKL(block_out_channels=(4,), norm_num_groups=2).bfloat16()
    if recipe:
        twofold.convert(t5, recipe)
    absent = dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"])
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    return diffusers.FluxPipeline(
        scheduler=scheduler, vae=vae, text_encoder_2=t5, transformer=flux(recipe), **absent
    )


def test_a_pipeline_is_replaced_whole_and_comes_back(tmp_path):
    folder, new = tmp_path / "pipeline", pipeline("row")
    pipeline(None).save_pretrained(folder, max_shard_size="100KB")
    before = seen(folder)
    killed = after_each_step(folder, lambda: new.save_pretrained(folder), tmp_path / "killed")
    new.save_pretrained(tmp_path / "fresh")
    assert_is_clean(folder, after := seen(tmp_path / "fresh"))
    assert all(seen(each) in (before, after) for each in killed)

    absent = dict.fromkeys(["text_encoder", "tokenizer", "tokenizer_2"])
    again = twofold.from_pretrained(next(x for x in killed if seen(x) == after), **absent)
    for part in ("transformer", "text_encoder_2", "vae"):
        assert_same(getattr(again, part), getattr(new, part))
    with pytest.raises(ValueError, match="Unknown quantization type, got twofold"):
        diffusers.FluxPipeline.from_pretrained(folder, **absent)

    next(iter(layers_of(new.transformer).values())).weight_scale.fill_(torch.nan)
    new.vae.post_quant_conv.weight.zero_()  # which is saved first
    with pytest.raises(ValueError, match="not finite"):
        new.save_pretrained(folder)
    assert_is_clean(folder, after)
