from dataclasses import replace
from functools import partial

import pytest
import torch

from tests.support import BLOCK, MX, ROW, WGRAD
from twofold.common.gemm import case as cases
from twofold.common.gemm.problem import GemmType, Problem, Variant, variant_of
from twofold.common.gemm.random_inputs import gaussian, generator
from twofold.ops.gemm import dense, grouped


@pytest.fixture(autouse=True)
def on_the_cpu(monkeypatch):
    monkeypatch.setattr(cases, "generator", partial(generator, device="cpu"))


@pytest.mark.parametrize("scales", [{}, ROW, BLOCK, WGRAD, MX])
@pytest.mark.parametrize("shared", [False, True])
def test_a_case_to_tune_on_describes_its_own_tensors(scales, shared):
    p = Problem.packed(130, 272, 400, 3, Variant(**scales))
    case = cases.Case.like(replace(p, b=p.b._replace(batch=0)) if shared else p)
    (a, b, d, scale_a, scale_b, *_), _ = case.tensors(gaussian)
    found = dense.describe(dense.Arguments(a, b.mT, scale_a, scale_b, out=d)).problem
    assert len(b) == (1 if shared else 3)
    assert found == case.problem or (found.m, found.batches) == (390, 1)  # Batches became rows.
    assert found.variant == p.variant


@pytest.mark.parametrize("offsets", [False, True])
def test_groups_to_tune_on(offsets):
    p = Problem.packed(
        130, 272, 400, 1 if offsets else 5, Variant(**BLOCK, gemm_type=GemmType.M_GROUPED)
    )
    case = cases.Case.like(replace(p, groups=5, offsets=offsets))
    (a, b, _, scale_a, scale_b, _, _, rows), _ = case.tensors(gaussian)
    args = dense.Arguments(a[0] if offsets else a, b.mT, scale_a, scale_b, offs=rows)
    assert grouped.describe(args).problem == case.problem


def test_wide_operands_to_tune_on_have_no_scales():
    case = cases.Case.like(Problem.packed(8, 16, 32, 1, variant_of(torch.float32, 32, False, True)))
    assert case.tensors(gaussian)[0][3:5] == (1.0, 1.0)
