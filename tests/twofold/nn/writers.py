"""FP8 checkpoints as their formats' own libraries write them, and read them back."""

from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

from tests.support import largest

LINEAR = ("_proj", "w1", "w2", "w3")


def as_with_a_gpu():
    """transformers' `fp8` quantiser asks for one, but needs none to make and fill its layers."""
    return mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment")


def fine_grained(model, folder, shard="1GB", **settings):
    """Returns the state that transformers itself dequantises, in fp32."""
    model.save_pretrained(folder / "float")
    config = FineGrainedFP8Config(**settings)
    with as_with_a_gpu():
        quantized = type(model).from_pretrained(folder / "float", quantization_config=config)
    state = quantized.state_dict()
    for key in [key for key in state if key.endswith("_scale_inv")]:
        weight = key.removesuffix("_scale_inv")
        state[weight] = Fp8Dequantize(None)._dequantize_one(
            state[weight], state.pop(key), torch.float32
        )
    quantized.save_pretrained(folder, max_shard_size=shard)
    return state


def fine_grained_by_expert(model, folder):
    """As DeepSeek's and Qwen's are published: each expert's scales lie beside its weights."""
    model.save_pretrained(folder)
    config, state = FineGrainedFP8Config(), load_file(folder / "model.safetensors")
    weights = {key: x for key, x in state.items() if key.split(".")[-2].endswith(LINEAR)}
    state |= Fp8Quantize(FineGrainedFP8HfQuantizer(config)).convert(weights)
    save_file(state, folder / "model.safetensors")
    model.config.quantization_config = config.to_dict()
    model.config.save_pretrained(folder)
    plain = FineGrainedFP8Config(dequantize=True)
    return (
        type(model)
        .from_pretrained(folder, dtype=torch.float32, quantization_config=plain)
        .state_dict()
    )


def compressed(model, folder, preset):
    """Returns the state that compressed-tensors itself dequantises, in the model's dtype."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    model.save_pretrained(folder)
    tree = as_linear_layers(load_file(folder / "model.safetensors"))
    config = library.quantization.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head"]
    )
    library.quantization.apply_quantization_config(tree, config)
    for i, layer in enumerate(x for x in tree.modules() if hasattr(x, "weight_scale")):
        granularity = {"FP8": "tensor", "FP8_DYNAMIC": "row", "FP8_BLOCK": "128x128"}[preset]
        top = largest(layer.weight.data, granularity).to(layer.weight.dtype)
        scale, _ = calculate_qparams(-top, top, layer.quantization_scheme.weights)
        layer.weight_scale.data.copy_(scale)
        if preset == "FP8":
            layer.input_scale.data.fill_(0.01 + i / 1024)
    compressor = library.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    save_file(
        {key: x.contiguous() for key, x in tree.state_dict().items()}, folder / "model.safetensors"
    )
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    model.config.save_pretrained(folder / "float")
    plain = {
        key: x.contiguous()
        for key, x in tree.state_dict().items()
        if key.endswith(("weight", "bias"))
    }
    save_file(plain, folder / "float/model.safetensors")
    return type(model).from_pretrained(folder / "float").state_dict()


def as_linear_layers(state):
    """The library knows only nn.Linear, so each expert becomes one, as in published checkpoints."""
    tree = torch.nn.Module()
    for key, x in state.items():
        *path, name = key.split(".")
        parent = tree
        for part in path:
            if not hasattr(parent, part):
                is_linear = part.endswith(LINEAR)
                weight = state.get(".".join([*path, "weight"]))
                parent.add_module(
                    part,
                    torch.nn.Linear(*weight.shape[::-1], False) if is_linear else torch.nn.Module(),
                )
            parent = getattr(parent, part)
        setattr(parent, name, torch.nn.Parameter(x, requires_grad=False))
    return tree
