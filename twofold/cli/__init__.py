"""The `twofold` command."""

from typing import Annotated

import typer

import twofold
from twofold.cli.bench import bench
from twofold.cli.check_vllm import check_vllm
from twofold.cli.compile import compile_ahead
from twofold.cli.doctor import doctor
from twofold.cli.kernelbench import kernelbench
from twofold.cli.probe import probe
from twofold.cli.quantize import quantize
from twofold.cli.score import score

app = typer.Typer(
    help="Accurate FP8 GEMM kernels in CuTe DSL.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _print_version(asked: bool) -> None:
    if asked:
        typer.echo(f"twofold {twofold.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version", callback=_print_version, is_eager=True, help="Print the version."
        ),
    ] = False,
) -> None:
    pass


app.command("bench")(bench)
app.command(
    "check-vllm", context_settings={"allow_extra_args": True, "ignore_unknown_options": True}
)(check_vllm)
app.command("compile")(compile_ahead)
app.command("doctor")(doctor)
app.command("kernelbench")(kernelbench)
app.command("probe")(probe)
app.command("quantize")(quantize)
app.command("score")(score)
