"""Timing kernels, and choosing between them by their times."""
