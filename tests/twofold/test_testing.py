from dataclasses import dataclass

import cutlass
import pytest
import torch
from cutlass import Constexpr, Float32, Int32, Int64, cute

from twofold.common.dsl.utils import global_pointer
from twofold.common.program import Program
from twofold.testing import assert_compiles_cleanly

pytestmark = pytest.mark.L0


@dataclass(frozen=True)
class Pick(Program):
    """Registers have no run-time index, so with one they move to local memory."""

    at_run_time: Constexpr[bool]

    def arguments(self):
        return Int64(0), Int32(0)

    @cute.jit
    def __call__(self, address: Int64, index: Int32):
        self.kernel(address, index).launch(grid=(1, 1, 1), block=(1, 1, 1))

    @cute.kernel
    def kernel(self, address: Int64, index: Int32):
        mX = cute.make_tensor(global_pointer(torch.float32, address), 256)
        held = cute.make_rmem_tensor(256, Float32)
        held.store(mX.load() * 2.0)
        mX[0] = held[index if cutlass.const_expr(self.at_run_time) else 7]


def test_a_clean_kernel_gives_its_sass():
    assert "STG" in assert_compiles_cleanly(Pick(False), instructions=["LDG"])


def test_each_fault_is_named():
    with pytest.raises(AssertionError, match=r"has no QGMMA.*bytes a thread in local memory"):
        assert_compiles_cleanly(Pick(True), instructions=["QGMMA"])
