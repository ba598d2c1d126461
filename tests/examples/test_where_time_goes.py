import pytest

from examples.where_time_goes import investigate
from twofold.hopper.kernel.gemm.driver import PHASES


@pytest.mark.L1
def test_every_phase_is_reported(capsys):
    investigate(512, 1024, 1024)
    output = capsys.readouterr().out
    assert all(phase in output for phase in PHASES)
