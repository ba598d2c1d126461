import pytest
import torch

from tests.twofold.training.test_linear import data_for, layer_of


@pytest.mark.parametrize("write", [lambda x: x.data.mul_(3), lambda x: x.data[2].zero_()])
def test_the_second_layer_sees_a_write_that_autograd_does_not(device, write):
    first, second = (layer_of(384, 256, "block", device) for _ in range(2))
    x = data_for(first, 9)[0] * 1
    first(x)
    write(x)
    assert torch.equal(second(x), second(x.detach()))
