"""`twofold quantize`."""

from pathlib import Path
from typing import Annotated

import typer

from twofold.cli.console import choice, exiting_on_signals, out, refusals
from twofold.common.device import require_cuda
from twofold.common.formats import RECIPES
from twofold.integrations.checkpoints.staging import require_empty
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
    with refusals(), exiting_on_signals():
        recipe = choice("--recipe", recipe, RECIPES)
        require_empty(folder)
        require_transformers("twofold quantize")
        require_cuda("twofold quantize")
        from twofold.integrations.checkpoints import offline

        (converted, skipped), unused, left_out = offline.quantize(
            model, folder, recipe, skip or (), include or (), trust_remote_code
        )
    out.print(f"{len(converted)} layers are FP8, and {len(skipped)} were left:")
    for reason, (first, *others) in _by_reason(skipped).items():
        more = f" and {len(others)} more" if others else ""
        out.print(f"  {first}{more}: {reason}", soft_wrap=True)
    if unused:
        out.print(
            f"{len(unused)} tensors that transformers does not load, such as {unused[0]}, were "
            "copied as they are.",
            soft_wrap=True,
        )
    if left_out:
        out.print(f"{len(left_out)} files were left out:")
    for reason, names in _by_reason(left_out).items():
        out.print(f"  {', '.join(names)}: {reason}", soft_wrap=True)
    out.print(f"The checkpoint is in {folder}.", soft_wrap=True)


def _by_reason(reasons: dict[str, str]) -> dict[str, list[str]]:
    return {
        why: [x for x in reasons if reasons[x] == why] for why in dict.fromkeys(reasons.values())
    }
