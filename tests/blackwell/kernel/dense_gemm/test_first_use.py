"""The first-use check, with PyTorch on the CPU standing in for the kernel."""

import itertools
import warnings
from functools import partial
from types import SimpleNamespace

import pytest
import torch

from twofold.blackwell.kernel.dense_gemm import first_use
from twofold.blackwell.kernel.dense_gemm.config import Config, KernelTraits
from twofold.blackwell.kernel.dense_gemm.launch import Plan
from twofold.common import reference
from twofold.common.dtypes import E4M3, E5M2
from twofold.common.formats import Format
from twofold.common.gemm import case as cases
from twofold.common.gemm import random_inputs as inputs
from twofold.common.gemm.problem import Problem, Variant
from twofold.common.kernel.quantize import GRANULARITIES
from twofold.ops.gemm.dense import Arguments, describe

pytestmark = pytest.mark.filterwarnings("ignore:twofold's Blackwell")
PROBLEM, PLAN = Problem.packed(8, 16, 16, 1, Variant()), Plan(Config((128, 64)))


@pytest.fixture
def card(monkeypatch, empty_cache):
    """Records the problems that are launched."""
    card = SimpleNamespace(launched=[], faulty=False, capturing=False)

    def launch(problem, operands, extras=None):
        card.launched.append(problem)
        if operands is not None:
            a, b, d, *scales = operands[:5]
            d.copy_(reference.saturate(reference.exact_product(a, b.mT, *scales), d.dtype))
            d[-1, -1, -1] += 8 * card.faulty

    for name in ("bind", "launcher"):
        monkeypatch.setattr(first_use, name, lambda problem, *_: partial(launch, problem))
    monkeypatch.setattr(first_use, "_verdicts", {})
    monkeypatch.setattr(cases, "generator", partial(inputs.generator, device="cpu"))
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda device: "a B200")
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: card.capturing)
    return card


def use():
    """As a new process would."""
    first_use._verdicts.clear()
    return first_use.checked_launcher(PROBLEM, PLAN, 0)


def test_a_kernel_is_checked_once(card):
    for _ in range(2):
        use()(None)
    assert [problem == PROBLEM for problem in card.launched] == [False, True, True]


def test_a_mismatch_raises_and_is_remembered(card):
    card.faulty = True
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"on a B200.*1 of \d+ elements.*Please report"):
            use()
    assert len(card.launched) == 1


def test_the_check_waits_for_a_capture_to_end(card):
    card.capturing = card.faulty = True
    launch = use()
    launch(None)
    card.capturing = False
    with pytest.raises(RuntimeError, match="wrong result"):
        launch(None)
    assert [problem == PROBLEM for problem in card.launched] == [True, False]


def test_it_warns_once(card):
    first_use._warn.cache_clear()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        use(), use()
    assert ["never been run" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    ("of_a", "of_b"), [*itertools.product(["row", "1x128"], GRANULARITIES), ("mx", "mx")]
)
def test_a_sample_is_a_call_that_needs_its_variant(card, of_a, of_b):
    formats = Format(E5M2, of_a), Format(E4M3, of_b), Format(E4M3)
    variant = Variant(*formats, bias_dtype=torch.float16, accumulate=True)
    case = first_use.sample_for(KernelTraits(Config((128, 128)), variant))
    x, _ = case.tensors(inputs.small_integers)
    options = {"bias": x.bias, "scale_result": x.scale_result, "out": x.d, "accumulate": True}
    assert describe(Arguments(x.a, x.b.mT, x.scale_a, x.scale_b, **options)).problem == case.problem
