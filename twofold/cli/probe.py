"""`twofold probe`."""

import json as json_format
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from twofold.cli.console import out, refusals, table
from twofold.cli.files import require_savable, save
from twofold.measure import peaks, probe_device


def probe(
    quick: Annotated[bool, typer.Option("--quick", help="Time each probe more briefly.")] = False,
    json: Annotated[Path | None, typer.Option(help="Save the dossier here.")] = None,
) -> None:
    """Measure what the card can really do, beside its datasheet."""
    with refusals():
        require_savable("--json", json)
        dossier = probe_device(quick)
        show(dossier)
        if json:
            save(json, f"{json_format.dumps(dossier, indent=2)}\n".encode())


def show(dossier: Mapping[str, Any]) -> None:
    out.print("{name} ({sm_arch})".format(**dossier["device"]))
    figures = table("probe", "measured", "unit", "datasheet", "share")
    sheet = _datasheet(dossier["device"]["name"])
    for name, entry in dossier.items():
        if name in ("device", "format_version"):
            continue
        for path, value in _leaves(name, entry["value"]):
            cells = [value if isinstance(value, str) else f"{value:.4g}", entry["unit"]]
            if (rate := sheet.get(path, sheet.get(name))) and not isinstance(value, str):
                cells += [f"{rate:.4g}", f"{value / rate:.0%}"]
            figures.add_row(path, *cells)
    out.print(figures)


def _leaves(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(f"{path} {key}", inner)
    else:
        yield path, value


def _datasheet(card: str) -> dict[str, float]:
    if (rates := peaks(card)) is None:
        return {}
    mma = {"fp16": rates.fp16, "bf16": rates.fp16, "tf32": rates.tf32}
    mma |= {"fp8_e4m3": rates.fp8, "int8": rates.fp8}
    of_mma = {f"mma {kind}": rate for kind, rate in mma.items()}
    return {"hbm_bw": 1000 * rates.hbm, "fma_f32": rates.fp32, **of_mma}
