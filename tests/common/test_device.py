import pytest

from tests.support import python


@pytest.mark.L1
def test_the_driver_can_be_asked_before_any_tensor_is_made():
    ask = "from twofold.common.device import resident_clusters as r; print(r(0, 2, 200 << 10))"
    process = python("-c", ask)
    assert process.returncode == 0, process.stderr
    assert int(process.stdout) > 0
