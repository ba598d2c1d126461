"""Eager decoding waits on the host, whose speed wanders. So here the contenders take turns."""

import copy
import statistics
import time
from functools import partial

import pytest
import torch

import twofold
from tests.support import CUDA, randn
from twofold.benchmark import generation

pytestmark = pytest.mark.bench


@torch.no_grad()
def take_turns(what, calls, repeats, turns=31):
    times = {name: [] for name in calls}
    for _ in range(turns):
        for name, call in calls.items():
            torch.cuda.synchronize()
            start = time.perf_counter()
            for _ in range(repeats):
                call()
            times[name].append(1e6 * (time.perf_counter() - start) / repeats)
    for name, found in times.items():
        print(f"\n[BENCH] host time of {what}, {name}: {statistics.median(found):.1f} us")


def generators(**changes):
    """Calls that each make 8 tokens, with `generate` and no graph."""
    plain, ids = generation.random_model("Llama-3-8B", **changes), torch.arange(32, device=CUDA)
    twofold.convert(ours := copy.deepcopy(plain))
    twofold.fuse(fused := copy.deepcopy(ours))
    options = {"max_new_tokens": 8, "min_new_tokens": 8, "do_sample": False, "pad_token_id": 0}
    models = {"bf16": plain, "twofold": ours, "twofold fused": fused}
    return {name: partial(model.generate, ids[None], **options) for name, model in models.items()}


def test_generate():
    take_turns("8 tokens from Llama-3-8B", generators(), repeats=1, turns=7)


def test_a_layer():
    plain, x = torch.nn.Linear(4096, 4096, False, CUDA, torch.bfloat16), randn(1, 1, 4096)
    ours = twofold.nn.Linear.from_float(plain)

    def apart():
        data, scale = twofold.quantize(x, "row")
        return twofold.scaled_mm(data, ours.weight.t(), scale, ours.weight_scale.t())

    calls = {"bf16": partial(plain, x), "twofold": partial(ours, x), "in two calls": apart}
    take_turns("4096x4096", calls, repeats=100)


@pytest.mark.parametrize("name", generation.MODELS)
def test_four_decoder_layers(name):
    plain = generation.random_model(name, num_hidden_layers=4)
    models = {"bf16": plain, "twofold": copy.deepcopy(plain)}
    twofold.convert(models["twofold"])
    twofold.fuse(models.setdefault("twofold fused", copy.deepcopy(models["twofold"])))
    if hasattr(plain.config, "num_experts"):
        models["bf16 batched_mm"] = copy.deepcopy(plain)
        models["bf16 batched_mm"].set_experts_implementation("batched_mm")
    take_turns(name, {key: generation.Decoding(x, 1) for key, x in models.items()}, repeats=2)
