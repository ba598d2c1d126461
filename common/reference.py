"""The float64 reference, and the ways in which a result is held against it."""

from collections.abc import Sequence

import torch

from twofold.common.dtypes import FP8
from twofold.common.formats import SCALE_BLOCK, Granularity
from twofold.common.gemm.scales import spread


def exact_product(
    a: torch.Tensor,
    b: torch.Tensor,
    scale_a: torch.Tensor | float = 1.0,
    scale_b: torch.Tensor | float = 1.0,
    sizes: Sequence[int] | None = None,
) -> torch.Tensor:
    """(scale_a * a) @ (scale_b * b) in float64, for a (..., M, K) and b (..., K, N).

    With `sizes`, a is (M, K), and each run of that many rows has its own matrix of b (G, K, N).
    """

    def scaled(x: torch.Tensor, scale: torch.Tensor | float) -> torch.Tensor:
        if isinstance(scale, torch.Tensor):
            return x.double() * spread(scale.double(), x.shape)
        return x.double() * scale

    def of(group: int, scale: torch.Tensor | float) -> torch.Tensor | float:
        if isinstance(scale, torch.Tensor) and scale.dim() == 3:
            return scale[group % len(scale)]
        return scale

    if sizes is not None:
        parts = enumerate(torch.split(scaled(a, scale_a), list(sizes)))
        return torch.cat([exact_product(rows, b[i], 1.0, of(i, scale_b)) for i, rows in parts])
    return torch.einsum("...mk,...kn->...mn", scaled(a, scale_a), scaled(b, scale_b))


def amax(x: torch.Tensor, granularity: str) -> torch.Tensor:
    """The largest magnitude among the elements that share each fp32 scale."""
    if granularity in (Granularity.TENSOR, Granularity.ROW):
        return x.abs().amax(-1, keepdim=True) if granularity == Granularity.ROW else x.abs().amax()
    padded = torch.nn.functional.pad(x, (0, -x.shape[-1] % SCALE_BLOCK))
    blocks = padded.unflatten(-1, (-1, SCALE_BLOCK)).abs().amax(-1)
    return amax(blocks.mT, Granularity.ROW_BLOCK).mT if granularity == Granularity.BLOCK else blocks


def saturate(x: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Casts as the kernels do: FP8 clamps to its largest value, other types overflow."""
    if dtype in FP8:
        x = x.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return x.float().to(dtype)


def relative_error(result: torch.Tensor, exact: torch.Tensor) -> float:
    """||result - exact|| / ||exact||."""
    return float((result.double() - exact).norm() / exact.norm())


def assert_close(result: torch.Tensor, expected: torch.Tensor, atol: float, rtol: float) -> None:
    """Raises an AssertionError that says where the two differ. A NaN never matches."""
    result, expected = result.float(), expected.float()
    wrong = ~torch.isclose(result, expected, rtol=rtol, atol=atol)
    if count := int(wrong.sum()):
        first = wrong.flatten().byte().argmax()
        place = tuple(int(i) for i in torch.unravel_index(first, wrong.shape))
        raise AssertionError(
            f"{count} of {wrong.numel()} elements differ by more than atol={atol}, rtol={rtol}; "
            f"the first at {place}: got {result[place].item()}, expected {expected[place].item()}"
        )
