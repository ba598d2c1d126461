import pytest
import torch

from tests.support import BLOCK, ROW, WGRAD
from twofold.common.formats import Format
from twofold.common.gemm.problem import Variant
from twofold.hopper.kernel.dense_gemm import heuristic
from twofold.hopper.kernel.gemm import mainloops
from twofold.hopper.kernel.gemm.config import Config
from twofold.hopper.kernel.gemm.parts import Parts, fit

VARIANTS = [
    Variant(),
    Variant(interval=None),
    Variant(interval=64, d=Format(torch.float32), bias_dtype=torch.float32, **ROW),
    Variant(**WGRAD, d=Format(torch.float8_e4m3fn)),
]


@pytest.mark.parametrize("variant", VARIANTS)
def test_every_budget_fits_an_sm(variant):
    for traits in heuristic.configs(variant):
        ctas = traits.config.ctas_per_sm
        assert ctas * (traits.smem_bytes + 1024) <= 228 * 1024
        assert traits.output_chunks[1] >= 1
        if traits.moves_registers:
            registers = traits.consumers * traits.consumer_registers + traits.producer_registers
            assert ctas * 128 * registers <= 65536
            assert traits.producer_registers >= 24


@pytest.mark.parametrize(
    ("config", "fields", "mainloop"),
    [
        (Config((128, 256)), {"interval": None}, mainloops.DirectMainloop),
        (Config((128, 256)), {"interval": 8}, mainloops.IntervalMainloop),
        (Config((16, 96)), BLOCK, mainloops.ThinMainloop),
        (Config((128, 112)), WGRAD, mainloops.DoubleBufferedMainloop),
        (Config((128, 112), split_k=2), WGRAD, mainloops.PromotingMainloop),
        (Config((128, 256)), BLOCK, mainloops.AlternatingMainloop),
        (Config((256, 128)), WGRAD, mainloops.PromotingMainloop),
    ],
)
def test_a_kernel_gets_the_first_mainloop_that_suits_it(config, fields, mainloop):
    assert fit(config, Variant(**fields)).parts.mainloop is mainloop


def test_a_mainloop_that_is_named_must_suit():
    parts = Parts(mainloop=mainloops.DirectMainloop)
    with pytest.raises(ValueError, match="DirectMainloop cannot serve"):
        fit(Config((128, 128)), Variant(**BLOCK), parts)


def test_an_interval_longer_than_the_ring_cannot_hang():
    traits = fit(Config((128, 256)), Variant(interval=64))
    assert len(traits.acc.mma_tiles) == 1


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"tile": (100, 128)}, r"tile \(100, 128\) is not allowed: its M must be one of"),
        ({"tile": (128, 264)}, "a multiple of 16 from 32 to 256"),
        ({"tile": (256, 256)}, "registers"),
        ({"tile": (128, 128), "cluster": (3, 1)}, r"cluster \(3, 1\) is not allowed: choose"),
        ({"tile": (64, 64), "cluster": (2, 2), "split_k": 4}, "1 to 8 CTAs"),
    ],
)
def test_an_impossible_config_says_what_is_allowed(fields, words):
    with pytest.raises(ValueError, match=words):
        fit(Config(**fields), Variant())
