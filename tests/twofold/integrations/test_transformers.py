"""`attn_implementation="twofold"`. With no GPU, torch's attention stands in for the kernel."""

import contextlib
import random
from functools import partial

import pytest
import torch
import transformers

import twofold
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.common.device import HOPPER, DeviceInfo
from twofold.hopper.kernel.attention.testing import exact_attention
from twofold.integrations import attention_fallback
from twofold.integrations import transformers as integration
from twofold.integrations.mask_spans import spans_of
from twofold.precompile.programs import model_programs

H100 = DeviceInfo(HOPPER, 132)


@pytest.fixture
def calls(monkeypatch):
    """The lengths of each call that reaches `twofold.attention`."""
    lengths = []

    def stand_in(q, k, v, *, is_causal, scale, enable_gqa, window=None, query_offset=0):
        lengths.append((q.shape[2], k.shape[2]))
        sdpa = partial(
            torch.nn.functional.scaled_dot_product_attention, scale=scale, enable_gqa=enable_gqa
        )
        if window or query_offset:
            options = {"window": window, "query_offset": query_offset, "scale": scale}
            return exact_attention(q, k, v, is_causal=is_causal, **options).to(q.dtype)
        seen = [x[:, :, : q.shape[2] if is_causal else None] for x in (k, v)]
        return sdpa(q, *seen, is_causal=is_causal)

    monkeypatch.setattr(twofold, "attention", stand_in)
    monkeypatch.setattr(attention_fallback, "_on_hopper", lambda x: True)
    monkeypatch.setattr(integration, "MIN_TOKENS", 16)
    monkeypatch.setattr(integration, "MIN_MASKED_QUERIES", 16)
    monkeypatch.setattr(integration, "_QUERIES_PER_SPAN", 4)
    monkeypatch.setattr(attention_fallback, "_logged", set())
    return lengths


@torch.no_grad()
def both(model, call):
    results = []
    for name in ("twofold", "sdpa"):
        model.set_attn_implementation(name)
        assert model.config._attn_implementation == name
        results.append(call(model))
    return results


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_prompt_is_ours_and_decoding_is_torchs(kind, calls, caplog):
    ids = tokens("cpu")
    options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": 4, "pad_token_id": 0}
    assert torch.equal(*both(small(kind), lambda model: model.generate(ids, **options)))
    assert calls == [(24, 24)] * 2
    assert caplog.text.count("uses torch's attention for decoding steps") == 1


def assert_agree(model, call):
    ours, theirs = both(model, call)
    assert (ours - theirs).norm(dim=-1).max() < 0.03 * theirs.norm(dim=-1).mean()


@pytest.mark.parametrize("context", [contextlib.nullcontext, torch.inference_mode])
def test_each_padded_sequence_is_a_call_of_its_own(calls, context):
    ids, model = tokens("cpu"), small("llama", num_hidden_layers=1)
    mask = torch.ones_like(ids)
    mask[0, :7] = mask[1, -4:] = 0
    with context():
        assert_agree(model, lambda model: model(ids, attention_mask=mask).logits)
    assert calls == [(7, 0), (17, 17), (20, 20), (4, 20)]


def test_packed_sequences_sliding_windows_and_wide_heads(calls):
    ids, positions = tokens("cpu", 1), torch.arange(24)[None] % 12
    options = {"position_ids": positions, "use_cache": False}
    assert_agree(small("llama", head_dim=256), lambda model: model(ids, **options).logits)
    assert calls == [(12, 12)] * 4
    assert_agree(small("mistral", sliding_window=8), lambda model: model(ids).logits)
    assert calls[4:] == [(24, 24)] * 2


def test_caches(calls):
    ids, model = tokens("cpu", length=40), small("llama")

    def in_two_parts(model):
        cache = transformers.StaticCache(model.config, max_cache_len=64)
        return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(20, 1)])

    assert_agree(model, in_two_parts)
    assert calls == [(20, 64)] * 2 + [(20, 40)] * 2


def test_other_masks_go_to_torch(calls, caplog):
    ids, model = tokens("cpu"), small("llama")
    holed, own = torch.ones_like(ids), torch.ones(2, 1, 24, 24, dtype=torch.bool).tril()
    holed[0, 5] = 0
    for mask in (holed, own):
        assert torch.equal(*both(model, lambda model, x=mask: model(ids, attention_mask=x).logits))
    assert not calls
    assert caplog.text.count("masks other than padding") == 1


