"""Hopper's one GEMM engine. The dense, grouped and 16- and 32-bit GEMMs are made of its parts."""
