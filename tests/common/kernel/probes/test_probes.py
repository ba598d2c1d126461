import pytest

from tests.support import clean_sass
from twofold.common.kernel.probes import arithmetic, clock, memory
from twofold.common.kernel.probes.base import Probe
from twofold.hopper.kernel.mma_probe import Wgmma

# Each probe, an instruction, and how many of those the compiler must have kept.
EXPECTED = [
    (Probe(), "EXIT", 1),
    (clock.Spin(), "SR_CLOCKLO", 2),
    (clock.ReadClocks(), "SR_CLOCKLO", 1),
    (clock.Gate(), "STRONG.SYS", 1),
    (memory.Stream(2, True, width=2), "LDG.E.64", 8),
    (memory.Stream(1, False), "LDG.E.128", 4),
    (memory.Stream(1, False, scattered=True), "LDG.E.128", 4),
    (memory.Stream(0, True), "STG.E.128", 4),
    (memory.ReadL2(2**19), "LDG.E.128.STRONG.GPU", 8),
    (memory.ChaseGlobal("cg", 32), "LDG.E.STRONG.GPU", 8),
    (memory.ChaseShared(58112), "LDS", 8),
    (memory.AddGlobal(1), "ADD.F32", 1),
    (memory.AddShared(), "ATOMS", 1),
    (memory.GridBarrier(), "BAR.SYNC", 2),
    (arithmetic.Fma(double=False), "FFMA", 256),
    (arithmetic.Fma(double=True), "DFMA", 256),
    (arithmetic.DependentFma(threads=128, smem_bytes=48 << 10), "LDS", 16),
    *((Wgmma(kind), "HGMMA", 8) for kind in ("fp16", "bf16", "tf32")),
    (Wgmma("int8"), "IGMMA", 8),
    (Wgmma("fp8_e4m3"), "QGMMA", 8),
]


@pytest.mark.L0
@pytest.mark.parametrize(
    ("probe", "instruction", "least"),
    EXPECTED,
    ids=[f"{type(probe).__name__}-{instruction}" for probe, instruction, _ in EXPECTED],
)
def test_the_work_survives_the_compiler(probe, instruction, least):
    assert clean_sass(probe).count(instruction) >= least


PORTABLE = [case for case in EXPECTED if not isinstance(case[0], Wgmma)]


@pytest.mark.L0
@pytest.mark.parametrize(
    ("probe", "instruction", "least"),
    PORTABLE,
    ids=[f"{type(probe).__name__}-{instruction}" for probe, instruction, _ in PORTABLE],
)
def test_it_survives_for_blackwell_too(probe, instruction, least):
    assert clean_sass(probe, 100).count(instruction) >= least
