"""What probes share: one signature, and one way to launch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import torch
from cuda.bindings.driver import CUstream
from cutlass import Int32, Int64, cute

from twofold.common.device import card_of, current_stream
from twofold.common.dsl.utils import global_pointer
from twofold.common.program import Program, load


@dataclass(frozen=True, kw_only=True)
class Probe(Program):
    """A subclass's kernel takes two addresses and a count, and says what they mean."""

    threads: int = 256
    smem_bytes: int | None = None  # by default, what the kernel allocates
    cooperative: ClassVar[bool] = False

    @cute.jit
    def __call__(self, x: Int64, y: Int64, count: Int64, ctas: Int32, stream: CUstream) -> None:
        self.kernel(x, y, count).launch(
            grid=(ctas, 1, 1),
            block=(self.threads, 1, 1),
            smem=self.smem_bytes,
            cooperative=self.cooperative,
            stream=stream,
        )

    @cute.kernel
    def kernel(self, x: Int64, y: Int64, count: Int64) -> None:
        """Does nothing, and so measures a launch."""

    def launcher(
        self, x: torch.Tensor, y: torch.Tensor, count: int = 0, ctas: int = 1
    ) -> Callable[..., None]:
        """A function that launches on the current device, with `count` or the one it is given."""
        device = torch.cuda.current_device()
        launch = load(self, card_of(device).arch)

        def call(count: int = count) -> None:
            launch(x.data_ptr(), y.data_ptr(), count, ctas, current_stream(device))

        return call

    def thread(self) -> Int64:
        """This thread's number in the grid."""
        return Int64(cute.arch.block_idx()[0]) * self.threads + cute.arch.thread_idx()[0]


def at(address: Int64, dtype: torch.dtype, index: Int64 = 0, width: int = 1) -> cute.Tensor:
    """The `index`th aligned vector of `width` elements."""
    size = width * dtype.itemsize
    return cute.make_tensor(global_pointer(dtype, address + index * size, size), width)
