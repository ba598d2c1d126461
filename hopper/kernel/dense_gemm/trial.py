"""What the entry points of the Hopper GEMMs share."""

from twofold.common.device import HOPPER
from twofold.common.gemm.testing.runner import Rig
from twofold.hopper.kernel.gemm.launch import bind

_RIG = Rig(HOPPER, bind)
card_at_hand, try_plan, report = _RIG.card_at_hand, _RIG.try_plan, _RIG.report
