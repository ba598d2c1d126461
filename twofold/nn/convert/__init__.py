"""Turning a float model into an FP8 one, and loading the state of one."""
