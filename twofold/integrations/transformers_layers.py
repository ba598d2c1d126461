"""Refuses to resize an FP8 head, whose rows transformers would copy without their scales."""

from typing import Any

from transformers.modeling_utils import PreTrainedModel

from twofold.integrations.patches import extends
from twofold.nn.layer import Layer


@extends(PreTrainedModel, "_resize_token_embeddings")
def _resize_token_embeddings(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(model.get_output_embeddings(), Layer):
        raise ValueError(
            "the output head is FP8 and cannot be resized: resize the embeddings first, or leave "
            "the head out of twofold.convert"
        )
    return original(model, *args, **kwargs)
