"""Loading FP8 checkpoints. Only the last test needs a GPU."""

import json
import re
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import twofold
from tests.support import CUDA, python, same_bits
from tests.twofold.nn import writers
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.common.dtypes import E4M3
from twofold.nn.layer import Layer

UP = "model.layers.1.mlp.experts.10.up_proj"
Q = "model.layers.0.self_attn.q_proj"


def assert_holds(model, expected, recipe, static=False):
    """Every tensor is exactly the library's, and every projection is FP8."""
    found = {key: x for key, x in model.state_dict().items() if key in expected}
    layers = {name: x for name, x in model.named_modules() if isinstance(x, Layer)}
    for name, layer in layers.items():
        assert (layer.weight.dtype, layer.weight_scale.dtype) == (E4M3, torch.float32)
        assert (layer.recipe, layer.input_scale is not None) == (recipe, static)
        stack = name.replace("experts.up", "experts.gate_up_proj").replace("s.down", "s.down_proj")
        key = stack if layer.weight.dim() == 3 else f"{name}.weight"
        found[key] = twofold.dequantize(layer.weight, layer.weight_scale, expected[key].dtype)
    assert found.keys() == expected.keys()
    assert all(torch.equal(found[key].to(x), x) for key, x in expected.items())
    assert [name for name, x in model.named_modules() if type(x) is torch.nn.Linear] == ["lm_head"]


def edit(folder, tensors=None, settings=None):
    if tensors:
        state = load_file(folder / "model.safetensors")
        tensors(state)
        save_file(state, folder / "edited")
        (folder / "edited").replace(folder / "model.safetensors")
    if settings:
        config = json.loads((folder / "config.json").read_text())
        settings(config["quantization_config"])
        (folder / "config.json").write_text(json.dumps(config))


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    made = {}

    def original(preset):
        if preset not in made:
            made[preset] = tmp_path_factory.mktemp(preset)
            if preset == "fine":
                writers.fine_grained_by_expert(small("qwen3_moe"), made[preset])
            else:
                writers.compressed(small("qwen3_moe"), made[preset], preset)
        return made[preset]

    return original


@pytest.fixture
def checkpoint(originals, tmp_path):
    """A copy of an MoE's checkpoint, to damage."""
    return lambda preset: shutil.copytree(originals(preset), tmp_path / "copy")


@pytest.mark.parametrize(
    ("kind", "recipe", "settings"),
    [
        ("llama", "block", {"shard": "300KB"}),
        ("qwen2", "block", {"scale_fmt": "ue8m0"}),
        ("llama", "tensor", {"weight_block_size": None}),
        ("qwen3_moe", "block", {"shard": "300KB"}),
        ("mixtral", "block", {}),
    ],
)
def test_fine_grained_fp8(tmp_path, kind, recipe, settings):
    expected = writers.fine_grained(small(kind), tmp_path, **settings)
    assert ("shard" in settings) == (tmp_path / "model.safetensors.index.json").exists()
    model, report = twofold.from_pretrained(tmp_path, output_loading_info=True)
    assert_holds(model, expected, recipe)
    assert not any(report.values())


@pytest.mark.parametrize("kind", ["qwen3_moe", "mixtral"])
def test_fine_grained_fp8_as_published(tmp_path, kind):
    expected = writers.fine_grained_by_expert(small(kind), tmp_path)
    model, report = twofold.from_pretrained(tmp_path, output_loading_info=True)
    assert_holds(model, expected, "block")
    assert not any(report.values())


@pytest.mark.parametrize(
    ("preset", "recipe"), [("FP8", "tensor"), ("FP8_DYNAMIC", "row"), ("FP8_BLOCK", "block")]
)
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_compressed_tensors(tmp_path, kind, preset, recipe):
    ragged = small(kind, intermediate_size=320, moe_intermediate_size=192)
    expected = writers.compressed(ragged, tmp_path, preset)
    model, report = twofold.from_pretrained(str(tmp_path), output_loading_info=True)
    assert_holds(model, expected, recipe, static=preset == "FP8")
    assert not any(report.values())


def test_static_scales_are_the_stored_ones(checkpoint):
    folder = checkpoint("FP8")
    model, state = twofold.from_pretrained(folder), load_file(folder / "model.safetensors")
    assert model.get_submodule(Q).input_scale == state[f"{Q}.input_scale"]
    every = [x for key, x in state.items() if re.search(r"layers\.1\..*down_proj.input_scale", key)]
    assert model.model.layers[1].mlp.experts.down.input_scale == max(every)


