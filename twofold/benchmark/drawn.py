"""The set `drawn`: shapes drawn at random from the layers of published models."""

import math
import random
from collections.abc import Callable, Sequence
from functools import partial
from typing import TypeVar

from twofold.benchmark.shapes import Shape

Weight = tuple[int, int]  # N, K
_Item = TypeVar("_Item")

FEW_ROWS = 128  # Half of the shapes have at most this M.
MAX_ROWS = 16384
COUNT = 120
SHARDS = (1, 2, 4, 8)


def _attention(hidden: int, heads: int, kv_heads: int, head: int, shards: int) -> list[Weight]:
    """The fused q, k and v, and the output. A shard has whole heads, and at least one KV head."""
    if heads % shards or max(kv_heads, shards) % min(kv_heads, shards):
        return []
    q, kv = heads // shards * head, max(kv_heads // shards, 1) * head
    return [(q + 2 * kv, hidden), (hidden, q)]


def _mlp(hidden: int, inner: int, shards: int) -> list[Weight]:
    """The fused gate and up, and down."""
    return [(2 * inner // shards, hidden), (hidden, inner // shards)]


def _llama(
    hidden: int, inner: int, heads: int, kv_heads: int, head: int, shards: int
) -> list[Weight]:
    return _attention(hidden, heads, kv_heads, head, shards) + _mlp(hidden, inner, shards)


def _deepseek(hidden: int, inner: int, heads: int, shards: int) -> list[Weight]:
    """Latent attention, whose first projection is never sharded, and the dense layers' MLP."""
    q_rank, kv_rank, head, rope = 1536, 512, 128, 64
    heads //= shards
    return [
        (q_rank + kv_rank + rope, hidden),
        (heads * (head + rope), q_rank),
        (heads * 2 * head, kv_rank),
        (hidden, heads * head),
        *_mlp(hidden, inner, shards),
    ]


# Each maps a count of shards to one shard's weights. A change here changes every seed's shapes.
MODELS: dict[str, Callable[[int], list[Weight]]] = {
    "Llama-2-7B": partial(_llama, 4096, 11008, 32, 32, 128),
    "Llama-2-13B": partial(_llama, 5120, 13824, 40, 40, 128),
    "Llama-3-70B": partial(_llama, 8192, 28672, 64, 8, 128),
    "Llama-4-Scout": partial(_llama, 5120, 8192, 40, 8, 128),
    "Mistral-7B": partial(_llama, 4096, 14336, 32, 8, 128),
    "Mistral-Small-3.1": partial(_llama, 5120, 32768, 32, 8, 128),
    "Mistral-Large-2": partial(_llama, 12288, 28672, 96, 8, 128),
    "Qwen2.5-7B": partial(_llama, 3584, 18944, 28, 4, 128),
    "Qwen2.5-72B": partial(_llama, 8192, 29568, 64, 8, 128),
    "Qwen3-14B": partial(_llama, 5120, 17408, 40, 8, 128),
    "Qwen3-32B": partial(_llama, 5120, 25600, 64, 8, 128),
    "Gemma-7B": partial(_llama, 3072, 24576, 16, 16, 256),
    "Gemma-2-2B": partial(_llama, 2304, 9216, 8, 4, 256),
    "Gemma-3-27B": partial(_llama, 5376, 21504, 32, 16, 128),
    "Phi-3-mini": partial(_llama, 3072, 8192, 32, 32, 96),
    "Phi-4": partial(_llama, 5120, 17920, 40, 10, 128),
    "Command-R": partial(_llama, 8192, 22528, 64, 64, 128),
    "GLM-4-9B": partial(_llama, 4096, 13696, 32, 2, 128),
    "SmolLM3-3B": partial(_llama, 2048, 11008, 16, 4, 128),
    "StableLM-3B": partial(_llama, 2560, 6912, 32, 32, 80),
    "Helium-1": partial(_llama, 2560, 7040, 20, 20, 128),
    "gpt-oss-120b": partial(_attention, 2880, 64, 8, 64),
    "DeepSeek-V3": partial(_deepseek, 7168, 18432, 128),
}


def weights_of(model: str, shards: int) -> list[Weight]:
    """One shard's weights whose sides are multiples of 16, as cuBLASLt requires."""
    return [(n, k) for n, k in MODELS[model](shards) if n % 16 == k % 16 == 0]


def draw(seed: int, count: int = COUNT) -> list[Shape]:
    """A seed's first `count` shapes. M is log-uniform, up to `FEW_ROWS` and over it in turn."""
    rng = random.Random(seed)  # Only its random() is the same in every version of Python.

    def pick(items: Sequence[_Item]) -> _Item:
        return items[int(rng.random() * len(items))]

    shapes = []
    for index in range(count):
        model = pick(list(MODELS))
        n, k = pick([weight for shards in SHARDS for weight in weights_of(model, shards)])
        low, high = (FEW_ROWS + 1, MAX_ROWS + 1) if index % 2 else (1, FEW_ROWS + 1)
        shapes.append(Shape(math.floor(low * (high / low) ** rng.random()), n, k))
    return shapes
