"""Checkpoints in the states in which people have them."""

import hashlib
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import twofold
from tests.twofold.integrations.checkpoints.published import (
    assert_same,
    edit_config,
    layers_of,
    publish,
    tiny,
)
from twofold.common.dtypes import E4M3

RELEASED = Path(__file__).with_name("released")  # saved by 0.1.0, with a digest of each state
DIGESTS = json.loads((RELEASED / "sha256.json").read_text())
Q = "model.layers.0.self_attn.q_proj"


@pytest.mark.parametrize("name", DIGESTS)
def test_a_released_checkpoint_keeps_its_bits(name):
    digest = hashlib.sha256()
    for key, x in sorted(twofold.from_pretrained(RELEASED / name).state_dict().items()):
        digest.update(key.encode() + x.flatten().view(torch.uint8).numpy().tobytes())
    assert digest.hexdigest() == DIGESTS[name]


def edit(path, change):
    state = {key: x.clone() for key, x in load_file(path).items()}
    change(state)
    save_file(state, path)


@pytest.fixture
def sharded(convert, tmp_path):
    (model := convert(tiny("llama"), "row")).save_pretrained(tmp_path, max_shard_size="400KB")
    return model


def test_a_single_file_beside_shards(sharded, tmp_path):
    sharded.save_pretrained(tmp_path / "one")
    single = shutil.copy(tmp_path / "one/model.safetensors", tmp_path)
    assert_same(twofold.from_pretrained(tmp_path), sharded)
    edit(single, lambda state: state[f"{Q}.weight_scale"].mul_(2))
    with pytest.raises(ValueError, match=f"two versions of {Q}.weight_scale"):
        twofold.from_pretrained(tmp_path)
    for shard in tmp_path.glob("model-*"):  # transformers deletes these, and leaves their index.
        shard.unlink()
    scales = (x.get_submodule(Q).weight_scale for x in (twofold.from_pretrained(tmp_path), sharded))
    assert torch.equal(next(scales), 2 * next(scales))


def test_an_index_may_list_a_shard_with_the_single_files_name(sharded, tmp_path):
    index, shard = tmp_path / "model.safetensors.index.json", min(tmp_path.glob("model-*"))
    index.write_text(index.read_text().replace(shard.name, "model.safetensors"))
    shard.rename(tmp_path / "model.safetensors")
    assert_same(twofold.from_pretrained(tmp_path), sharded)


def test_a_tensor_in_two_shards_is_the_indexs_or_is_refused(sharded, tmp_path):
    first, *_, last = sorted(tmp_path.glob("model-*"))

    originals = {path: min(load_file(path).items()) for path in (first, last)}

    def add_stale(home, other):
        key, x = originals[home]
        edit(other, lambda state: state.update({key: torch.zeros_like(x)}))
        return key

    add_stale(last, first)
    assert_same(twofold.from_pretrained(tmp_path), sharded)
    with pytest.raises(ValueError, match=f"two versions of {add_stale(first, last)}"):
        twofold.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("key", "alias"),
    [("model.norm.weight", "norm.weight"), (f"{Q}.weight_scale_inv", f"{Q}.weight_scale")],
)
def test_a_tensor_under_two_names(tmp_path, key, alias):
    publish(tiny("llama"), tmp_path, "fp8")
    edit(tmp_path / "model.safetensors", lambda state: state.update({alias: state[key] * 2}))
    with pytest.raises(ValueError, match="two versions of"):
        twofold.from_pretrained(tmp_path)


def test_the_generation_config_is_read_or_refused(sharded, tmp_path):
    path = tmp_path / "generation_config.json"
    path.write_bytes('\ufeff{\r\n"eos_token_id": [7, 9]\r\n}'.encode())
    assert twofold.from_pretrained(tmp_path).generation_config.eos_token_id == [7, 9]
    path.write_text('{"eos_token_id": [7, 9],}')
    with pytest.raises(ValueError, match=f"{path} is malformed: .* line 1 column 2"):
        twofold.from_pretrained(tmp_path)
    path.write_text('{"eos_token_id": ["7"]}')
    with pytest.raises(ValueError, match="eos_token_id must be integers"):
        twofold.from_pretrained(tmp_path)
    path.unlink()
    path.symlink_to("../blobs/0")
    with pytest.raises(FileNotFoundError, match=f"{path} is a broken link"):
        twofold.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("slip", "words"),
    [
        ({"hidden_size": "256"}, "hidden_size"),
        ({"hidden_act": "siluu"}, "hidden_act is 'siluu'"),
        ({"num_key_value_heads": 0}, "num_key_value_heads is 0"),
        ({"dtype": "bfloat61"}, "dtype is 'bfloat61'"),
        ({"vocab_size": 500}, "must have shape (500, 256)"),
        ({"architectures": "LlamaForCausalLM"}, "architectures"),
        ({"quantization_config": "fp8"}, "quantization_config"),
    ],
)
def test_a_slip_in_the_config_is_named(tmp_path, slip, words):
    publish(tiny("llama"), tmp_path, "fp8")
    edit_config(tmp_path, lambda config: config.update(slip))
    with pytest.raises(ValueError, match=re.escape(words)):
        twofold.from_pretrained(tmp_path)


