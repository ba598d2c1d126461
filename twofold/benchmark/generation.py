"""The set `model`: greedy decoding with transformers' whole models, before and after `convert`."""

import importlib
import inspect
import statistics
import time
from collections.abc import Iterator
from typing import Any

import torch

import twofold
from twofold.benchmark.layers import Settings
from twofold.benchmark.report import Row, weight_bytes
from twofold.common.bench import timing

# The class of each config, and its sizes. Weights are random, so nothing is downloaded.
MODELS: dict[str, tuple[str, dict[str, int]]] = {
    "Llama-3-8B": (
        "LlamaConfig",
        {
            "vocab_size": 128256, "hidden_size": 4096, "intermediate_size": 14336,
            "num_hidden_layers": 32, "num_attention_heads": 32, "num_key_value_heads": 8,
        },
    ),
    "Qwen3-30B-A3B": (
        "Qwen3MoeConfig",
        {
            "vocab_size": 151936, "hidden_size": 2048, "moe_intermediate_size": 768,
            "num_hidden_layers": 48, "num_attention_heads": 32, "num_key_value_heads": 4,
            "head_dim": 128, "num_experts": 128, "num_experts_per_tok": 8,
        },
    ),
    "Qwen3-8B": (
        "Qwen3Config",
        {
            "vocab_size": 151936, "hidden_size": 4096, "intermediate_size": 12288,
            "num_hidden_layers": 36, "num_attention_heads": 32, "num_key_value_heads": 8,
        },
    ),
}  # fmt: skip
CASES = "Llama-3-8B", "Qwen3-30B-A3B"
_BATCHES = (1, 16)
_TOKENS = 12  # that are timed, in each mode
_SLOTS = 256  # of the cache


class Decoding:
    """A greedy decoding step: each call adds a token to each sequence, with no host state."""

    def __init__(self, model: Any, sequences: int) -> None:
        self.model = model
        cache = importlib.import_module("transformers").StaticCache(model.config, _SLOTS)
        renamed = "cache" in inspect.signature(model.forward).parameters  # in later releases
        self.cache = {"cache" if renamed else "past_key_values": cache}
        self.ids = torch.arange(sequences, device=model.device)[:, None]
        self.positions = torch.zeros_like(self.ids)
        self.slots = torch.arange(_SLOTS, device=model.device)

    @torch.no_grad()
    def __call__(self) -> torch.Tensor:
        mask = (self.slots <= self.positions)[:, None, None]
        logits: torch.Tensor = self.model(
            self.ids, attention_mask=mask, position_ids=self.positions, **self.cache
        ).logits
        self.ids.copy_(logits.argmax(-1))
        self.positions += 1
        return logits


def race(name: str, settings: Settings) -> list[Row]:
    """The rows for one model. Each recipe builds it again, so that one copy is on the card."""
    rows: list[Row] = []
    for recipe in settings.recipes:
        model = random_model(name)
        if not rows and hasattr(model.config, "num_experts"):
            for way in ("grouped_mm", "batched_mm"):  # transformers' two ways to run experts
                model.set_experts_implementation(way)
                rows += _rows(model, name, f"bf16 {way}")
        elif not rows:
            rows += _rows(model, name, "bf16")
        twofold.convert(model, recipe)
        rows += _rows(model, name, f"twofold {recipe}")
        twofold.fuse(model)
        rows += _rows(model, name, f"twofold {recipe} fused")
        del model
        torch.cuda.empty_cache()
    return sorted(rows, key=lambda row: row["case"])


def random_model(name: str, **changes: Any) -> Any:
    transformers, (kind, sizes) = importlib.import_module("transformers"), MODELS[name]
    with torch.random.fork_rng([torch.cuda.current_device()]), torch.device("cuda"):
        torch.manual_seed(0)
        config = getattr(transformers, kind)(**sizes | changes)
        return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()


def _rows(model: Any, name: str, contender: str) -> Iterator[Row]:
    for sequences in _BATCHES:
        step = Decoding(model, sequences)
        finite = bool(step().isfinite().all())
        for mode in ("eager", "graph"):
            row = {"case": f"{name}, decode {sequences}, {mode}", "name": contender}
            if not finite:
                yield row | {"status": "wrong", "reason": "its logits are not finite"}
                continue
            us = wall_us(step if mode == "eager" else timing.capture([step]).replay, _TOKENS)
            size = weight_bytes(model)
            yield row | {"status": "ok", "tokens": sequences, "us": us, "weight_bytes": size}


def wall_us(call: timing.Call, count: int) -> float:
    """The median by the host's clock, since eager code may wait on the host."""
    times = []
    for _ in range(count):
        start = time.perf_counter()
        call()
        torch.cuda.synchronize()
        times.append(time.perf_counter() - start)
    return 1e6 * statistics.median(times)
