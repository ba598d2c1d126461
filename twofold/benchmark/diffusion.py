"""The set `diffusion`: one denoising step of diffusers' transformers, with random weights.

The models have their real widths, but only a few blocks. "compiled" means that each block is.
"""

import contextlib
import gc
import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import twofold
from twofold.benchmark.generation import wall_us
from twofold.benchmark.layers import Settings
from twofold.benchmark.report import Row
from twofold.common.reference import relative_error

_SIDE, _TEXT = 64, 512  # 1024 x 1024 pixels are 64 x 64 tokens.
_VIDEO = 21, 60, 104  # the latent of 81 frames at 480p
_WARM_UP, _TIMED = 3, 7  # steps
_LIMIT = 0.15  # of the error in a step's result
_PEERS = {"cuDNN": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}

Built = tuple[Any, dict[str, Any], int]  # a model, its inputs, and the tokens that it attends to


def _randn(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def _flux(diffusers: Any) -> Built:
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=4)
    places = torch.cartesian_prod(*(torch.arange(n) for n in (1, _SIDE, _SIDE))).bfloat16()
    inputs = {
        "hidden_states": _randn(1, _SIDE**2, 64),
        "encoder_hidden_states": _randn(1, _TEXT, 4096),
        "pooled_projections": _randn(1, 768),
        "timestep": torch.tensor([0.5]),
        "img_ids": places,
        "txt_ids": places.new_zeros(_TEXT, 3),
    }
    return model, inputs, _SIDE**2 + _TEXT


def _qwen_image(diffusers: Any) -> Built:
    """With no padded text, whose mask would rule out torch's flash attention."""
    inputs = {
        "hidden_states": _randn(1, _SIDE**2, 64),
        "encoder_hidden_states": _randn(1, _TEXT, 3584),
        "timestep": torch.tensor([0.5]),
        "img_shapes": [[(1, _SIDE, _SIDE)]],
    }
    return diffusers.QwenImageTransformer2DModel(num_layers=4), inputs, _SIDE**2 + _TEXT


def _wan(diffusers: Any) -> Built:
    video = _randn(1, 16, *_VIDEO)
    inputs = {
        "hidden_states": video,
        "encoder_hidden_states": _randn(1, _TEXT, 4096),
        "timestep": torch.tensor([500]),
    }
    return diffusers.WanTransformer3DModel(num_layers=4), inputs, video[0, 0].numel() // 4


CASES: dict[str, Callable[[Any], Built]] = {"flux": _flux, "qwen-image": _qwen_image, "wan": _wan}


@torch.no_grad()
def race(case: str, settings: Settings) -> list[Row]:
    """Each recipe is eager and compiled. bf16 is compiled, with each of torch's attentions."""
    entries: list[tuple[str, str | None, bool, Any]] = [
        (f"bf16, compiled, {name}", None, True, backend) for name, backend in _PEERS.items()
    ]
    for each in settings.recipes:
        entries += [(f"twofold {each}", each, False, None)]
        entries += [(f"twofold {each}, compiled", each, True, None)]
    rows, expected = [], None
    for name, recipe, compiled, backend in entries:
        with sdpa_kernel(backend) if backend is not None else contextlib.nullcontext():
            figures, result = _measure(*_build(case, recipe, compiled))
        expected = result if expected is None else expected
        if (error := relative_error(result, expected)) <= _LIMIT:
            figures |= {"status": "ok", "error": error}
        else:
            figures = {"status": "wrong", "reason": f"relative error {error:.1e}"}
        rows.append({"case": case, "name": name} | figures)
        torch.compiler.reset()
        gc.collect()
        torch.cuda.empty_cache()
    return rows


def _build(case: str, recipe: str | None, compiled: bool) -> Built:
    importlib.import_module("twofold.integrations.diffusers")
    with torch.random.fork_rng([torch.cuda.current_device()]), torch.device("cuda"):
        torch.manual_seed(0)
        model, inputs, tokens = CASES[case](importlib.import_module("diffusers"))
    for name, x in model.eval().named_parameters():  # the types that `from_pretrained` gives
        if not set(name.split(".")) & set(model._keep_in_fp32_modules or ()):
            x.data = x.data.bfloat16()
    if recipe:
        twofold.convert(model, recipe)
        twofold.fuse(model)
        model.set_attention_backend("twofold")
    if compiled:
        model.compile_repeated_blocks(dynamic=False)
    return model, inputs, tokens


def _measure(model: Any, inputs: dict[str, Any], tokens: int) -> tuple[Row, torch.Tensor]:
    # Its key does not cover `sdpa_kernel`, so one peer would get another's graph.
    with torch._functorch.config.patch(enable_autograd_cache=False):
        result = model(**inputs).sample.cpu().double()
        wall_us(lambda: model(**inputs), _WARM_UP)
    torch.cuda.reset_peak_memory_stats()
    us = wall_us(lambda: model(**inputs), _TIMED)
    weights = sum(x.nbytes for x in model.parameters())
    peak = torch.cuda.max_memory_allocated()
    return {"us": us, "tokens": tokens, "weight_bytes": weights, "peak_bytes": peak}, result
