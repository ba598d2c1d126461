"""Small random models of transformers."""

import torch
import transformers

_SIZES = {
    "vocab_size": 512,
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "bos_token_id": None,
    "eos_token_id": None,
}
_KINDS = {
    "llama": {},
    "qwen2": {"tie_word_embeddings": True},  # with biases too
    "qwen3_moe": {"num_experts": 12, "num_experts_per_tok": 2, "moe_intermediate_size": 128},
    "mixtral": {"num_local_experts": 3},  # whose checkpoints have other names
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2},  # transposed, with biases
    "gpt2": {},  # with Conv1D
    "falcon": {"head_dim": ..., "num_key_value_heads": ...},  # with a subclass of Linear
    "llama4_text": {
        "attention_chunk_size": 64,
        "num_local_experts": 4,
        "intermediate_size_mlp": 384,
    },  # batched experts
    "hunyuan_v1_moe": {"num_experts": 4, "moe_topk": 2},  # whose router is gate.wg
    "mistral": {},
    "qwen3": {},  # with norms on q and k
    "gemma": {},  # whose norms multiply by 1 + w
    "gemma3_text": {},  # with norms after the attention and the MLP too
    "phi3": {"pad_token_id": None},  # with q, k and v in one layer, and gate and up
    "granite": {"residual_multiplier": 0.99},
    "qwen2_moe": {
        "num_experts": 4,
        "moe_intermediate_size": 128,
        "shared_expert_intermediate_size": 384,
    },
    "mamba": {},  # which reads some of its weights
}


def small(kind, device="cpu", **changes):
    sizes = {key: x for key, x in (_SIZES | _KINDS[kind] | changes).items() if x is not ...}
    config = transformers.AutoConfig.for_model(kind, **sizes)
    with torch.random.fork_rng(), torch.device(device):
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        for name, x in model.named_parameters():
            if name.endswith("bias"):
                torch.nn.init.normal_(x, std=0.05)
    return model.eval()


def tokens(device, sequences=2, length=24):
    ids = torch.randint(512, (sequences, length), generator=torch.Generator().manual_seed(length))
    return ids.to(device)


def typical_error(logits, expected):
    """The median token's. A few differ by far more, where a near tie picks another expert."""
    logits, expected = logits.detach().double(), expected.detach().double()
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).median())
