"""twofold's ops in plain PyTorch, by their definitions. The GPU's half compares with these."""

import torch
from torch.nn import functional

import twofold
from tests.support import quantised_by_definition
from twofold.common.dtypes import E4M3
from twofold.common.reference import saturate

_ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
    "relu2": lambda x: x.relu() ** 2,
}


def linear(x, layer, offs, batch_invariant):
    assert offs is None
    tensors = layer.weight, layer.scale, layer.input_scale, layer.bias
    return _project(x, *tensors, layer.input_granularity).to(x.dtype)


def scaled_mm(a, b, scale_a, scale_b, bias, out_dtype, batch_invariant):
    y = twofold.dequantize(a, scale_a) @ twofold.dequantize(b.t(), scale_b.t()).t()
    return (y if bias is None else y + bias).to(out_dtype)


def _project(x, weight, scale, input_scale, bias, granularity):
    if input_scale is None:
        x = twofold.dequantize(*quantised_by_definition(x, granularity))
    else:
        x = saturate(x.float() / input_scale, E4M3).float() * input_scale
    y = x @ twofold.dequantize(weight, scale).t()
    return y if bias is None else y + bias


def moe(x, w_up, w_down, scale_up, scale_down, topk_ids, topk_weights, expert_map, out, **options):
    def project(rows, expert, name, weight, scale):
        bias = options[f"bias_{name}"]
        bias = None if bias is None else bias[expert]
        static = options[f"input_scale_{name}"]
        return _project(rows, weight[expert], scale[expert], static, bias, options["granularity"])

    local = topk_ids if expert_map is None else expert_map[topk_ids].where(topk_ids >= 0, -1)
    total = torch.zeros_like(x, dtype=torch.float32)
    for expert in range(len(w_up)):
        tokens, slots = (local == expert).nonzero().unbind(1)
        hidden = activate(project(x[tokens], expert, "up", w_up, scale_up), **options)
        rows = project(hidden, expert, "down", w_down, scale_down)
        total.index_add_(0, tokens, rows * topk_weights[tokens, slots, None])
    return total.to(x.dtype) if out is None else out.copy_(total)


def activate(y, activation="silu", gate="stacked", limit=None, alpha=1.0, up_offset=0.0, **_):
    function = _ACTIVATIONS.get(activation, lambda x: x * torch.sigmoid(alpha * x))
    if gate is None:
        return function(y)
    gates, ups = y.chunk(2, -1) if gate == "stacked" else (y[:, ::2], y[:, 1::2])
    if limit is not None:
        gates, ups = gates.clamp(max=limit), ups.clamp(-limit, limit)
    return function(gates) * (ups + up_offset)
