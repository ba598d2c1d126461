"""What linear layers and experts share: the conditions on taking one, and what that rules out."""

import functools
from collections.abc import Collection
from typing import Any

from vllm import envs
from vllm.model_executor.layers import quantization

from twofold.common.device import ARCHS, get_sm_version
from twofold.common.formats import SCALE_BLOCK
from twofold.integrations.vllm import cannot_serve
from twofold.integrations.vllm.calls import Scaling


class LeftToVllm(Exception):  # noqa: N818
    """Its message is the reason, for the log."""


def require_method(layer: Any, known: Collection[str], configs: Collection[str] = ()) -> Any:
    """The object that holds the layer's kernel.

    `known` names the classes that twofold serves, and `configs` the models' own that it trusts.
    """
    parts = [x for x in (layer.quant_method, getattr(layer, "scheme", None)) if x]
    names = [type(x).__name__ for x in parts]
    if names[0].startswith("Unquantized"):
        raise LeftToVllm("it is not quantised")
    if not all(name in known for name in names):
        raise LeftToVllm(f"it uses {' with '.join(names)}")
    # A model that brings its own config, as DeepSeek-V4 does, also has kernels that read weights.
    config = type(layer.quant_config)
    if not (config.__module__.startswith(quantization.__name__) or config.__name__ in configs):
        raise LeftToVllm(f"the model has its own {config.__name__}")
    return parts[-1]


def require_kernels(archs: Collection[int], backend: str) -> None:
    """`backend` is the user's choice among vLLM's kernels for this kind of layer."""
    if (arch := get_sm_version()) not in ARCHS:
        found = f"sm_{arch}" if arch else "no CUDA GPU"
        raise cannot_serve(f"it needs a Hopper or Blackwell GPU, and found {found}")
    if arch not in archs:
        raise LeftToVllm(f"twofold has no such kernel for sm_{arch}")
    if backend != "auto":
        raise LeftToVllm(f"the back end {backend!r} was asked for")


def scaling_of(block: Collection[int] | None, per_row: bool, static: bool) -> Scaling:
    if block and tuple(block) != (SCALE_BLOCK, SCALE_BLOCK):
        raise LeftToVllm("its scales are for blocks of {}x{}, and not 128x128".format(*block))
    weights = "block" if block else "row" if per_row else "tensor"
    return Scaling(weights, static, bool(envs.VLLM_BATCH_INVARIANT))


def refuse_weight_cache(method: Any) -> None:
    """Has the method say why it cannot share weights between processes. vLLM would not."""
    theirs: type = type(method)
    method.__class__ = _refusing(theirs)


@functools.cache
def _refusing(theirs: type) -> type:
    def refuse(_: Any) -> None:
        raise cannot_serve("vLLM's IPC weight cache holds weights in the layout of its own kernels")

    # It keeps its name, since vLLM's weight loaders go by that.
    return type(theirs.__name__, (theirs,), {"supports_pre_processed_weights": property(refuse)})
