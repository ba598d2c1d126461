"""The FP8 GEMM with a gated epilogue, such as SwiGLU."""
