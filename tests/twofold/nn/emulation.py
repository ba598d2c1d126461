"""The recipes in plain PyTorch, on any device: quantise, dequantise, and multiply in fp32.

Run as a module, it gives each recipe's perplexity under this emulation:

    python -m tests.twofold.nn.emulation MODEL TEXT_FILE
"""

import copy
import itertools
import sys
from functools import partial
from pathlib import Path
from types import MethodType

import torch

from tests.emulation import emulated_kernels  # noqa: F401
from tests.support import quantised_by_definition
from twofold import dequantize
from twofold.common import reference
from twofold.common.dtypes import E4M3
from twofold.common.formats import RECIPES
from twofold.nn.convert.calibration import input_scales


def rounded(x, granularity, static=None):
    if static is None:
        return dequantize(*quantised_by_definition(x, granularity))
    return reference.saturate(x.float() / static, E4M3).float() * static


def linear(x, weight, bias, recipe, static=None):
    """`weight` has been rounded already."""
    y = rounded(x, RECIPES[recipe][0], static) @ weight.t()
    return (y if bias is None else y + bias).to(x.dtype)


def experts(module, stacks, recipe, statics, x, chosen, shares):
    def project(rows, place):
        name, out = ("gate_up_proj", "down_proj")[place], []
        rows = rounded(rows, RECIPES[recipe][0], statics[place])
        for row, expert in zip(rows, chosen.flatten().tolist(), strict=True):
            bias = getattr(module, f"{name}_bias")[expert] if module.has_bias else 0
            out.append(stacks[place][expert] @ row + bias)
        return torch.stack(out)

    rows = module._apply_gate(project(x.repeat_interleave(chosen.shape[1], 0), 0))
    rows = project(rows.to(x.dtype), 1).to(x.dtype)
    return (rows.unflatten(0, chosen.shape) * shares[..., None]).sum(1).to(x.dtype)


@torch.no_grad()
def emulated(model, names, recipe, scales=None):
    """A copy of a float model, in which those modules act as if they were converted."""
    model, scales, of_weight = copy.deepcopy(model), scales or {}, RECIPES[recipe][1]
    for name in names:
        module, statics = model.get_submodule(name), [scales.get((name, i)) for i in range(2)]
        if isinstance(module, torch.nn.Linear):
            weight = rounded(module.weight, of_weight)
            module.forward = partial(
                linear, weight=weight, bias=module.bias, recipe=recipe, static=statics[0]
            )
        else:
            stacks = [
                [rounded(each.t() if module.is_transposed else each, of_weight) for each in stack]
                for stack in (module.gate_up_proj, module.down_proj)
            ]
            module.forward = partial(experts, module, stacks, recipe, statics)
    return model


def with_int4_weights(model, names, group, fp8_inputs):
    """A copy whose linear layers have their weights rounded to the nearest symmetric INT4."""
    model = copy.deepcopy(model)
    for layer in map(model.get_submodule, names):
        groups = layer.weight.float().unflatten(1, (-1, group))
        scale = (groups.abs().amax(2, keepdim=True) / 7.5).bfloat16()
        weight = ((groups / scale).round().clamp(-8, 7) * scale).flatten(1)
        layer.weight.data = weight  # in fp32, which holds the products exactly
        if fp8_inputs:
            layer.forward = partial(linear, weight=weight, bias=layer.bias, recipe="block")
    return model


def _summed_in_fp32(layer, x):
    """As a bf16 GEMM does it, but many times faster on a CPU that lacks one."""
    bias = None if layer.bias is None else layer.bias.float()
    return torch.nn.functional.linear(x.float(), layer.weight.float(), bias).to(x.dtype)


@torch.no_grad()
def perplexities(name, text, windows=8, length=512):
    """Over the text's first windows. Static scales are calibrated on the two after them."""
    from transformers import AutoModelForCausalLM, AutoTokenizer

    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    ids = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids.split(length, 1)
    names = [name for name, _ in model.named_modules() if name.endswith("_proj")]
    for layer in (x for x in model.modules() if isinstance(x, torch.nn.Linear)):
        layer.forward = MethodType(_summed_in_fp32, layer)
    static = input_scales(model, names, ids[windows : windows + 2])

    def perplexity(model):
        return float(torch.stack([model(x, labels=x).loss for x in ids[:windows]]).mean().exp())

    print(f"bf16: {perplexity(model):.3f}", flush=True)
    for recipe in RECIPES:
        for kind, scales in (("dynamic", None), ("static", static)):
            found = perplexity(emulated(model, names, recipe, scales))
            print(f"{recipe}, {kind}, emulated on the CPU: {found:.3f}", flush=True)
    for group, fp8_inputs in itertools.product((32, 64), (False, True)):
        found = perplexity(with_int4_weights(model, names, group, fp8_inputs))
        inputs = "1x128 FP8 inputs, emulated" if fp8_inputs else "bf16 inputs"
        print(f"INT4 in groups of {group}, {inputs}: {found:.3f}", flush=True)


if __name__ == "__main__":
    perplexities(sys.argv[1], Path(sys.argv[2]).read_text())