def test_fine_grained_static_scales_and_stacks(tmp_path):
    """transformers writes neither, so they are added in the form that it reads."""
    expected = writers.fine_grained_by_expert(small("qwen3_moe", num_hidden_layers=1), tmp_path)

    def restack(state):
        path = "model.layers.0.mlp.experts"
        for name, parts in (("gate_up_proj", ("gate", "up")), ("down_proj", ("down",))):
            for end in ("", "_scale_inv"):
                keys = (
                    [f"{path}.{i}.{part}_proj.weight{end}" for part in parts] for i in range(12)
                )
                stack = [torch.cat([state.pop(key) for key in each]) for each in keys]
                state[f"{path}.{name}{end}"] = torch.stack(stack)
            state[f"{path}.{name}_activation_scale"] = torch.arange(12.0)
        for name in "qkvo":
            state[f"model.layers.0.self_attn.{name}_proj.activation_scale"] = torch.tensor(0.25)

    edit(tmp_path, restack, lambda settings: settings.update(activation_scheme="static"))
    model = twofold.from_pretrained(tmp_path)
    assert_holds(model, expected, "block", static=True)
    assert model.get_submodule(Q).input_scale == 0.25
    assert model.model.layers[0].mlp.experts.up.input_scale == 11


@pytest.mark.parametrize("device_map", [None, "cpu", {"model": "cpu", "lm_head": "cpu"}])
def test_transformers_keywords(tmp_path, device_map):
    writers.fine_grained(small("mixtral"), tmp_path / "inner")
    model = twofold.from_pretrained(
        tmp_path,
        subfolder="inner",
        device_map=device_map,
        dtype=torch.float16,
        attn_implementation="eager",
        num_hidden_layers=1,
        batch_invariant=True,
    )
    assert {x.dtype for x in model.parameters()} == {E4M3, torch.float16}
    assert (model.config._attn_implementation, len(model.model.layers)) == ("eager", 1)
    assert model.get_submodule(Q).batch_invariant
    weight = model.get_submodule(Q).weight.clone()
    assert same_bits(model.float().half().get_submodule(Q).weight, weight)


def test_no_weight_is_ever_wide(checkpoint, monkeypatch):
    monkeypatch.setenv("HF_DEACTIVATE_ASYNC_LOAD", "1")  # A mode sees only its own thread.
    folder, seen = checkpoint("fine"), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, call, types, args=(), kwargs=None):
            x = call(*args, **kwargs or {})
            if isinstance(x, torch.Tensor) and x.dim() > 1 and not x.is_meta:
                seen.add((x.dtype, x.shape[-2:]))
            return x

    with Watch():
        twofold.from_pretrained(folder, device_map="cpu")
    shapes = {(256, 256), (128, 256), (256, 128)}
    assert {dtype for dtype, shape in seen if shape in shapes} == {E4M3}


def group(settings):
    return next(iter(settings["config_groups"].values()))


@pytest.mark.parametrize(
    ("preset", "change", "words"),
    [
        ("fine", lambda s: s.update(quant_method="hqq"), "quant_method is 'hqq'"),
        ("fine", lambda s: s.update(weight_block_size=[1, 32]), "weight_scale_inv has shape"),
        ("fine", lambda s: s.update(activation_scheme="static"), "activation_scale is missing"),
        ("fine", lambda s: s.update(weight_block_size=None), "weight_scale_inv has shape"),
        ("fine", lambda s: s.clear(), "holds FP8 weights, such as"),
        ("FP8", lambda s: s.update(format="pack-quantized"), "format is 'pack-quantized'"),
        ("fine", lambda s: s.update(expert_dtype="fp4"), "expert_dtype is 'fp4'"),
        ("fine", lambda s: s.update(weight_block_size=[128, 96]), "weight_block_size is [128, 96]"),
        ("fine", lambda s: s.update(quant_method="modelopt", quant_algo="NVFP4"), "is 'NVFP4'"),
        ("FP8", lambda s: s.update(config_groups={}), "config_groups is {}"),
        ("FP8", lambda s: group(s).update(input_activations=None), "input_activations is None"),
        ("FP8", lambda s: group(s)["weights"].update(type="int"), "weights.type is 'int'"),
        ("FP8", lambda s: group(s)["weights"].update(strategy="group"), "strategy is 'group'"),
        ("FP8", lambda s: group(s)["weights"].update(symmetric=False), "symmetric is False"),
    ],
)
def test_another_scheme_is_named(checkpoint, preset, change, words):
    edit(folder := checkpoint(preset), settings=change)
    with pytest.raises(ValueError, match=re.escape(words)):
        twofold.from_pretrained(folder)


def replace(key, change):
    return lambda state: state.update({key: change(state[key]).contiguous()})


def remove(*keys):
    return lambda state: [state.pop(key) for key in keys]


