"""The named sets of shapes. Their weights are those of Llama-3-70B and DeepSeek-V3."""

from typing import NamedTuple

from twofold.common.gemm.random_inputs import uneven_sizes


class Shape(NamedTuple):
    m: int
    n: int
    k: int
    gap: bool = False  # whether a small PyTorch kernel runs between the GEMMs, as in a model
    experts: int = 0  # if any, they share the m rows unevenly

    @property
    def sizes(self) -> list[int]:
        return uneven_sizes(self.experts, self.m) if self.experts else [self.m]

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k

    @property
    def nbytes(self) -> int:
        """Bytes moved, with FP8 in and bf16 out. An expert with no rows need not be read."""
        weights = sum(size > 0 for size in self.sizes)
        return (self.m + weights * self.n) * self.k + 2 * self.m * self.n

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}" + f"/{self.experts}" * (self.experts > 0)


_WEIGHTS = ((10240, 8192), (8192, 28672), (2112, 7168), (7168, 2048))
_PREFILL_WEIGHTS = (
    *((10240, 8192), (8192, 8192), (57344, 8192), (8192, 28672)),
    *((2112, 7168), (24576, 1536), (32768, 512), (7168, 16384), (4096, 7168), (7168, 2048)),
)
_EXPERTS = ((32, 4096, 7168), (32, 7168, 2048), (128, 1536, 2048), (128, 2048, 768))

SETS = {
    "square": [
        Shape(2048, 2048, 2048),
        Shape(4096, 4096, 4096),
        Shape(8192, 8192, 4096),
        Shape(8192, 8192, 8192),
    ],
    "prefill": [Shape(4096, *weight) for weight in _PREFILL_WEIGHTS],
    "mid": [Shape(m, *weight) for m in (256, 1024) for weight in _WEIGHTS],
    "decode": [Shape(m, *weight) for m in (1, 16, 64) for weight in _WEIGHTS],
    "decode-gap": [Shape(m, *weight, gap=True) for m in (1, 16, 64) for weight in _WEIGHTS],
    "moe": [
        Shape(rows * count, n, k, experts=count)
        for rows in (8, 128, 1024)
        for count, n, k in _EXPERTS
    ],
}
