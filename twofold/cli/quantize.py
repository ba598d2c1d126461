"""`twofold quantize`."""

import importlib
from pathlib import Path
from typing import Annotated

import typer

from twofold.cli.console import choice, out, refusals
from twofold.common.device import require_cuda
from twofold.common.formats import RECIPES
from twofold.integrations.pretrained import require_transformers


def quantize(
    model: Annotated[str, typer.Argument(help="A float model: its name on the Hub, or a folder.")],
    folder: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    recipe: Annotated[str, typer.Option(help="tensor, row or block.")] = "row",
    skip: Annotated[
        list[str] | None, typer.Option(help="A pattern of modules to leave. May be repeated.")
    ] = None,
    include: Annotated[
        list[str] | None,
        typer.Option(help="A pattern of modules to convert although they are left by default."),
    ] = None,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Run the code that comes with the model.")
    ] = False,
) -> None:
    """Write a model as a standard FP8 checkpoint. The GPU holds one layer at a time."""
    with refusals():
        recipe = choice("--recipe", recipe, RECIPES)
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise ValueError(f"OUT must be a new or empty folder; got {folder}")
        try:
            require_transformers("twofold quantize")
        except ImportError as error:
            raise RuntimeError(error) from None
        require_cuda("twofold quantize")
        offline = importlib.import_module("twofold.integrations.checkpoints.offline")
        converted, skipped = offline.quantize(
            model, folder, recipe, skip or (), include or (), trust_remote_code
        )
    out.print(f"{len(converted)} layers are FP8, and {len(skipped)} were left:")
    for reason in dict.fromkeys(skipped.values()):
        first, *others = (name for name, why in skipped.items() if why == reason)
        more = f" and {len(others)} more" if others else ""
        out.print(f"  {first}{more}: {reason}", soft_wrap=True)
    out.print(f"The checkpoint is in {folder}.", soft_wrap=True)