@pytest.mark.parametrize(
    ("preset", "change", "words"),
    [
        ("fine", remove(f"{Q}.weight_scale_inv"), f"{Q}.weight_scale_inv is missing"),
        ("fine", remove(f"{UP}.weight_scale_inv"), f"{UP}.weight_scale_inv is missing"),
        ("fine", remove(f"{UP}.weight"), f"{UP}.weight is missing"),
        ("fine", remove(f"{UP}.weight", f"{UP}.weight_scale_inv"), "a tensor may be missing"),
        (
            "fine",
            replace(f"{UP}.weight_scale_inv", lambda x: x[:, :1]),
            f"{UP}.weight_scale_inv has shape",
        ),
        ("fine", replace(f"{Q}.weight_scale_inv", lambda x: x / 0), "scale_inv holds values"),
        ("fine", replace(f"{Q}.weight_scale_inv", torch.Tensor.int), "scale_inv is torch.int32"),
        ("fine", replace(f"{Q}.weight", torch.Tensor.bfloat16), f"{Q}.weight is BF16"),
        ("fine", replace(f"{Q}.weight", lambda x: x[:-16]), f"{Q}.weight must have shape"),
        ("fine", replace("model.norm.weight", lambda x: x.to(E4M3)), "model.norm.weight"),
        ("fine", remove(f"{Q}.weight", f"{Q}.weight_scale_inv"), f"no tensor for {Q}.weight"),
        ("fine", remove("model.norm.weight"), "no tensor for model.norm.weight"),
        ("fine", replace(f"{Q}.weight", lambda x: x.view(torch.int8)), "integers or FP4"),
        ("fine", lambda s: s.update({f"{Q}.qweight": s.pop(f"{Q}.weight")}), "GPTQ or AWQ"),
        ("FP8", remove(f"{Q}.input_scale"), f"{Q}.input_scale is missing"),
        ("FP8", replace(f"{Q}.input_scale", lambda x: x.repeat(2)), "input_scale must be one"),
        ("FP8", replace(f"{Q}.input_scale", lambda x: x * 0), "input_scale must be above 0"),
    ],
)
def test_a_bad_tensor_is_named(checkpoint, preset, change, words):
    edit(folder := checkpoint(preset), change)
    with pytest.raises(ValueError, match=re.escape(words)):
        twofold.from_pretrained(folder)


@pytest.mark.parametrize(
    ("end", "words"), [(-100, "model.layers"), (100, "its header"), (0, "its")]
)
def test_a_cut_off_file_is_named(checkpoint, end, words):
    path = checkpoint("fine") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:end])
    with pytest.raises(ValueError, match=f"model.safetensors is cut off in {words}"):
        twofold.from_pretrained(path.parent)


POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


@pytest.mark.parametrize(
    ("pattern", "text", "words"),
    [
        ("model-00002-*", POINTER, "is a Git LFS pointer"),
        ("model-00001-*", None, "is missing"),
        ("*.index.json", POINTER, "is a Git LFS pointer"),
        ("*.index.json", "", "is empty"),
        ("*.index.json", '{"weight_map": {', "is malformed"),
        ("*.index.json", "[]", "is malformed"),
        ("*.index.json", "\ufeff{}", "is malformed: Unexpected UTF-8 BOM"),
        ("config.json", POINTER, "is a Git LFS pointer"),
        ("*.index.json", '{"metadata": {}, "weight_map": {}}', "is malformed"),
    ],
)
def test_a_bad_shard_or_index_is_named(tmp_path, pattern, text, words):
    small("llama", num_hidden_layers=1).save_pretrained(tmp_path, max_shard_size="600KB")
    path = next(tmp_path.glob(pattern))
    path.unlink() if text is None else path.write_text(text)
    with pytest.raises((ValueError, FileNotFoundError), match=re.escape(f"{path} {words}")):
        twofold.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("keywords", "words"),
    [
        ({"device_map": {"model": "disk", "lm_head": "cpu"}}, "device_map offloads"),
        ({"device_map": "auto", "max_memory": {"cpu": "2MB"}}, "device_map offloads"),
        ({"tp_plan": "auto"}, "does not take tp_plan"),
    ],
)
def test_what_cannot_be_honoured_is_refused(checkpoint, keywords, words):
    with pytest.raises(ValueError, match=words):
        twofold.from_pretrained(checkpoint("fine"), **keywords)


def test_what_is_no_fp8_checkpoint_is_named(tmp_path):
    small("llama", num_hidden_layers=1).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="has no quantization_config, so it is not"):
        twofold.from_pretrained(tmp_path)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        twofold.from_pretrained(tmp_path / "model.safetensors")
    with pytest.raises(FileNotFoundError, match="there is no folder"):
        twofold.from_pretrained(tmp_path / "absent")
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="holds a peft adapter"):
        twofold.from_pretrained(tmp_path)


def test_transformers_is_optional():
    code = "import sys, twofold.cli; assert not {'transformers', 'safetensors'} & set(sys.modules)"
    code += "; sys.modules['transformers'] = None; twofold.from_pretrained('x')"
    assert "pip install 'twofold[transformers]'" in python("-c", code).stderr.splitlines()[-1]


@pytest.mark.L1
@pytest.mark.parametrize("kind", ["qwen2", "qwen3_moe"])
def test_a_loaded_model_runs(tmp_path, kind):
    source, ids = small(kind), tokens(CUDA)
    expected = writers.fine_grained_by_expert(small(kind), tmp_path)
    model = twofold.from_pretrained(tmp_path, device_map=CUDA)
    assert_holds(model, expected, "block")
    source.load_state_dict(expected)  # Only the activations' rounding is left.
    assert typical_error(model(ids).logits, source.to(CUDA)(ids).logits) < 0.1
    assert model.generate(ids, max_new_tokens=3).shape == (2, 27)
