import math

import pytest
import torch

from twofold.kernelbench import checks, entry, level1, runner
from twofold.kernelbench.checks import WrongError, check, without_tf32
from twofold.kernelbench.entry import DTYPES, Case
from twofold.kernelbench.table import TABLE, named
from twofold.kernelbench.weights import randomise

every_entry = pytest.mark.parametrize("problem", TABLE, ids=lambda problem: problem.name)


@pytest.fixture
def small_slices(monkeypatch):
    for module in (checks, entry, level1):
        monkeypatch.setattr(module, "SLICE", 30_000)


@every_entry
@torch.no_grad()
def test_the_slices_make_up_the_float64_reference(problem, small_slices):
    case = Case(problem, full=False, device="cpu")
    randomise(reference := case.model(), 0)
    inputs = case.draw(0, strict=True)
    pieced = torch.full(case.output_shape, math.nan, dtype=torch.float64)
    parts = list(case.exact(reference, inputs))
    for index, part in parts:
        pieced[index] = part
    whole = reference.double()(*(x.double() if torch.is_tensor(x) else x for x in inputs))
    torch.testing.assert_close(pieced, whole, rtol=1e-10, atol=1e-9)
    assert len(parts) > 1 or problem.cut == ""


def changed(problem, change):
    class Changed(problem.reference):
        def forward(self, x):
            return change(super().forward(x), strict=bool(x.min() < 0))

    return Changed


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("share", [0.97, 1.03])
def test_the_bounds_are_where_they_should_be(small_slices, strict, share):
    def nudge(y, strict, wanted=strict):
        if strict == wanted:
            y[2, 50, 7, 9] += (
                share * 1e-4 * (y[2, 50, 7, 9].abs() + (y.square().mean().sqrt() if strict else 1))
            )
        return y

    case = Case(problem := named("level1/33_BatchNorm"), full=False, device="cpu")
    if share < 1:
        assert 0.9e-4 < check(case, changed(problem, nudge), [0]) < 1e-3
    else:
        words = "the strict check" if strict else "KernelBench's check"
        with pytest.raises(WrongError, match=rf"{words}.* at \(2, 50, 7, 9\)"):
            check(case, changed(problem, nudge), [0])


def test_a_nan_in_a_late_slice_fails(small_slices):
    def spoil(y, strict):
        y[30, 5] = math.nan
        return y

    case = Case(problem := named("level1/19_ReLU"), full=False, device="cpu")
    with pytest.raises(WrongError, match=r"at \(30, 5\): got nan"):
        check(case, changed(problem, spoil), [0])


def test_tf32_is_off_for_the_reference_alone():
    matmul = torch.backends.cuda.matmul
    with without_tf32():
        matmul.fp32_precision = "tf32"
        with without_tf32():
            assert (matmul.allow_tf32, matmul.fp32_precision) == (False, "ieee")
        assert matmul.allow_tf32


@pytest.mark.L1
@every_entry
@pytest.mark.parametrize("dtype", DTYPES)
def test_our_solution_passes(problem, dtype):
    assert runner.run(Case(problem, False, DTYPES[dtype]), capture=False).failure is None


@pytest.mark.L1
@torch.no_grad()
def test_our_batch_norm_keeps_running_statistics():
    case = Case(named("level1/33_BatchNorm"), full=False)
    reference, ours = case.model(), case.model(case.solution)
    for model in (reference, ours):
        model(*case.draw(0, strict=True))
    torch.testing.assert_close(ours.model.bn.running_mean, reference.bn.running_mean)
    torch.testing.assert_close(ours.model.bn.running_var, reference.bn.running_var)
