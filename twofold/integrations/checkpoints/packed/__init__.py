"""Checkpoints with 4-bit or MX weights, which twofold's layers hold as `pack` orders them."""
