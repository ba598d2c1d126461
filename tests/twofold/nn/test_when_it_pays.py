"""When FP8 pays, by the size of the model: four layers of each, with no head."""

import copy
from functools import partial

import pytest
import torch
import transformers

import twofold
from tests.support import CUDA
from twofold.common.bench import timing

pytestmark = pytest.mark.bench


def llama(hidden, intermediate, heads, kv_heads):
    return {
        "model_type": "llama", "hidden_size": hidden, "intermediate_size": intermediate,
        "num_attention_heads": heads, "num_key_value_heads": kv_heads, "use_cache": False,
    }  # fmt: skip


MODELS = {
    "BERT-base": {"model_type": "bert"},
    "SmolLM2-135M": llama(576, 1536, 9, 3),
    "Llama-3.2-1B": llama(2048, 8192, 32, 8),
    "Llama-3-8B": llama(4096, 14336, 32, 8),
}
BATCHES = {"16 tokens": (1, 16), "4096 tokens": (8, 512)}


@torch.no_grad()
def prepare(name):
    config = transformers.AutoConfig.for_model(**MODELS[name], num_hidden_layers=4, vocab_size=512)
    with torch.device(CUDA):
        plain = transformers.AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    twofold.convert(ours := copy.deepcopy(plain))
    twofold.fuse(fused := copy.deepcopy(ours))
    races, models = {}, {"bf16": plain, "converted": ours, "fused": fused}
    for case, shape in BATCHES.items():
        ids = torch.randint(512, shape, device=CUDA)
        races[case] = {key: [partial(model, ids)] for key, model in models.items()}
        ours(ids), fused(ids)
    return races


@torch.no_grad()
def report(name, races):
    for case, contenders in races.items():
        us = timing.sustained(contenders, window_ms=100)
        times = (f"{key} {each:.0f} us ({us['bf16'] / each:.2f})" for key, each in us.items())
        print(f"\n[BENCH] {name}, {case}:", ", ".join(times))


@pytest.mark.parametrize("name", MODELS)
def test_a_forward_pass_in_a_graph(name):
    report(name, prepare(name))
