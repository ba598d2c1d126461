"""Packed weights: 4-bit and MX codes in the order in which a GEMM decodes them in registers."""
