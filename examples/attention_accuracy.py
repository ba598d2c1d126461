"""What twofold's attention kernels' rounding does to a model, beside bf16 attention. Needs no GPU.

The model runs in fp32, and only its attention changes. q, k and v are always rounded to bf16 first.

python examples/attention_accuracy.py --model HuggingFaceTB/SmolLM2-135M-Instruct --tokens 4096
"""

import argparse
import statistics
from collections.abc import Callable
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch
import transformers
from torch.nn.functional import cross_entropy, kl_div, scaled_dot_product_attention

from twofold.common.reference import relative_error
from twofold.hopper.kernel.attention.emulation import emulated_attention
from twofold.hopper.kernel.attention.paged.emulation import as_cached, emulated_prefill
from twofold.hopper.kernel.attention.testing import checked_rows, exact_attention


def fp32_attention(*qkv: torch.Tensor, **options: Any) -> torch.Tensor:
    q, k, v = (x.float() for x in qkv)
    return scaled_dot_product_attention(q, k, v, **options)


def paged_decoding(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, **options: Any
) -> torch.Tensor:
    return fp32_attention(q, as_cached(k), as_cached(v), **options).to(q.dtype)


def paged_prefill(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, **_: Any
) -> torch.Tensor:
    return emulated_prefill(q, as_cached(k), as_cached(v), scale)


KINDS: dict[str, Callable[..., torch.Tensor]] = {
    "fp32": fp32_attention,
    "bf16": scaled_dot_product_attention,
    "twofold": emulated_attention,
    "paged decoding": paged_decoding,
    "paged prefill": paged_prefill,
}


def log_probabilities(
    model: Any, ids: torch.Tensor, attend: Callable[..., torch.Tensor]
) -> tuple[torch.Tensor, list[float]]:
    """Of each next token. Also each layer's relative error against float64, on its own inputs."""
    errors = []

    def forward(_: Any, *tensors: torch.Tensor, scaling: float, **__: Any) -> Any:
        qkv = [x.bfloat16() for x in tensors[:3]]
        result = attend(*qkv, is_causal=True, scale=scaling, enable_gqa=True)
        rows = checked_rows(ids.shape[1], ids.device, most=128)
        exact = exact_attention(*qkv, is_causal=True, scale=scaling, rows=rows)
        errors.append(relative_error(result[:, :, rows], exact))
        return result.float().transpose(1, 2), None

    transformers.AttentionInterface.register("measured", forward)
    model.set_attn_implementation("measured")
    return model(ids, use_cache=False).logits[0, :-1].log_softmax(-1), errors


@torch.no_grad()
def compare(model: Any, ids: torch.Tensor) -> None:
    print("attention       median error  worst layer  perplexity  KL from fp32")
    reference = None
    for name, attend in KINDS.items():
        found, errors = log_probabilities(model, ids, attend)
        reference = found if reference is None else reference
        perplexity = cross_entropy(found, ids[0, 1:]).exp()
        divergence = kl_div(found, reference, reduction="batchmean", log_target=True)
        print(
            f"{name:14}  {statistics.median(errors):12.2%}  {max(errors):11.2%}  "
            f"{perplexity:10.4f}  {divergence:12.5f}",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--text", type=Path, help="by default, a chapter of Python's reference")
    parser.add_argument("--tokens", type=int, default=4096)
    flags = parser.parse_args()
    device = "cuda" if torch.cuda.is_available() else "cpu"
    text = flags.text.read_text() if flags.text else topics["specialnames"]
    tokenizer = transformers.AutoTokenizer.from_pretrained(flags.model)
    ids = tokenizer(text, return_tensors="pt", truncation=True, max_length=flags.tokens).input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(flags.model, dtype=torch.float32)
    compare(model.to(device), ids.to(device))


if __name__ == "__main__":
    main()
