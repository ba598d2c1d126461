"""KernelBench's problems: our solutions and their runner, and a scorer of other people's."""

from twofold.kernelbench.environment import Environment
from twofold.kernelbench.evaluator import evaluate

__all__ = ["Environment", "evaluate"]
