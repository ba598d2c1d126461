"""Tasks and rewards, for a training loop."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from twofold.kernelbench import table
from twofold.kernelbench.checks import tolerance
from twofold.kernelbench.entry import DTYPES, Case
from twofold.kernelbench.evaluator import evaluate
from twofold.measure import scoring
from twofold.measure.checks import require_callables

Evaluator = Callable[[Mapping[str, str], str], Mapping[str, Any]]

_DESCRIPTION = """\
Write a Python file that defines ModelNew, a torch.nn.Module that computes what the reference's \
Model does, only faster. It is built as ModelNew{init}, moved to the GPU in {dtype}, and called \
under no_grad on inputs of shape {shapes}. It must return a new tensor of shape {output} and that \
dtype, right to within {tolerance:g} for inputs of either sign and for any weights, and leave its \
inputs unchanged."""

_SOURCE = """\
import torch
from torch import Tensor, nn


{model}

def get_init_inputs():
    return {init}


def get_inputs():
    return [{input} for x in map(torch.rand, {shapes})]{numbers}
"""


class Environment:
    """Poses one task at a time, and scores candidates for it.

    Args:
        evaluator: From a task and a candidate's source to a result. By default, `evaluate`.
        reward: "speedup" or "roofline". By default `TWOFOLD_REWARD`, or else "speedup".
    """

    def __init__(self, evaluator: Evaluator | None = None, reward: str | None = None) -> None:
        self._evaluator = evaluate if evaluator is None else evaluator
        require_callables(evaluator=self._evaluator)
        scoring.reward_mode(reward)
        self._mode = reward
        self._task: dict[str, str] | None = None

    def reset(self, task_id: str, dtype: str = "fp32") -> dict[str, str]:
        """The task: its `name`, `dtype` and `description`, and the source of its `reference`."""
        entry = table.named(task_id)
        if dtype not in DTYPES:
            raise ValueError(f"dtype must be one of {', '.join(DTYPES)}; got {dtype!r}")
        case = Case(entry, full=True, dtype=DTYPES[dtype])
        texts = {"description": _description(case), "reference": _source(case)}
        self._task = {"name": entry.name, "dtype": dtype, **texts}
        return dict(self._task)

    def step(self, code: str) -> dict[str, Any]:
        """The result of a candidate's source, with its roofline and `reward`."""
        if self._task is None:
            raise RuntimeError("there is no task yet: call reset before step")
        if not isinstance(code, str):
            raise ValueError(f"code must be a candidate's source text; got {type(code).__name__}")
        mode = scoring.reward_mode(self._mode)
        result = scoring.apply_roofline(self._evaluator(dict(self._task), code))
        return result | {"reward": scoring.reward(result, mode)}


def _description(case: Case) -> str:
    return _DESCRIPTION.format(
        init=f"({', '.join(map(repr, case.init))})",
        dtype=case.dtype,
        shapes=" and ".join(map(str, case.shapes)),
        output=case.output_shape,
        tolerance=tolerance(case.dtype),
    )


def _source(case: Case) -> str:
    """A file in KernelBench's own form."""
    entry = case.entry
    return _SOURCE.format(
        model=inspect.getsource(entry.reference).replace(entry.reference.__name__, "Model", 1),
        init=list(case.init),
        input=entry.structure.source if entry.structure else "x",
        shapes=list(case.shapes),
        numbers=f" + {list(entry.numbers)}" if entry.numbers else "",
    )
