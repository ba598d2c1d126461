"""ComfyUI's FP8 files."""

import json

import pytest
import torch
from safetensors.torch import save_file

import twofold
from tests.emulation import emulated_kernels
from tests.support import same_bits
from tests.twofold.integrations.checkpoints.published import layers_of
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.reference import relative_error

diffusers = pytest.importorskip("diffusers")
from tests.twofold.integrations.diffusion_models import tiny  # noqa: E402

# From diffusers' names to the original ones, for a HunyuanVideo with no single-stream block, since
# diffusers splits those at a fixed width.
NAMES = {
    "transformer_blocks": "double_blocks",
    "attn.to_out.0": "img_attn_proj",
    "0.attn.to_add_out": "0.txt_attn_proj",
    "norm1.linear": "img_mod.linear",
    "ff.net.0.proj": "img_mlp.fc1",
}
QKV, PROJ = "double_blocks.0.img_attn_qkv", "double_blocks.0.img_attn_proj"


@pytest.fixture
def source(tmp_path):
    """A model, its inputs, and its tensors as the original code names and joins them."""
    model, inputs = tiny("hunyuan-video")
    model.single_transformer_blocks = torch.nn.ModuleList()
    model.register_to_config(num_single_layers=0, num_refiner_layers=0)
    model.context_embedder.token_refiner.refiner_blocks = torch.nn.ModuleList()
    model.save_config(tmp_path)
    tensors = dict(model.state_dict())
    for leaf in ("weight", "bias"):
        parts = [tensors.pop(f"transformer_blocks.0.attn.to_{x}.{leaf}") for x in "qkv"]
        tensors[f"{QKV}.{leaf}"] = torch.cat(parts)
        halves = tensors.pop(f"norm_out.linear.{leaf}").chunk(2)
        tensors[f"final_layer.adaLN_modulation.1.{leaf}"] = torch.cat(halves[::-1])
    for own, original in NAMES.items():
        tensors = {key.replace(own, original): x for key, x in tensors.items()}
    return model, inputs, tensors


def marker(**fields):
    return torch.tensor(list(json.dumps(fields).encode()), dtype=torch.uint8)


def in_form(tensors, form, dtype=E4M3):
    """The file's tensors and metadata."""
    if form == "unscaled":
        return {key: x.to(dtype) for key, x in tensors.items()}, None
    found, layers, name = dict(tensors), {}, str(dtype).removeprefix("torch.")
    for key, x in tensors.items():
        if x.dim() == 2:
            layer, largest = key.removesuffix(".weight"), x.float().abs().amax(1, keepdim=True)
            scale = (largest if form == "by-row" else largest.max()) / 448
            found[key], layers[layer] = (x / scale).to(dtype), {"format": name}
            leaves = (
                ("scale_weight", "scale_input")
                if form == "old"
                else ("weight_scale", "input_scale")
            )
            found |= {f"{layer}.{leaves[0]}": scale, f"{layer}.{leaves[1]}": torch.tensor(1.0)}
            if form in ("marked", "by-row"):
                found[f"{layer}.comfy_quant"] = marker(format=name)
    if form == "old":
        found["scaled_fp8"] = torch.zeros(2, dtype=dtype)
    header = {"_quantization_metadata": json.dumps({"layers": layers})}
    return found, header if form == "header" else None


def load(folder, tensors, metadata=None, **options):
    save_file(
        {key: x.contiguous() for key, x in tensors.items()}, folder / "a.safetensors", metadata
    )
    kind, options = diffusers.HunyuanVideoTransformer3DModel, {"config": folder} | options
    return twofold.from_single_file(kind, folder / "a.safetensors", **options)


@pytest.mark.parametrize(
    ("form", "dtype", "prefix"),
    [
        ("marked", E4M3, ""),
        ("by-row", E4M3, ""),
        ("header", E5M2, "model.diffusion_model."),
        ("old", E4M3, "model.diffusion_model."),
        ("unscaled", E4M3, ""),
    ],
)
def test_each_form_keeps_its_bits(source, tmp_path, form, dtype, prefix):
    original, inputs, tensors = source
    tensors, metadata = in_form(tensors, form, dtype)
    others = {"vae.conv.weight": torch.zeros(1, dtype=torch.int8)} if prefix else {}
    model = load(tmp_path, {prefix + key: x for key, x in tensors.items()} | others, metadata)
    attention = model.transformer_blocks[0].attn
    qkv = attention.to_q, attention.to_k, attention.to_v
    assert same_bits(torch.cat([x.weight for x in qkv]), tensors[f"{QKV}.weight"])
    scale = tensors.get(f"{QKV}.weight_scale", tensors.get(f"{QKV}.scale_weight", torch.ones(())))
    assert torch.equal(torch.cat([x.weight_scale for x in qkv]), scale.expand(192, 1))
    assert len(layers_of(model)) == 14 and model.dtype == torch.bfloat16
    with emulated_kernels(), torch.no_grad():
        assert twofold.fuse(model).fused == ["transformer_blocks.0"]
        error = relative_error(model(**inputs).sample, original(**inputs).sample.double())
    assert error < (0.06 if dtype == E4M3 else 0.12)


