"""`twofold.fuse`: fewer launches, and fewer passes over memory, in a converted model."""

import importlib
import sys
from functools import partial
from typing import Any

import torch

from twofold.nn.analysis.guards import Mismatch
from twofold.nn.fusion import Fusion, fuse_each, inference_pass
from twofold.nn.fusion.blocks import block_pass
from twofold.nn.fusion.override import remove_override
from twofold.nn.layer import Layer
from twofold.nn.weights import float_dtype, require_model
from twofold.training.fusion import training_pass
from twofold.training.modules import Fp8Module


def fuse(model: torch.nn.Module, *, head: bool = True) -> Fusion:
    """Fuses a model that `convert`, `from_pretrained` or `convert_for_training` made, in place.

    q, k and v become one GEMM, and a gated MLP two. For inference, norms and residuals move into
    those kernels. Each module is first checked against its own code, and is left if they differ.

    Args:
        head: Whether a model of transformers that trains, in full or with an adapter, is to take
            its loss from `linear_cross_entropy`.
    """
    require_model(model)
    modules = list(model.modules())
    if not any(isinstance(x, Layer | Fp8Module) for x in modules):
        raise ValueError(
            "the model has no FP8 layer: call twofold.convert first, or convert_for_training"
        )
    for module in modules:
        remove_override(module)
    report = _fuse_for_inference(model)
    if any(isinstance(x, Fp8Module) or hasattr(x, "base_layer") for x in modules):
        finders = [partial(training_pass, float_dtype(model))]
        if "peft" in sys.modules:
            finders.append(importlib.import_module("twofold.integrations.peft_fusion").lora_pass)
        for fused, skipped in (fuse_each(model, finder) for finder in finders):
            reasons = {k: why for k, why in report.skipped.items() if k not in fused} | skipped
            report = Fusion(list(dict.fromkeys(report.fused + fused)), reasons)
        _fuse_heads(model, head, report)
    return report


def _fuse_for_inference(model: torch.nn.Module) -> Fusion:
    """Diffusion blocks first, as each takes all that is inside it."""
    dtype = float_dtype(model)
    blocks = fuse_each(model, partial(block_pass, dtype))
    taken = {x for name in blocks.fused for x in model.get_submodule(name).modules()}
    fused, skipped = fuse_each(
        model, lambda module, left: None if module in taken else inference_pass(dtype, module, left)
    )
    reasons = {name: why for name, why in blocks.skipped.items() if name not in fused}
    return Fusion(blocks.fused + fused, skipped | reasons)


def _fuse_heads(model: torch.nn.Module, wanted: bool, report: Fusion) -> None:
    """Those of the models of transformers that are inside `model`."""
    base: Any = getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ())
    heads = {x.get_output_embeddings() for x in model.modules() if isinstance(x, base)}
    for path in [name for name, module in model.named_modules() if module in heads]:
        holder, _, name = path.rpartition(".")
        try:
            if not wanted:
                raise Mismatch("fuse was given head=False")
            if not isinstance(owner := model.get_submodule(holder), base):
                raise Mismatch("it lies inside another module, and the model does not call it")
            integration = importlib.import_module("twofold.integrations.transformers_head")
            integration.fuse_head(owner, name)
        except Mismatch as why:
            report.skipped[path] = str(why)
        else:
            report.fused.append(path)