def test_spans_rebuild_any_mask_of_ranges():
    rng, keys = random.Random(0), torch.arange(30)
    for _ in range(300):
        ranges = [(rng.randint(0, 5), rng.randint(0, 9))]
        while len(ranges) < 40:
            steps = rng.choice(
                [(0, 0), (0, 1), (1, 1), (1, 0), (rng.randint(-9, 9), rng.randint(-9, 9))]
            )
            for _ in range(rng.randint(1, 6)):
                ranges.append((ranges[-1][0] + steps[0], ranges[-1][1] + steps[1]))
        first, end = torch.tensor(ranges[:40]).view(2, 20, 2, 1).unbind(2)
        mask = ((keys >= first) & (keys < end))[rng.choice([[0, 1], [0, 0]])]
        rebuilt = torch.zeros_like(mask)
        for span in spans_of(mask, most=40):
            part = rebuilt[span.batches, span.queries, span.keys].fill_(True)
            if span.is_causal:
                offset = part.shape[2] - part.shape[1]
                assert offset >= 0
                part.tril_(offset).triu_(offset + 1 - (span.window or 99))
        assert torch.equal(rebuilt, mask)


def test_warm_up_lists_the_models_attention():
    model = small("mistral", sliding_window=8, attn_implementation="twofold")
    found = {
        (x.config.is_causal, x.config.has_window) for x in model_programs(model, H100, model.dtype)
    }
    assert found == {(False, False), (True, False), (True, True)}
    model.set_attn_implementation("sdpa")
    assert not model_programs(model, H100, model.dtype)


def test_an_encoder_is_not_causal(calls):
    config = transformers.BertConfig(hidden_size=128, num_hidden_layers=1, num_attention_heads=2)
    model = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    assert torch.equal(*both(model, lambda model: model(tokens("cpu")).last_hidden_state))
    assert calls == [(24, 24)]


def test_training_and_other_head_sizes_go_to_torch(calls, caplog):
    model = small("llama", attn_implementation="twofold")
    model(tokens("cpu")).logits.sum().backward()
    assert model.model.layers[0].self_attn.q_proj.weight.grad.any()
    assert torch.equal(
        *both(small("llama", head_dim=32), lambda model: model(tokens("cpu")).logits)
    )
    assert not calls
    assert all(words in caplog.text for words in ("need gradients", "head sizes other than"))


@pytest.mark.parametrize("how", ["replaced", "mode"])
def test_code_that_intercepts_torchs_attention_still_does(how, calls, monkeypatch):
    """Context parallelism replaces the function with one that brings in the other ranks' keys."""
    plain = torch.nn.functional.scaled_dot_product_attention

    def with_more_keys(query, key, value, **options):
        return plain(query, key.flip(2), value.flip(2), **options)

    class Mode(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            return (with_more_keys if func is plain else func)(*args, **(kwargs or {}))

    if how == "replaced":
        monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", with_more_keys)
    with Mode() if how == "mode" else contextlib.nullcontext():
        assert torch.equal(*both(small("llama"), lambda model: model(tokens("cpu")).logits))
    assert not calls


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_layer_is_recomputed_as_it_ran(reentrant, compiled, calls):
    model = small("llama", attn_implementation="twofold", num_hidden_layers=1).train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    if compiled:
        model.model.layers[0].self_attn.compile(backend="eager", fullgraph=True)
    model(tokens("cpu")).logits.sum().backward()
    assert not calls
    model.eval()
    for context in (torch.no_grad, torch.inference_mode):
        with context(), torch.device("cpu"):
            model(tokens("cpu"))
    assert calls == [(24, 24)] * 2


@torch.no_grad()
def test_it_is_still_used_under_torch_compile(calls, caplog):
    model = small("llama", attn_implementation="twofold", num_hidden_layers=1)
    compiled = torch.compile(model, backend="eager", fullgraph=True, dynamic=False)
    compiled(tokens("cpu"))
    compiled(tokens("cpu", length=4))
    assert calls == [(24, 24)]
    assert caplog.text.count("prompts of under") == 1


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("gpt_oss", 'more than "sdpa"'),
        ("bloom", "BloomModel cannot take"),
        ("sam", "a class for each attention"),
        ("data2vec-vision", "cannot take"),
    ],
)
def test_models_that_would_be_wrong_are_refused(kind, words):
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=1)
    with torch.device("meta"), pytest.raises(ValueError, match=words):
        transformers.AutoModel.from_config(config, attn_implementation="twofold")


@pytest.mark.L1
@pytest.mark.smoke
def test_a_long_prompt_runs_on_the_kernel():
    model = small("llama", "cuda", max_position_embeddings=8192)
    ids = tokens("cuda", length=integration.MIN_TOKENS + 5)
    ours, theirs = both(model, lambda model: model(ids).logits)
    assert 0 < typical_error(ours, theirs) < 0.06


@pytest.mark.L1
def test_a_padded_batch_extends_a_cache_under_a_window():
    model = small("mistral", "cuda", max_position_embeddings=8192, sliding_window=2100)
    ids = tokens("cuda", length=3000)
    mask = torch.ones_like(ids)
    mask[0, :77] = 0

    def second_part(model):
        cache = model(ids[:, :2500], attention_mask=mask[:, :2500]).past_key_values
        return model(ids[:, 2500:], attention_mask=mask, past_key_values=cache).logits

    assert 0 < typical_error(*both(model, second_part)) < 0.06
