"""What the entry points of the Hopper GEMMs share."""

from twofold.common.device import HOPPER
from twofold.common.gemm.testing.runner import GemmRunner
from twofold.hopper.kernel.gemm.launch import bind

_RUNNER = GemmRunner(HOPPER, bind)
card_at_hand, try_plan, report = _RUNNER.card_at_hand, _RUNNER.try_plan, _RUNNER.report