@pytest.mark.L1
@pytest.mark.parametrize(("form", "dtype"), [("marked", E4M3), ("old", E5M2)])
@torch.no_grad()
def test_it_loads_onto_the_gpu_and_is_saved_from_there(source, tmp_path, form, dtype):
    original, inputs, tensors = source
    inputs = {name: x.cuda() for name, x in inputs.items()}
    twofold.fuse(model := load(tmp_path, *in_form(tensors, form, dtype), device_map="cuda"))
    found, exact = model(**inputs).sample, original.cuda()(**inputs).sample.double()
    assert relative_error(found, exact) < (0.06 if dtype == E4M3 else 0.12)
    model.save_pretrained(tmp_path / "saved")
    twofold.fuse(again := twofold.from_pretrained(tmp_path / "saved", device_map="cuda"))
    assert same_bits(again(**inputs).sample, found)


def test_the_config_is_found_and_layers_are_chosen(source, tmp_path, monkeypatch):
    (tmp_path / "transformer").mkdir()
    (tmp_path / "config.json").rename(tmp_path / "transformer/config.json")
    found = {"pretrained_model_name_or_path": str(tmp_path)}
    monkeypatch.setattr(
        "twofold.integrations.checkpoints.single_file.fetch_diffusers_config", lambda _: found
    )
    tensors, _ = in_form(source[2], "marked")
    tensors[f"{PROJ}.comfy_quant"] = marker(format="float8_e4m3fn", full_precision_matrix_mult=True)
    model = load(tmp_path, tensors, config=None, include="proj_out", dtype=torch.float16)
    assert "proj_out" in layers_of(model)
    expected = (tensors[f"{PROJ}.weight"].float() * tensors[f"{PROJ}.weight_scale"]).half()
    assert same_bits(model.transformer_blocks[0].attn.to_out[0].weight, expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"comfy_quant": marker(format="nvfp4")}, "has the format .*nvfp4"),
        ({"comfy_quant": marker(format="float8_e4m3fn", convrot=True)}, "has the format .*convrot"),
        ({"comfy_quant": marker()[:-1]}, "comfy_quant of .* is malformed"),
        ({"weight_scale": None}, "lacks its weight or weight_scale"),
        ({"weight_scale": torch.tensor(torch.nan)}, "not finite"),
        ({"weight_scale": torch.ones(2, 2)}, "one for each of 64 rows"),
        ({"scale_weight": torch.ones(())}, "two scales"),
        ({"pre_quant_scale": torch.ones(64)}, "has .*pre_quant_scale"),
        ({"weight": torch.ones(64, 64, dtype=torch.int8), "comfy_quant": None}, "is torch.int8"),
        ({"weight": torch.ones(64, 32).to(E4M3)}, "but the config describes"),
        ({"bias": None}, "describes .*to_out.0.bias"),
    ],
)
def test_anything_else_is_named(source, tmp_path, change, words):
    tensors = in_form(source[2], "marked")[0] | {f"{PROJ}.{k}": x for k, x in change.items()}
    with pytest.raises(ValueError, match=words):
        load(tmp_path, {key: x for key, x in tensors.items() if x is not None})


def test_other_files_are_named(source, tmp_path):
    with pytest.raises(ValueError, match="has no FP8 weight"):
        load(tmp_path, source[2])
    (path := tmp_path / "a.safetensors").write_bytes(path.read_bytes()[:-9])
    with pytest.raises(ValueError, match="is cut off"):
        twofold.from_single_file(diffusers.FluxTransformer2DModel, path)
    with pytest.raises(ValueError, match="not a safetensors file"):
        twofold.from_single_file(diffusers.FluxTransformer2DModel, tmp_path / "a.gguf")
    load(tmp_path, in_form(source[2], "old")[0])
    tiny("flux")[0].save_config(tmp_path)
    with pytest.raises(ValueError, match="does not hold a FluxTransformer2DModel"):
        twofold.from_single_file(diffusers.FluxTransformer2DModel, path, config=tmp_path)
