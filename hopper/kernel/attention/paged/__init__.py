"""Attention over a paged FP8 KV cache: a kernel for decoding, and one for prefill."""
