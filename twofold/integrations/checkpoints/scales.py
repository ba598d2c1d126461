"""Changes to the shape of a weight's scale that keep its meaning."""

import torch

from twofold.common.formats import SCALE_BLOCK
from twofold.common.gemm.scales import spread


def by_row(scale: torch.Tensor, shape: tuple[int, ...]) -> torch.Tensor:
    """The scale of a weight of this shape, with a row for each of the weight's rows."""
    rows = *shape[:-1], scale.shape[-1]
    return spread(scale, rows).expand(rows)


def merged(scale: torch.Tensor, run: int, dim: int = -2) -> torch.Tensor | None:
    """One scale for each `run` neighbours along `dim`, or None if some neighbours differ."""
    size = scale.shape[dim]
    firsts = scale.index_select(dim, torch.arange(0, size, run, device=scale.device))
    again = firsts.repeat_interleave(run, dim).narrow(dim, 0, size)
    return firsts if torch.equal(again, scale) else None


def coarsest(rows: torch.Tensor, recipe: str) -> torch.Tensor:
    """Undoes `by_row` where the rows share their scales as the recipe has them."""
    found = merged(rows, {"tensor": rows.shape[-2], "row": 1, "block": SCALE_BLOCK}[recipe])
    return rows.contiguous() if found is None else found
