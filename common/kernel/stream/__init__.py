"""Kernels that memory bounds: elementwise functions, and all that rests on one reduction."""
