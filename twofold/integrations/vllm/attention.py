"""`twofold.paged_attention` as an attention back end of vLLM's, for FP8 KV caches."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
)

from twofold.common.attention.operands import PAGE_SIZES
from twofold.common.device import HOPPER
from twofold.common.dtypes import E4M3
from twofold.hopper.kernel.attention.config import HEAD_DIMS
from twofold.ops.kv_cache import write_kv_cache
from twofold.ops.paged_attention import paged_attention

Tensor = torch.Tensor

NAME = "TWOFOLD"  # as in --attention-backend


class TwofoldAttentionBackend(AttentionBackend):
    """What it does not claim here, vLLM takes to be unsupported."""

    supported_kv_cache_dtypes: ClassVar[list[str]] = ["fp8", "fp8_e4m3"]
    forward_includes_kv_cache_update = False

    @staticmethod
    def get_name() -> str:
        return NAME

    @staticmethod
    def get_impl_cls() -> type:
        return TwofoldAttentionImpl

    @staticmethod
    def get_builder_cls() -> type:
        return TwofoldMetadataBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return list(PAGE_SIZES)

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return list(HEAD_DIMS)

    @classmethod
    def supports_compute_capability(cls, capability: Any) -> bool:
        return bool(capability.to_int() == HOPPER)

    @classmethod
    def _supported(cls) -> bool:
        return True

    supports_sink = supports_sliding_window = supports_batch_invariance = _supported
    supports_per_head_quant_scales = _supported


@dataclass
class TwofoldMetadata:
    """A step's batch. The fields have the names that vLLM's KV connectors and drafters expect."""

    num_actual_tokens: int
    max_query_len: int
    max_seq_len: int
    query_start_loc: Tensor
    seq_lens: Tensor
    block_table: Tensor
    slot_mapping: Tensor


class TwofoldMetadataBuilder(AttentionMetadataBuilder):
    """The kernels plan their work on the GPU, so a CUDA graph needs only vLLM's own buffers."""

    _cudagraph_support = AttentionCGSupport.ALWAYS
    supports_draft_decode_metadata_update = True

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False
    ) -> TwofoldMetadata:
        step = common_attn_metadata
        if step.causal is not True:
            raise ValueError(f"the attention back end {NAME} is causal, and this model is not")
        requests = step.num_reqs
        return TwofoldMetadata(
            step.num_actual_tokens,
            step.max_query_len,
            step.max_seq_len,
            step.query_start_loc[: requests + 1],
            step.seq_lens[:requests],
            step.block_table_tensor[:requests],
            step.slot_mapping,
        )

    def update_draft_decode_metadata(self, metadata: TwofoldMetadata) -> None:
        """Does nothing: vLLM has updated the tensors in place, and none is derived from them."""


class TwofoldAttentionImpl(AttentionImpl):
    """It takes the query unquantised, and reads the cache's scales from the layer in each call."""

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None,
        attn_type: str,
        kv_sharing_target_layer_name: str | None,
        sinks: Tensor | None = None,
    ) -> None:
        if alibi_slopes is not None:
            raise ValueError(f"the attention back end {NAME} has no ALiBi")
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype, self.sinks = float(scale), kv_cache_dtype, sinks
        self.window, self.softcap = sliding_window, logits_soft_cap or None
        self.batch_invariant = bool(envs.VLLM_BATCH_INVARIANT)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        write_kv_cache(key, value, *self._halves(kv_cache), slot_mapping, **scales)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: TwofoldMetadata | None,
        output: Tensor,
        output_scale: None = None,
        output_block_scale: None = None,
    ) -> Tensor:
        if (step := attn_metadata) is None:  # vLLM is measuring memory, and has no cache yet.
            return output.zero_()
        paged_attention(
            query,
            *self._halves(kv_cache),
            step.block_table,
            step.query_start_loc,
            step.seq_lens,
            k_scale=layer._k_scale,
            v_scale=layer._v_scale,
            scale=self.scale,
            window=self.window,
            softcap=self.softcap,
            sinks=self.sinks,
            out=output,
            batch_invariant=self.batch_invariant,
        )
        return output

    def _halves(self, kv_cache: Tensor) -> tuple[Tensor, Tensor]:
        """vLLM's cache is bytes, as (pages, KV heads, page size, a key and then its value)."""
        keys, values = kv_cache.view(E4M3).transpose(1, 2).chunk(2, -1)
        return keys, values


CLASSES = TwofoldAttentionBackend, TwofoldMetadataBuilder, TwofoldAttentionImpl
