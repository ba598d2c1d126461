"""Selecting twofold's attention back end for each layer that it can serve."""

import functools
import inspect
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.platforms.interface import DeviceCapability
from vllm.v1.attention import selector
from vllm.v1.attention.backends.registry import register_backend

from twofold.common.device import HOPPER, get_sm_version
from twofold.integrations.vllm import float_cache, startup, using_vllm_internals
from twofold.integrations.vllm.attention import NAME, TwofoldAttentionBackend
from twofold.integrations.vllm.choice import LeftToVllm
from twofold.precompile.programs import paged_programs

_programs = functools.cache(paged_programs)  # A model repeats its layers.
_building: list[dict[str, Any]] = []  # the arguments of the layer that is being built


def install() -> None:
    """vLLM knows a registered back end by name, but has no way to make it a default.

    Its selector is not told the layer, and does not know of ALiBi and some other options.
    """
    register_backend(NAME, ".".join(TwofoldAttentionBackend.full_cls_name()))
    initialize, select = Attention.__init__, selector._cached_get_attn_backend
    signature = inspect.signature(initialize)

    @functools.wraps(initialize)
    def build(*args: Any, **kwargs: Any) -> None:
        _building.append(given := signature.bind(*args, **kwargs).arguments)
        try:
            initialize(*args, **kwargs)
        finally:
            _building.pop()
        if given.get("attn_backend"):
            startup.leave(given.get("prefix", ""), "the model chooses its own attention back end")
        with using_vllm_internals():
            _offer_float_cache(given["self"])

    @functools.wraps(select)
    def ours_or_theirs(backend: Any, attn_selector_config: Any, **options: Any) -> Any:
        with using_vllm_internals():
            if _building and _offer(_building[-1], backend, attn_selector_config):
                return TwofoldAttentionBackend
        return select(backend, attn_selector_config, **options)

    Attention.__init__, selector._cached_get_attn_backend = build, ours_or_theirs


def _offer(given: dict[str, Any], backend: Any, config: Any) -> bool:
    name = given.get("prefix", "")
    try:
        _require_fit(given, backend, config)
    except LeftToVllm as reason:
        if backend is not None and backend.name == NAME:
            raise ValueError(f"the back end {NAME} cannot serve {name}, as {reason}") from None
        startup.leave(name, str(reason))
        return False
    programs = functools.partial(_programs, dtype=config.dtype, head_dim=config.head_size)
    startup.take(name, startup.Taken("an FP8 KV cache", programs))
    return True


def _offer_float_cache(layer: Any) -> None:
    """Unless the user has named a back end, twofold writes to FlashAttention's 16-bit cache."""
    impl, dtype = layer.impl, layer.kv_cache_torch_dtype
    is_default = get_current_vllm_config().attention_config.backend is None
    if (
        type(impl).__name__ == "FlashAttentionImpl"
        and (impl.attn_type, dtype, get_sm_version()) == ("decoder", layer.dtype, HOPPER)
        and float_cache.is_supported(dtype, impl.head_size)
        and is_default
    ):
        impl.do_kv_cache_update = _write_float_cache
        programs = functools.partial(float_cache.programs, dtype=dtype)
        startup.assist(layer.layer_name, "16-bit KV cache written by twofold", programs)


def _write_float_cache(layer: Any, key: Any, value: Any, kv_cache: Any, slot_mapping: Any) -> None:
    float_cache.write(None, key, value, kv_cache, slot_mapping)


def _require_fit(given: dict[str, Any], backend: Any, config: Any) -> None:
    """`backend` is the user's choice, if any, and `config` is what vLLM selects by."""
    if backend is not None and backend.name != NAME:
        raise LeftToVllm(f"the back end {backend.name!r} was asked for")
    if not TwofoldAttentionBackend.supports_kv_cache_dtype(config.kv_cache_dtype):
        raise LeftToVllm("its KV cache is not FP8 in E4M3")
    if type(given["self"]) is not Attention:
        raise LeftToVllm(f"it is a {type(given['self']).__name__}")
    capability = DeviceCapability(*divmod(get_sm_version() or 0, 10))
    reasons = TwofoldAttentionBackend.validate_configuration(
        device_capability=capability, **config._asdict()
    )
    uses = {
        "ALiBi": given.get("alibi_slopes") is not None,
        "a quantised query": given.get("query_pre_quantized"),
        "another head size for values": given.get("head_size_v") not in (None, config.head_size),
        **{name: name != "sinks" for name in given.get("extra_impl_args", ())},
    }
    if reasons := reasons + [f"{name} not supported" for name, used in uses.items() if used]:
        raise LeftToVllm(f"twofold's attention does not fit it ({', '.join(reasons)})")
