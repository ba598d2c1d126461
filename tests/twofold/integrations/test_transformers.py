"""`attn_implementation="twofold"`. With no GPU, torch's attention stands in for the kernel."""

import contextlib

import pytest
import torch
import transformers

import twofold
from tests.twofold.nn.models import small, tokens, typical_error
from twofold.integrations import transformers as integration


@pytest.fixture
def calls(monkeypatch):
    """The lengths of each call that reaches `twofold.attention`."""
    lengths = []

    def stand_in(*qkv, is_causal, scale, enable_gqa):
        lengths.append((qkv[0].shape[2], qkv[1].shape[2]))
        seen = [x[:, :, : qkv[0].shape[2] if is_causal else None] for x in qkv]
        sdpa = torch.nn.functional.scaled_dot_product_attention
        return sdpa(*seen, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa)

    monkeypatch.setattr(twofold, "attention", stand_in)
    monkeypatch.setattr(integration, "_on_hopper", lambda x: True)
    monkeypatch.setattr(integration, "MIN_TOKENS", 16)
    monkeypatch.setattr(integration, "_logged", set())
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


def test_a_padding_mask_is_kept(calls, caplog):
    ids, model = tokens("cpu"), small("llama")
    mask = torch.ones_like(ids)
    mask[0, :7] = 0
    assert torch.equal(*both(model, lambda model: model(ids, attention_mask=mask).logits))
    assert not calls
    assert caplog.text.count("calls with a mask") == 1


def test_packed_sequences_and_sliding_windows_keep_their_masks(calls):
    ids, positions = tokens("cpu", 1), torch.arange(24)[None] % 12
    options = {"position_ids": positions, "use_cache": False}
    assert torch.equal(*both(small("llama"), lambda model: model(ids, **options).logits))
    assert torch.equal(*both(small("mixtral", sliding_window=8), lambda model: model(ids).logits))
    assert not calls


def test_caches(calls):
    ids, model = tokens("cpu", length=40), small("llama")

    def in_two_parts(model):
        cache = transformers.StaticCache(model.config, max_cache_len=64)
        return torch.cat([model(part, past_key_values=cache).logits for part in ids.split(20, 1)])

    assert torch.equal(*both(model, in_two_parts))
    assert calls == [(20, 64)] * 2  # The second part's queries do not start at the first key.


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
