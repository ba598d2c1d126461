"""What the DSL decides for us, read back from the PTX."""

import re

import pytest

from tests.support import label
from twofold.blackwell.kernel.dense_gemm.config import Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.driver import Tcgen05Gemm
from twofold.blackwell.kernel.dense_gemm.loader import OperandLayout
from twofold.common.dtypes import E5M2
from twofold.common.formats import Format
from twofold.common.gemm.problem import Variant
from twofold.common.program import trace

pytestmark = [pytest.mark.needs_blackwell, pytest.mark.L0]

A_E5M2, B_E5M2 = Variant(a=Format(E5M2, "row")), Variant(b=Format(E5M2, "tensor"))
TRAITS = [
    KernelTraits.fit(Config((128, 64)), B_E5M2),
    KernelTraits.fit(Config((256, 64), (4, 2)), A_E5M2),
    KernelTraits.fit(Config((128, 256), (1, 2)), B_E5M2.with_recipe("mx")),
    KernelTraits.fit(Config((256, 128), (2, 1)), A_E5M2.with_recipe("mx")),
]


@pytest.fixture(scope="module", params=TRAITS, ids=lambda traits: label(traits.config))
def compiled(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("ptx")
    trace(Tcgen05Gemm(request.param), 100, f"--dump-dir {folder} --keep-ptx")
    return request.param, next(folder.glob("*.ptx")).read_text()


def test_mma_descriptors_have_the_shape_and_types(compiled):
    traits, ptx = compiled
    (m, n), variant = traits.config.tile, traits.variant
    wanted = (variant.a.dtype == E5M2) << 7 | (variant.b.dtype == E5M2) << 10
    wanted |= n // 8 << 17 | m // 16 << 24
    wanted |= 1 << 23 if variant.mx else 1 << 4  # E8M0 scales, or else fp32 sums
    registers = re.findall(r"tcgen05\.mma\S+\s+\[\S+, \S+, \S+, (%r\d+),", ptx)
    # With MX, the run's number is or-ed in.
    found = [re.search(rf"(?:mov|or)\.b32\s+{each},.* (\d+);", ptx)[1] for each in registers]
    assert found == [str(wanted)] * 4


def test_loads_signal_the_barriers_that_wait_for_them(compiled):
    traits, ptx = compiled
    loads = re.findall(r"cp\.async\.bulk\.tensor\S+complete_tx\S+", ptx)
    found = [("multicast" in load, "cta_group::2" in load) for load in loads]
    assert found == [
        (operand.sharers > 1, traits.config.mma_ctas == 2) for operand in OperandLayout.all(traits)
    ]


def test_tensor_memory_is_claimed_and_freed_between_fenced_barriers(compiled):
    traits, ptx = compiled
    assert set(re.findall(r"cta_group::(\d)", ptx)) == {str(traits.config.mma_ctas)}
    steps = re.findall(r"(?:tcgen05\.(?:fence::)?|barrier\.cluster\.|bar\.(?=sync))([a-z]+)", ptx)
    barrier = "arrive wait" if traits.config.tiling.ctas > 1 else "sync"
    meet, order = f"before {barrier} after", " ".join(steps)
    assert order.startswith(f"{meet} alloc {meet}")
    assert order.endswith(f"{meet} relinquish dealloc")
