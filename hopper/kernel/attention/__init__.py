"""Attention on Hopper: Q·K in INT8, softmax in fp32, and P·V in FP8 with promotion."""
