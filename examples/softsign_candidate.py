"""A candidate for `twofold score`: softsign in one pass, where eager PyTorch makes three.

twofold score examples/softsign_candidate.py --task level1/30_Softsign
"""

from dataclasses import dataclass
from typing import Any

import torch
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.device import card_of
from twofold.common.dtypes import DSL_TYPE
from twofold.common.program import Program, load

THREADS = 256
VECTOR_BYTES = 16


@dataclass(frozen=True)
class Softsign(Program):
    """x and y are matrices whose rows are one vector each. A thread takes a row."""

    dtype: Constexpr[torch.dtype]

    def arguments(self) -> tuple[Any, ...]:
        rows, width = cute.sym_int64(), VECTOR_BYTES // self.dtype.itemsize
        x, y = (
            cute.runtime.make_fake_tensor(
                DSL_TYPE[self.dtype], (rows, width), (width, 1), assumed_align=VECTOR_BYTES
            )
            for _ in range(2)
        )
        return x, y, cute.runtime.make_fake_stream(use_tvm_ffi_env_stream=True)

    @cute.jit
    def __call__(self, mX: cute.Tensor, mY: cute.Tensor, stream: CUstream) -> None:
        ctas = Int32((mX.shape[0] + THREADS - 1) // THREADS)
        self.kernel(mX, mY).launch(grid=(ctas, 1, 1), block=(THREADS, 1, 1), stream=stream)

    @cute.kernel
    def kernel(self, mX: cute.Tensor, mY: cute.Tensor) -> None:
        row = Int64(cute.arch.block_idx()[0]) * THREADS + cute.arch.thread_idx()[0]
        if row < mX.shape[0]:
            x = mX[row, None].load().to(Float32)
            y = x / (1 + cute.where(x < 0, -x, x))
            mY[row, None].store(y.to(mY.element_type))


class ModelNew(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        y, width = torch.empty_like(x), VECTOR_BYTES // x.itemsize
        launch = load(Softsign(x.dtype), card_of(x.get_device()).arch)
        launch(x.view(-1, width), y.view(-1, width))
        return y
