"""Operands, checks and runners for the GEMMs' entry points, tuning and tests."""
