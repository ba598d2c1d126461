"""y = max(x, 0): the elementwise kernel, as `ReluFwdOp` calls it."""

import torch

from twofold.common.kernel.stream.mapping import Elementwise, MapTask
from twofold.common.kernel_base import Kernel
from twofold.common.memory import ALIGNMENT


class Relu(Kernel):
    recordable = True

    def __init__(self, N_total: int, dtype: torch.dtype, tune: bool = False) -> None:
        super().__init__(tune)
        self.N_total, self.dtype = N_total, dtype
        self._elementwise = Elementwise("relu", tune)

    def compile(self, arch: int) -> None:
        for aligned in (True, False):
            self._elementwise.compile(arch, MapTask(self.dtype, aligned))

    def __call__(self, x: torch.Tensor, y: torch.Tensor) -> None:
        """x and y are contiguous."""
        aligned = x.data_ptr() % ALIGNMENT == y.data_ptr() % ALIGNMENT == 0
        self._elementwise(MapTask(self.dtype, aligned), x, y)
