"""`twofold check-vllm`."""

import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer

from twofold.cli.console import err, out, refusals, table
from twofold.integrations.vllm import SWITCH, TAKEN

# In nats a token. docs/vllm.md gives what two sound kernels differ by.
_MOST_DIFFERENCE = 0.2


def check_vllm(
    command: typer.Context,
    model: Annotated[str, typer.Argument(help="An FP8 checkpoint: its name, or a folder.")],
    tokens: Annotated[int, typer.Option(min=1, help="How many each sequence generates.")] = 128,
    context: Annotated[
        int, typer.Option(min=0, help="How many tokens each prompt has. By default, a few.")
    ] = 0,
) -> None:
    """Run a model in vLLM with the plug-in off and on, and compare outputs and speed.

    Any other flags go to vLLM, such as --tensor-parallel-size 2.
    """
    with refusals(), tempfile.TemporaryDirectory() as folder:
        if not importlib.util.find_spec("vllm"):
            raise RuntimeError("check-vllm needs vLLM in this environment")
        flags = [str(tokens), str(context), "--model", model, *command.args]
        off, on = (_trial(Path(folder), switch, flags) for switch in ("0", "1"))
    speeds = table("Tokens a second", "vLLM", "twofold", "Ratio")
    for case, theirs in off["tokens_per_second"].items():
        ours = on["tokens_per_second"][case]
        speeds.add_row(case, f"{theirs:.0f}", f"{ours:.0f}", f"{ours / theirs:.2f}")
    out.print(speeds)
    comparisons = {
        "from vLLM's own": (off["shared_scores"], on["shared_scores"]),
        "between decoding and prefill": (on["decoded_scores"], on["own_scores"]),
    }
    agree = True
    for words, (first, second) in comparisons.items():
        difference = statistics.fmean(abs(a - b) for a, b in zip(first, second, strict=True))
        agree &= difference <= _MOST_DIFFERENCE
        out.print(
            f"Over {len(first)} tokens, log-probabilities differ {words} by {difference:.4f} on "
            f"average; at most {_MOST_DIFFERENCE} passes.",
            soft_wrap=True,
        )
    if not on["took_layers"]:
        out.print("FAIL: twofold took no layer. The log above says why.")
    elif not agree:
        out.print("FAIL: the outputs differ. Serve with the switch off.")
    else:
        out.print("PASS")
        return
    raise typer.Exit(1)


def _trial(folder: Path, switch: str, flags: list[str]) -> dict[str, Any]:
    """vLLM reads the switch once, so each setting needs a process. Its log goes to stderr."""
    report, took_layers = folder / f"{switch}.json", False
    module = "twofold.integrations.vllm.trial"
    command = [sys.executable, "-m", module, str(folder / "texts.json"), str(report), *flags]
    env = os.environ | {SWITCH: switch, "VLLM_LOGGING_LEVEL": "INFO"}
    with subprocess.Popen(
        command, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
    ) as child:
        for line in child.stdout or ():
            err.print(line, end="", soft_wrap=True)
            took_layers |= TAKEN in line
    if not report.exists():
        raise RuntimeError(f"vLLM ended with status {child.returncode}, with {SWITCH}={switch}")
    return {**json.loads(report.read_text()), "took_layers": took_layers}
