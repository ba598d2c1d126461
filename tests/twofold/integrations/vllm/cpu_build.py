"""In PyTorch, the compiled operators that vLLM's CPU engine needs and its CUDA wheel lacks.

They are attention and the batch's bookkeeping, for greedy decoding. None is a GEMM.
"""

import multiprocessing

import torch
from vllm import _cpu_ops, _custom_ops
from vllm.model_executor.determinism import batch_invariant
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization import auto_awq, auto_gptq, fbgemm_fp8, mxfp4
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors import (
    CompressedTensorsConfig,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_w4a8_fp8 as w4a8_experts,
)
from vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe import (
    compressed_tensors_moe_wna16 as wna16_experts,
)
from vllm.platforms import CpuArchEnum, PlatformEnum, current_platform
from vllm.v1.attention.backends.cpu_attn import CPUAttentionBackend
from vllm.v1.executor import multiproc_executor


def stands_in(function):
    setattr(_cpu_ops, function.__name__, function)


def requests(states, starts):
    """Each request's place in the batch, its place in the runner's state, and its tokens."""
    starts = starts.tolist()
    for i, state in enumerate(states.tolist()):
        yield i, state, slice(starts[i], starts[i + 1])


@stands_in
def cpu_attn_get_scheduler_metadata(**_):
    return torch.empty(0)


@stands_in
def cpu_attn_reshape_and_cache(key, value, key_cache, value_cache, slots, *_, **__):
    size, live = key_cache.shape[2], (slots >= 0).nonzero().flatten()
    for cache, new in ((key_cache, key), (value_cache, value)):
        cache[slots[live] // size, :, slots[live] % size] = new[live]


@stands_in
def cpu_attention_with_kv_cache(query, key_cache, value_cache, output, seq_lens, **more):
    for i, length, rows in requests(seq_lens, more["query_start_loc"]):
        blocks = more["block_table"][i, : -(-length // key_cache.shape[2])]
        q = query[rows].transpose(0, 1).float()
        k, v = (
            cache[blocks].transpose(0, 1).flatten(1, 2)[:, :length].float()
            for cache in (key_cache, value_cache)
        )
        causal = torch.ones(q.shape[1], length, dtype=torch.bool).tril(length - q.shape[1])
        output[rows] = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, causal, scale=more["scale"], enable_gqa=True
        ).transpose(0, 1)


@stands_in
def gather_block_table_cpu(table, output, states, *_):
    output[: len(states)] = table[states]


@stands_in
def compute_slot_mapping_cpu(table, slots, states, starts, positions, size, _, padding):
    slots.fill_(padding)
    for _, state, rows in requests(states, starts):
        slots[rows] = table[state, positions[rows] // size] * size + positions[rows] % size


@stands_in
def prepare_prefill_inputs_cpu(ids, _, states, starts, tokens, prompt_lengths, done):
    for _, state, rows in requests(states, starts):
        if done[state] < prompt_lengths[state]:
            ids[rows] = tokens[state, done[state] :][: rows.stop - rows.start]


@stands_in
def prepare_pos_seq_lens_cpu(states, starts, done, positions, lengths):
    lengths.zero_()
    for i, state, rows in requests(states, starts):
        lengths[i] = done[state] + rows.stop - rows.start
        positions[rows] = torch.arange(done[state], lengths[i])


@stands_in
def combine_sampled_and_draft_tokens_cpu(ids, states, last, starts, lengths, prompt_lengths, *_):
    for i, state, rows in requests(states, starts):
        if lengths[i] > prompt_lengths[state]:
            ids[rows] = last[state]
    return starts[1 : len(states) + 1].long() - 1


@stands_in
def get_prompt_logprobs_token_ids_cpu(count, starts, states, done, tokens):
    following = torch.zeros(count, dtype=torch.long)
    for _, state, rows in requests(states, starts):
        following[rows] = tokens[state, done[state] + 1 :][: rows.stop - rows.start]
    return following


@stands_in
def gumbel_sample_cpu(logits, *_):
    return logits.argmax(-1)


@stands_in
def post_update_cpu(states, done, last, _, sampled, counts, __, starts, tokens, lengths):
    for i, state, rows in requests(states, starts):
        if counts[i]:
            last[state] = tokens[state, lengths[state]] = sampled[i, 0]
            lengths[state] += 1
        done[state] += rows.stop - rows.start


def scaled_fp8_quant(x, scale, **_):
    """vLLM uses it while loading, to quantise weights or to give fused ones one scale."""
    scale = x.abs().amax(-1, keepdim=True).float() / 448 if scale is None else scale
    return (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn), scale


def topk_softmax(weights, ids, _, logits, renormalize, is_padding):
    weights[:], ids[:] = logits.float().softmax(-1).topk(ids.shape[1])
    weights /= weights.sum(-1, keepdim=True) if renormalize else 1


class BlockKernel(next(x for name, x in vars(linear).items() if name.startswith("BlockWiseTorch"))):
    """vLLM must find a kernel of its own for twofold's to replace. It is never called."""

    @classmethod
    def is_supported(cls, compute_capability=None):
        return True, None

    can_implement = is_supported


def never_called(base):
    fits = classmethod(lambda *_, **__: (True, None))
    methods = {"is_supported": fits, "can_implement": fits}
    methods["_supports_quant_scheme"] = classmethod(lambda *_: True)
    return type("NeverCalled", (base,), dict.fromkeys(base.__abstractmethods__) | methods)


linear.register_linear_kernel(BlockKernel, PlatformEnum.CPU, "fp8_block")
linear.register_linear_kernel(never_called(linear.MPLinearKernel), PlatformEnum.CPU, "mp")
linear.register_linear_kernel(never_called(linear.MxFp4LinearKernel), PlatformEnum.CPU, "mxfp4")
# Likewise for 4-bit experts, and for the checks that vLLM's kernels fit the GPU.
for module in (mxfp4, auto_awq, auto_gptq, w4a8_experts, wna16_experts):
    for name in vars(module).copy():
        if name.startswith("select_") and name.endswith("_moe_backend"):
            setattr(module, name, lambda *_, **__: (mxfp4.Mxfp4MoeBackend.MARLIN, None))
        elif name in ("verify_marlin_supported", "check_moe_marlin_supports_layer"):
            setattr(module, name, lambda *_, **__: True)
CompressedTensorsConfig._is_fp8_w4a8_sm90 = staticmethod(CompressedTensorsConfig._is_fp8_w4a8)
fbgemm_fp8.prepare_fp8_layer_for_marlin = lambda layer: None  # It is for GPUs with no FP8.
_custom_ops.scaled_fp8_quant, _custom_ops.topk_softmax = scaled_fp8_quant, topk_softmax
CPUAttentionBackend.supports_batch_invariance = classmethod(lambda _: True)
CPUAttentionBackend.supports_kv_cache_dtype = classmethod(lambda *_: True)  # to be built, not run
batch_invariant.init_batch_invariance = lambda: None  # It puts Triton behind torch's own ops.
torch.ops._C.init_cpu_memory_env = lambda nodes: None
# On x86, the engine insists on Triton's CPU build. On any other processor it runs without.
type(current_platform).get_cpu_architecture = classmethod(lambda _: CpuArchEnum.OTHER)
# Forked ranks inherit all this, and need not import vLLM again.
multiproc_executor.get_mp_context = lambda: multiprocessing.get_context("fork")
