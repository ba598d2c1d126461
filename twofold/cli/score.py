"""`twofold score`."""

import json as json_format
from functools import partial
from pathlib import Path
from typing import Annotated

import typer

from twofold.cli.console import out, refusals
from twofold.kernelbench import Environment, evaluate
from twofold.kernelbench.evaluator import TIME_LIMIT_S
from twofold.measure.checks import require_amount


def score(
    file: Annotated[Path, typer.Argument(help="Python that defines ModelNew.")],
    task: Annotated[str, typer.Option(help="A problem's whole name, such as level1/19_ReLU.")],
    reward: Annotated[
        str | None,
        typer.Option(help="speedup or roofline. By default TWOFOLD_REWARD, or else speedup."),
    ] = None,
    bf16: Annotated[bool, typer.Option("--bf16", help="In place of fp32.")] = False,
    json: Annotated[bool, typer.Option("--json", help="Print only the result, as JSON.")] = False,
    time_limit: Annotated[
        float, typer.Option(help="Seconds for the candidate to compile, be checked and be timed.")
    ] = TIME_LIMIT_S,
) -> None:
    """Check, time and reward a kernel for a KernelBench problem. FILE runs with your rights."""
    with refusals():
        code = _read(file)
        require_amount("--time-limit", time_limit)
        environment = Environment(partial(evaluate, time_limit_s=time_limit), reward)
        environment.reset(task, "bf16" if bf16 else "fp32")
        result = environment.step(code)
    if json:
        typer.echo(json_format.dumps(result))
    else:
        out.print(
            "stage: {stage}\n{feedback}\nreward: {reward:.3f}".format(**result), soft_wrap=True
        )
    if not (result["stage"] == "timed" and result["correct"]):
        raise typer.Exit(1)


def _read(file: Path) -> str:
    if not file.exists():
        raise ValueError(f"no such file: {file}")
    return file.read_text(encoding="utf-8", errors="replace")
