"""A candidate's way through the three stages: compile, correctness and timed."""

import importlib.util
import secrets
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import nn

from twofold.kernelbench.checks import WrongError, check, without_tf32
from twofold.kernelbench.entry import Build, Case
from twofold.kernelbench.stopwatch import Stopwatch
from twofold.kernelbench.tampering import watch
from twofold.kernelbench.timed import require_same, time_on_new_inputs
from twofold.kernelbench.weights import randomise

_TRIALS = 2
_MOST_CHARACTERS = 3000  # of feedback


def judge(
    case: Case, path: Path, stopwatch: Stopwatch, progress: Callable[[dict[str, Any]], None]
) -> dict[str, Any]:
    """The result. On the way, `progress` is told what it would be if the process died."""
    seed, *seeds = (secrets.randbits(62) for _ in range(1 + _TRIALS))
    # Timed before the import, so that the candidate can do nothing to slow it.
    randomise(reference := case.model(), seed)
    with without_tf32():
        eager = time_on_new_inputs(case, reference, seed, stopwatch)
    torch.cuda.empty_cache()
    facts = stopwatch.card() | {"flops": case.flops, "bytes": case.bytes, "dtype": str(case.dtype)}

    require_untouched = watch()
    progress(result := {"stage": "compile", "correct": False})
    try:
        try:
            model = case.model(build := _import(path))
            require_untouched()
            progress(result := {"stage": "correctness", "correct": False})
            error = check(case, build, seeds, require_untouched)
            randomise(case.model(), seed, model)
            timed = time_on_new_inputs(case, model, seed, stopwatch, require_untouched)
            require_same(timed, eager, case.dtype)
        finally:
            require_untouched()
    except BaseException as failure:  # SystemExit too
        return result | {"feedback": _feedback(failure, path)}

    speedup = eager.ms / timed.ms
    feedback = (
        f"correct, with a largest error of {error:.3g}\n"
        f"{timed.ms:.4g} ms against PyTorch's {eager.ms:.4g} ms: a speedup of {speedup:.2f}"
    )
    if not timed.blocked:
        feedback += "\nthe call synchronises, so time on the host may be counted"
    times = {"t_ref_ms": eager.ms, "t_new_ms": timed.ms, "speedup": speedup}
    return {"stage": "timed", "correct": True, "feedback": feedback, **times, **facts}


def _import(path: Path) -> Build:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    if not callable(model_new := getattr(module, "ModelNew", None)):
        raise WrongError("the file must define a class ModelNew")

    def build(*init: Any) -> nn.Module:
        model = model_new(*init)
        return model if isinstance(model, nn.Module) else _Wrapped(model)

    return build


class _Wrapped(nn.Module):
    """For a ModelNew that is merely callable."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.forward, self.held = model.__call__, nn.Module()
        for name, value in getattr(model, "__dict__", {}).items():
            if isinstance(value, torch.Tensor | nn.Module):
                setattr(self.held, name, value)


def _feedback(failure: BaseException, path: Path) -> str:
    text = str(failure) if isinstance(failure, WrongError) else _quote(failure, path)
    text = text.replace(str(path), path.name)
    if len(text) > _MOST_CHARACTERS:  # A compiler's log has its news at either end.
        text = f"{text[: _MOST_CHARACTERS // 2]}\n[...]\n{text[-_MOST_CHARACTERS // 2 :]}"
    return text


def _quote(failure: BaseException, path: Path) -> str:
    """The exception, and the candidate's last line on the way to it."""
    frames = traceback.extract_tb(failure.__traceback__)
    lines = [f"line {at.lineno}: {at.line}" for at in frames if at.filename == str(path)]
    return "".join([*traceback.format_exception_only(failure), *lines[-1:]]).strip()
