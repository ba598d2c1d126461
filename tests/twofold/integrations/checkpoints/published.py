"""Small checkpoints in the layouts that their publishers use, written with no library."""

import copy
import json
from typing import NamedTuple

import torch
import transformers
from safetensors.torch import save_file

import twofold
from tests.support import quantised_by_definition, same_bits
from tests.twofold.nn.models import small
from twofold.common.formats import RECIPES
from twofold.nn.layer import Layer

STATIC = 0.02  # every activation scale

_TEXT = {
    "vocab_size": 512,
    "hidden_size": 256,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "pad_token_id": 0,
}
_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2}


def tiny(kind, **changes):
    """`small`, with one layer, and a few architectures that only checkpoints need."""
    with torch.random.fork_rng():
        torch.manual_seed(0)
        if kind == "qwen3_vl_moe":
            rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [12, 10, 10]}
            text = _TEXT | {"num_experts": 3, "num_experts_per_tok": 2, "rope_parameters": rope}
            config = transformers.Qwen3VLMoeConfig(
                text_config=text | {"moe_intermediate_size": 384} | changes,
                vision_config=_VISION | {"out_hidden_size": 256, "deepstack_visual_indexes": []},
            )
            auto = transformers.AutoModelForImageTextToText
            return auto.from_config(config, dtype=torch.bfloat16).eval()
        if kind not in _OTHERS:
            return small(kind, **{"num_hidden_layers": 1} | changes)
        config = transformers.AutoConfig.for_model(kind, **_TEXT | _OTHERS[kind] | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


_OTHERS = {
    "llama4_text": {"num_local_experts": 3, "intermediate_size": 384, "intermediate_size_mlp": 128},
    "qwen3": {"intermediate_size": 384},
    "phi3": {"intermediate_size": 384},
    "granitemoe": {"num_local_experts": 3, "intermediate_size": 128},
    "deepseek_v4": {
        "n_routed_experts": 3,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 128,
        "num_key_value_heads": 1,
        "q_lora_rank": 128,
        "o_lora_rank": 128,
        "o_groups": 2,
    },
}


class Layout(NamedTuple):
    settings: dict
    weights: str  # the recipe whose granularity they have
    recipe: str  # that a loaded layer must have
    scale_name: str = "weight_scale"
    input_name: str | None = None
    by_expert: bool = True  # or in stacks of (G, K, N)


def _tensors(weights, inputs, **more):
    fp8 = {"type": "float", "num_bits": 8}
    blocks = {"block_structure": [128, 128]} if weights == "block" else {}
    activations = {"strategy": inputs or "tensor", "dynamic": bool(inputs)}
    activations |= {"group_size": 128} if inputs == "group" else {}
    group = {
        "targets": ["Linear"],
        "weights": fp8 | {"strategy": weights} | blocks,
        "input_activations": fp8 | activations,
    }
    top = {"quant_method": "compressed-tensors", "format": "float-quantized"}
    return top | {"config_groups": {"group_0": group}} | more


_FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic"}
_BLOCKS = _FP8 | {"weight_block_size": [128, 128]}
_STATIC = {"activation_scheme": "static"}
_MODELOPT = {"quant_method": "modelopt"}
_FBGEMM = {"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}
LAYOUTS = {
    "fp8": Layout(_BLOCKS, "block", "block", "weight_scale_inv"),
    "fp8-unsaid-blocks": Layout(_FP8, "block", "block", "weight_scale_inv"),
    "fp8-stacks": Layout(_BLOCKS, "block", "block", "weight_scale_inv", by_expert=False),
    "minimax": Layout(_BLOCKS | {"fmt": "float8_e4m3fn"}, "block", "block", "weight_scale_inv"),
    "deepseek-v4": Layout(_BLOCKS | {"scale_fmt": "ue8m0"}, "block", "block", "scale"),
    "autofp8": Layout(_FP8, "tensor", "tensor"),
    "autofp8-static": Layout(_FP8 | _STATIC, "tensor", "tensor", input_name="input_scale"),
    "fbgemm": Layout(_FBGEMM, "row", "row"),
    "fbgemm-stacks": Layout(_FBGEMM, "row", "row", by_expert=False),
    "modelopt": Layout(
        _MODELOPT | {"quant_algo": "FP8"}, "tensor", "tensor", input_name="input_scale"
    ),
    "modelopt-rows": Layout(_MODELOPT | {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, "row", "row"),
    "modelopt-blocks": Layout(_MODELOPT | {"quant_algo": "fp8_pb_wo"}, "block", "block"),
    "naive": Layout(
        _tensors("tensor", None, format="naive-quantized"),
        "tensor",
        "tensor",
        input_name="input_scale",
    ),
    "tensor-by-token": Layout(_tensors("tensor", "token"), "tensor", "row"),
    "channel-by-token": Layout(_tensors("channel", "token"), "row", "row"),
    "block-by-group": Layout(_tensors("block", "group"), "block", "block"),
}


def publish(model, folder, layout, extra=None):
    """Writes the checkpoint, and rounds the model's own weights to the values that it holds."""
    layout, state = LAYOUTS[layout], dict(extra or {})

    def write(key, weight, stacked=False):
        pairs = [_quantised(x, layout) for x in (weight if stacked else [weight])]
        for x, pair in zip(weight if stacked else [weight], pairs, strict=True):
            x.copy_(twofold.dequantize(*pair))
        data, scale = pairs[0]
        stem, name = key.removesuffix("weight"), layout.scale_name
        if stacked:
            data, scale = (torch.stack(each).mT for each in zip(*pairs, strict=True))
            stem, name = f"{key}_", name.removeprefix("weight_")
        state.update({key: data, stem + name: scale})
        if layout.input_name:
            state[stem + layout.input_name] = torch.tensor(STATIC)

    for key, x in model.state_dict().items():
        module, _, name = key.rpartition(".")
        if module.endswith("experts") and name.endswith("_proj"):
            stack = x.mT if _is_transposed(model.get_submodule(module)) else x
            if not layout.by_expert:
                write(key, stack, stacked=True)
            for piece, rows in _by_expert(model, module, name, stack) if layout.by_expert else ():
                write(f"{piece}.weight", rows)
        elif module.endswith("experts") and name.endswith("_bias") and layout.by_expert:
            pieces = _by_expert(model, module, name.removesuffix("_bias"), x)
            state |= {f"{piece}.bias": rows for piece, rows in pieces}
        elif key.endswith("_proj.weight") and "visual" not in key:
            write(key, x)
        elif key != "lm_head.weight" or not model.config.tie_word_embeddings:
            state[key] = x
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    floats = [key for key, x in state.items() if x.dim() == 2 and x.dtype == model.dtype]
    listing = "ignore" if "config_groups" in layout.settings else "modules_to_not_convert"
    left = [key.removesuffix(".weight") for key in floats]
    config.quantization_config = layout.settings | {listing: left}
    config.save_pretrained(folder)
    state = {key: x.clone(memory_format=torch.contiguous_format) for key, x in state.items()}
    save_file(state, folder / "model.safetensors")


def _quantised(x, layout):
    data, scale = quantised_by_definition(x, RECIPES[layout.weights][1])
    if layout.settings.get("scale_fmt") == "ue8m0":
        scale = scale.log2().ceil().exp2().to(torch.float8_e8m0fnu)
        data = (x / twofold.dequantize(torch.ones_like(x).to(data.dtype), scale)).to(data.dtype)
    return data, scale


def _is_transposed(experts):
    return getattr(experts, "is_transposed", type(experts).__name__ == "Llama4TextExperts")


def _by_expert(model, module, name, stack):
    """Views, named and cut as llm-compressor does it."""
    for i, x in enumerate(stack):
        if name != "gate_up_proj":
            yield f"{module}.{i}.{name}", x
        else:
            halves = (x[::2], x[1::2]) if model.config.model_type == "gpt_oss" else x.chunk(2)
            yield from zip(
                (f"{module}.{i}.gate_proj", f"{module}.{i}.up_proj"), halves, strict=True
            )


def layers_of(model):
    return {name: x for name, x in model.named_modules() if isinstance(x, Layer)}


def float_state(model, like):
    """The state that the float model `like` would have with this one's values."""
    found = {key.replace(".rest.", "."): x for key, x in model.state_dict().items()}
    for name, layer in layers_of(model).items():
        if packed := layer.packed_weight():
            weight = packed.dequantize(like.dtype)
        else:
            weight = twofold.dequantize(layer.weight, layer.weight_scale, like.dtype)
        if weight.dim() == 2:
            is_conv1d = type(like.get_submodule(name)).__name__ == "Conv1D"
            found[f"{name}.weight"] = weight.mT if is_conv1d else weight
        else:
            module, _, leaf = name.rpartition(".")
            key = f"{module}.{'gate_up_proj' if leaf == 'up' else 'down_proj'}"
            found[key] = weight.mT if _is_transposed(like.get_submodule(module)) else weight
            found[f"{key}_bias"] = layer.bias
    return {key: found[key] for key in like.state_dict()}


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())["quantization_config"]


def edit_config(folder, change):
    config = json.loads((folder / "config.json").read_text())
    change(config)
    (folder / "config.json").write_text(json.dumps(config))


def assert_same(model, other):
    first, second = model.state_dict(), other.state_dict()
    assert first.keys() == second.keys()
    for key, x in first.items():
        assert same_bits(x.cpu(), second[key].cpu()), key
