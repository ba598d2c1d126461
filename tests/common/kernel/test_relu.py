import pytest
import torch

from tests.support import clean_sass, label, randn
from twofold.common.dtypes import FLOATS
from twofold.common.kernel.stream.mapping import Elementwise, MapTask
from twofold.ops import ReluFwdOp

pytestmark = [pytest.mark.parametrize("dtype", FLOATS, ids=label), pytest.mark.either_gpu]


@pytest.mark.L0
@pytest.mark.parametrize("arch", [90, 100])
def test_moves_sixteen_bytes_at_a_time(arch, dtype):
    assert "LDG.E.128" in clean_sass(Elementwise("relu").program(MapTask(dtype, True)), arch)


@pytest.mark.L1
@pytest.mark.parametrize("count", [0, 1, 8, 128, 100_003])
@pytest.mark.parametrize("start", [0, 1])
def test_equals_torch(start, count, dtype):
    x = randn(start + count, dtype=dtype)[start:]
    x[2::50], x[3::50] = torch.nan, -torch.inf
    result = ReluFwdOp(count, dtype)(x)
    torch.testing.assert_close(result, torch.relu(x), rtol=0, atol=0, equal_nan=True)
