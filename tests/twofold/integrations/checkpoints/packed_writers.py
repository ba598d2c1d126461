"""Small checkpoints with 4-bit and MX weights, in their writers' layouts.

compressed-tensors writes its own. The others follow their writers' source.
"""

import copy

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.packed import by_definition, drawn
from tests.twofold.nn.writers import LINEAR, as_linear_layers
from twofold.common.dtypes import E4M3, E8M0


def words(codes):
    """Eight codes to an int32, the first in the lowest bits."""
    return (codes.long().unflatten(-1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def integers(weight, group, symmetric, dtype=torch.float16):
    """Unsigned codes (N, K), and scales and zero points (N, groups), by rounding to nearest."""
    group = weight.shape[1] if group < 0 else group
    parts = weight.float().split(group, 1)
    scale = torch.stack([x.abs().amax(1) / 7 for x in parts], 1).to(dtype)
    rng = torch.Generator().manual_seed(weight.numel())
    zeros = torch.randint(16, scale.shape, generator=rng)  # 0 and 15 too, however they clip
    zeros = torch.full_like(zeros, 8) if symmetric else zeros
    by_k = torch.arange(weight.shape[1]) // group
    codes = (weight.float() / scale[:, by_k] + zeros[:, by_k]).round().clamp(0, 15)
    return codes, scale, zeros, (codes - zeros[:, by_k]).double() * scale[:, by_k]


def gptq(weight, settings):
    group = settings["group_size"]
    codes, scale, zeros, exact = integers(weight, group, settings["sym"])
    qzeros = words(zeros.T) - 0x11111111 * (settings.get("checkpoint_format") != "gptq_v2")
    g_idx = torch.arange(weight.shape[1]).int() // (weight.shape[1] if group < 0 else group)
    return {"qweight": words(codes).T, "qzeros": qzeros, "scales": scale.T, "g_idx": g_idx}, exact


def awq(weight, settings):
    codes, scale, zeros, exact = integers(weight, settings["group_size"], False)
    qweight, qzeros = (
        words(x.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1))
        for x in (codes, zeros)
    )
    return {"qweight": qweight, "qzeros": qzeros, "scales": scale.T}, exact


def _drawn(weight, format):
    """Random codes, whatever the weight, but of about its size."""
    seed = int(weight.flatten()[:8].float().sum() * 1e6) % 2**31
    found = drawn(weight.shape, format, seed=seed)
    found["scale"] -= 2
    return found


def fp4(weight, _):
    found = _drawn(weight, "mxfp4")
    tensors = {"weight": found["data"].view(torch.int8), "scale": found["scale"].view(E8M0)}
    return tensors, by_definition(**found)


def fp8_blocks(weight, settings):
    rows, columns = settings["weight_block_size"]
    found, (n, k) = _drawn(weight, "mxfp8"), weight.shape
    scale = found["scale"][::rows, :: columns // 32]
    found["scale"] = scale.repeat_interleave(rows, 0).repeat_interleave(columns // 32, 1)
    found["scale"] = found["scale"][:n, : k // 32]
    is_minimax = settings["quant_method"] == "mxfp8"
    scales = {"weight_scale_inv": scale} if is_minimax else {"scale": scale.view(E8M0)}
    return {"weight": found["data"].to(E4M3), **scales}, by_definition(**found)


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
_DEEPSEEK = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3"}
_DEEPSEEK |= {"scale_fmt": "ue8m0", "expert_dtype": "fp4"}
# Each has its settings, and its functions for dense layers and for experts.
WRITERS = {
    "gptq": (_GPTQ, gptq, gptq),
    "gptq-zeros": (_GPTQ | {"sym": False, "group_size": 64}, gptq, gptq),
    "gptq-v2": (_GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"}, gptq, gptq),
    "gptq-rows": (_GPTQ | {"group_size": -1}, gptq, gptq),
    "gptq-long": (_GPTQ | {"group_size": 256}, gptq, gptq),  # whose last group may be ragged
    "awq": ({"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}, awq, awq),
    "minimax-m3": ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, fp8_blocks, fp8_blocks),
    "deepseek-v4": (_DEEPSEEK | {"weight_block_size": [128, 128]}, fp8_blocks, fp4),
    "deepseek-v4.1": (_DEEPSEEK | {"weight_block_size": [32, 32]}, fp8_blocks, fp4),
}
PRESETS = "W4A16", "W4A16_ASYM", "MXFP4A16", "MXFP8"


def write(model, folder, name):
    """Returns the float model, in fp32, that has the checkpoint's values."""
    model.save_pretrained(folder)
    plain = load_file(folder / "model.safetensors")
    if name in PRESETS:
        plain = _compressed(plain, folder, name)
    else:
        settings, state = _gpt_oss(plain) if name == "gpt-oss" else _by_matrix(plain, name)
        save_file({key: x.contiguous() for key, x in state.items()}, folder / "model.safetensors")
        config = copy.deepcopy(model.config)
        floats = (key for key, x in state.items() if x.dim() == 2 and x.dtype == model.dtype)
        left = [key.removesuffix(".weight") for key in floats if key.endswith(".weight")]
        config.quantization_config = settings | {"modules_to_not_convert": left}
        config.save_pretrained(folder)
    model.config.save_pretrained(folder / "float")
    plain = {
        key: x.float().contiguous() if x.is_floating_point() else x for key, x in plain.items()
    }
    save_file(plain, folder / "float/model.safetensors")
    return type(model).from_pretrained(folder / "float", dtype=torch.float32).eval()


def _by_matrix(plain, name):
    (settings, of_dense, of_experts), state = WRITERS[name], {}
    for key, x in plain.items():
        module = key.removesuffix(".weight")
        if x.dim() == 2 and module.endswith((*LINEAR, "wq_a", "wq_b", "wkv", "wo_a", "wo_b")):
            tensors, plain[key] = (of_experts if ".experts." in key else of_dense)(x, settings)
            state |= {f"{module}.{end}": each for end, each in tensors.items()}
        else:
            state[key] = x
    return settings, state


def _gpt_oss(plain):
    state = {}
    for key, x in plain.items():
        if key.endswith("_proj"):
            found = _drawn(x.mT, "mxfp4")
            state[f"{key}_blocks"] = found["data"].unflatten(-1, (-1, 16))
            state[f"{key}_scales"], plain[key] = found["scale"], by_definition(**found).mT
        else:
            state[key] = x
    return {"quant_method": "mxfp4"}, state


def _compressed(plain, folder, preset):
    """With scales that fp16 holds, so that the library's own products in fp32 are exact."""
    library = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    tree = as_linear_layers({key: x.float() for key, x in plain.items()})
    config = library.quantization.QuantizationConfig(
        config_groups={preset: ["Linear"]}, ignore=["lm_head"]
    )
    library.quantization.apply_quantization_config(tree, config)
    for layer in (x for x in tree.modules() if hasattr(x, "weight_scale")):
        scheme = layer.quantization_scheme.weights
        groups = layer.weight.data.unflatten(1, (-1, scheme.group_size))
        scale, zero_point = calculate_qparams(*groups.aminmax(dim=2), scheme)
        layer.weight_scale.data.copy_(scale.half() if preset.startswith("W4") else scale)
        if not scheme.symmetric:
            layer.weight_zero_point.data.copy_(zero_point)
    compressor = library.ModelCompressor.from_pretrained_model(tree)
    compressor.compress_model(tree)
    state = {key: x.contiguous() for key, x in tree.state_dict().items()}
    save_file(state, folder / "model.safetensors")
    compressor.update_config(folder)
    compressor.decompress_model(tree)
    return {key: x for key, x in tree.state_dict().items() if key in plain}