@pytest.mark.parametrize("layout", ["autofp8-static", "channel-by-token"])
def test_settings_in_any_letter_case(tmp_path, layout):
    publish(tiny("llama"), tmp_path, layout)
    expected, path = twofold.from_pretrained(tmp_path), tmp_path / "config.json"
    words = r': "(static|float|channel|token)"'
    path.write_text(re.sub(words, lambda found: found[0].title(), path.read_text()))
    assert_same(twofold.from_pretrained(tmp_path), expected)
    if layout == "channel-by-token":
        preset = {"config_groups": {"fp8_dynamic": ["Linear"]}}
        edit_config(tmp_path, lambda config: config["quantization_config"].update(preset))
        assert_same(twofold.from_pretrained(tmp_path), expected)


@pytest.mark.parametrize(
    ("layout", "key", "shape", "block"),
    [
        ("fp8", "model.embed_tokens", (1,), (512, 256)),
        ("fp8", "model.embed_tokens", (512,), (1, 256)),
        ("autofp8-static", "model.embed_tokens", (512, 1), (1, 256)),
        ("channel-by-token", "model.embed_tokens", (4, 2), (128, 128)),
        ("channel-by-token", "model.embed_tokens", (512, 8), (1, 32)),
        ("fp8", "model.norm", (), (256,)),
    ],
)
def test_fp8_outside_the_linear_layers_has_any_granularity(tmp_path, layout, key, shape, block):
    publish(source := tiny("qwen2"), tmp_path, layout)  # Its head is tied to the embeddings.
    weight = (source.get_parameter(f"{key}.weight").detach() * 100).to(E4M3)
    scale = torch.rand(shape) + 0.5
    tensors = {f"{key}.weight": weight, f"{key}.weight_scale": scale}
    edit(tmp_path / "model.safetensors", lambda state: state.update(tensors))
    grid = [size // side for size, side in zip(weight.shape, block, strict=True)]
    expected = (weight.float() * torch.kron(scale.view(grid), torch.ones(block))).bfloat16()
    model = twofold.from_pretrained(tmp_path, batch_invariant=True)
    assert torch.equal(model.get_parameter(f"{key}.weight"), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def multimodal(kind):
    text = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 28, "patch_size": 14}
    if kind == "qwen3_5":
        text["layer_types"] = ["full_attention"]
        vision = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}
    if kind == "llama4":
        text |= {"num_local_experts": 2, "intermediate_size_mlp": 64}
        vision |= {"projector_input_dim": 32, "projector_output_dim": 32, "vision_output_dim": 32}
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=vision)
    return transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)


@pytest.mark.filterwarnings("ignore:transformers cannot read")
@pytest.mark.parametrize(
    ("kind", "name"),
    [
        ("gemma3", "Gemma3ForCausalLM"),
        ("qwen3_5", "Qwen3_5ForCausalLM"),
        ("llama4", "Llama4ForCausalLM"),
        ("llava", "LlamaForCausalLM"),
    ],
)
def test_the_text_model_alone(convert, tmp_path, kind, name):
    whole = convert(multimodal(kind), "row", include="lm_head")
    whole.save_pretrained(tmp_path)
    model = twofold.from_pretrained(tmp_path, architectures=[name])
    assert type(model).__name__ == name
    decoder = whole.language_model.model if kind == "llama4" else whole.model.language_model
    assert layers_of(model.model)
    assert_same(model.model, decoder)
    assert_same(model.lm_head, whole.get_output_embeddings())
    model.save_pretrained(tmp_path / "text")
    assert_same(twofold.from_pretrained(tmp_path / "text"), model)
