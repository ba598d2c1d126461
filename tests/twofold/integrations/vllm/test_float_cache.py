"""The writer of a 16-bit KV cache, in the layouts that vLLM gives it."""

import pytest
import torch

from tests.emulation import emulated_kernels
from tests.support import CUDA, clean_sass, same_bits
from tests.twofold.integrations.vllm.engines import engine, needs_vllm, published
from twofold.integrations.vllm import float_cache


def check(device, dtype, page_size, heads, size, by_head):
    torch.manual_seed(0)
    tokens, pages = 37, 5
    qkv = torch.randn(tokens + 3, 3, heads, size, device=device).to(dtype)
    qkv[0, 1, 0, :2] = torch.tensor([torch.inf, torch.nan])
    shape = (pages, heads, page_size) if by_head else (pages, page_size, heads)
    cache = torch.randn(*shape, 2 * size, device=device).to(dtype)
    cache = cache if by_head else cache.transpose(1, 2)
    slots = torch.randperm(pages * page_size, device=device)[:tokens]
    slots[1::5] = -1
    expected, live = cache.clone(), (slots >= 0).nonzero()[:, 0]
    expected[slots[live] // page_size, :, slots[live] % page_size] = torch.cat(
        [qkv[live, 1], qkv[live, 2]], -1
    )
    float_cache.write(None, qkv[:, 1], qkv[:, 2], cache, slots)
    assert same_bits(cache.contiguous(), expected.contiguous())


def test_on_emulated_kernels():
    with emulated_kernels(note_launches=True):
        check("cpu", torch.bfloat16, 48, 2, 64, True)
        keys = torch.zeros(4, 2, 64, dtype=torch.bfloat16)
        with pytest.raises(ValueError, match=r"cannot write 4 of the keys \(4, 2, 64\)"):
            float_cache.write(None, keys, keys, keys.new_zeros(3, 2, 16, 64), torch.arange(4))


@needs_vllm
@pytest.mark.smoke
def test_it_takes_flash_attentions_place_and_writes_where_that_reads(tmp_path, log, monkeypatch):
    from tests.twofold.integrations.vllm import on_cpu  # isort: skip
    from vllm.config import set_current_vllm_config
    from vllm.v1.attention.backends import flash_attn

    from twofold.integrations.vllm import attention_choice, startup

    def by_definition(key, value, key_cache, value_cache, slots, *_):
        for cache, new in ((key_cache, key), (value_cache, value)):
            cache[slots // 16, slots % 16] = new

    monkeypatch.setattr(flash_attn, "reshape_and_cache_flash", by_definition, raising=False)
    published(tmp_path, "qwen3", "fp8")
    with engine(tmp_path) as llm, set_current_vllm_config(llm.llm_engine.vllm_config):
        [layer] = llm.apply_model(lambda model: model.model.layers[0].self_attn.attn)
        impl = object.__new__(flash_attn.FlashAttentionImpl)  # The CPU build cannot run it.
        impl.__dict__, layer.impl = vars(layer.impl), impl
        key, value = torch.randn(2, 9, 4, 64).bfloat16()
        theirs, ours = torch.zeros(2, 3, 4, 16, 128).bfloat16()
        impl.do_kv_cache_update(layer, key, value, theirs, slots := torch.arange(9) * 5)
        attention_choice._offer_float_cache(layer)
        startup._finish()
        on_cpu.GPU.launched.clear()
        impl.do_kv_cache_update(layer, key, value, ours, slots)
    assert theirs.any() and same_bits(ours, theirs)
    assert [x.program for x in on_cpu.GPU.launched] == on_cpu.prepared[-1]
    assert "16-bit KV cache written by twofold: model.layers.*.self_attn.attn (1)" in "".join(log)


@pytest.mark.L0
def test_compiles_cleanly():
    [program] = float_cache.programs(None, torch.bfloat16)
    clean_sass(program, instructions=["LDG.E.128", "STG.E.128"])


@pytest.mark.L1
@pytest.mark.parametrize("by_head", [False, True])
def test_only_the_slots_are_written(by_head):
    check(CUDA, torch.bfloat16, 16, 8, 128, by_head)
    check(CUDA, torch.bfloat16, 528, 1, 80, by_head)
    check(CUDA, torch.float16, 48, 3, 256, by_head)
