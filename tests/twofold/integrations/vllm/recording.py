"""Where the two halves meet: the adapter's calls inside vLLM, as lines of JSON.

The first half checks that it saw exactly the calls in calls.jsonl, and the second makes them on the
GPU. `make test-vllm RECORD=1` writes the file anew.
"""

import json
from pathlib import Path

import torch

from twofold.common.packing.weight import PackedWeight
from twofold.integrations.vllm import calls

FILE = Path(__file__).with_name("calls.jsonl")


def line(function, args):
    return json.dumps([function, *map(_described, args)], separators=(",", ":"))


def _described(x):
    if isinstance(x, torch.Tensor):
        return {
            "tensor": [str(x.dtype).removeprefix("torch."), x.shape, x.stride(), x.storage_offset()]
        }
    if isinstance(x, calls.Stack | calls.Scaling):
        return {type(x).__name__: [_described(each) for each in x]}
    if isinstance(
        x, PackedWeight
    ):  # These are not replayed: `test_packed_weights` stands for them.
        return x.layout
    if isinstance(x, torch.dtype):
        return {"dtype": str(x).removeprefix("torch.")}
    return {"dict": x} if isinstance(x, dict) else x


def rebuilt(text, device):
    """The function's name and its arguments, with tensors that are still to be filled."""

    def built(x):
        if not isinstance(x, dict):
            return x
        [(kind, parts)] = x.items()
        if kind == "tensor":
            dtype, shape, strides, offset = parts
            size = offset + 1 + sum((n - 1) * step for n, step in zip(shape, strides, strict=True))
            flat = torch.empty(size, dtype=getattr(torch, dtype), device=device)
            return flat.as_strided(shape, strides, offset)
        if kind == "dtype":
            return getattr(torch, parts)
        return parts if kind == "dict" else getattr(calls, kind)(*map(built, parts))

    function, *args = json.loads(text)
    return function, [built(x) for x in args]
