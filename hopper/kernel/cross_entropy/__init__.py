"""The forward pass of a cross-entropy loss: logits that leave their GEMM as FP8 softmaxes."""
