from dataclasses import replace

import pytest

from tests.support import BLOCK, MX
from twofold.blackwell.kernel.dense_gemm import heuristic
from twofold.common.device import CARDS
from twofold.common.gemm.problem import Problem, Variant

BLOCKS = Variant(**BLOCK)


def tile_for(m, variant, **changes):
    problem = replace(Problem.packed(m, 4096, 4096, 1, variant), **changes)
    return heuristic.choose(problem, CARDS["B200"]).config.tile


@pytest.mark.parametrize(
    ("variant", "few", "many"),
    [
        (Variant(), (128, 64), (256, 256)),
        (BLOCKS, (128, 64), (256, 128)),
        (Variant(**MX), (128, 128), (256, 256)),
    ],
)
def test_few_rows_get_narrow_tiles_and_many_get_pairs(variant, few, many):
    assert (tile_for(16, variant), tile_for(8192, variant)) == (few, many)


def test_one_kernel_serves_every_m_if_it_is_batch_invariant():
    assert len({tile_for(m, Variant(), batch_invariant=True) for m in (1, 129, 10**5)}) == 1
    problem = replace(Problem.packed(1, 64, 64, 1, Variant()), batch_invariant=True)
    assert heuristic.contenders(problem) == []
