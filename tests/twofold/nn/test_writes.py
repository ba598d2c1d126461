import pytest
import torch

from tests.support import CUDA
from twofold.nn.writes import is_unwritten, watch


@pytest.mark.parametrize("device", ["cpu", pytest.param(CUDA, marks=pytest.mark.L1)])
@pytest.mark.parametrize("inference", [False, True])
@pytest.mark.parametrize(
    "write", [lambda x: x.mul_(2), lambda x: x.data[1:].fill_(2), lambda x: x.detach().copy_(2 * x)]
)
def test_every_write_is_seen_and_moves_nothing(device, inference, write):
    with torch.inference_mode(inference):
        x = torch.ones(4, device=device)
        address = x.data_ptr()
        watch(x)
        assert (x + 1).sum() == 8
        assert is_unwritten(x)
        write(x)
    assert not is_unwritten(x)
    assert (x.data_ptr(), x[1].item()) == (address, 2)


@pytest.mark.L1
def test_the_allocator_still_hears_of_another_stream():
    x, stream = torch.ones(1 << 20, device=CUDA), torch.cuda.Stream()
    address = x.data_ptr()
    watch(x)
    with torch.cuda.stream(stream):
        torch.cuda._sleep(10**8)
    x.record_stream(stream)
    del x
    assert torch.empty(1 << 20, device=CUDA).data_ptr() != address
    stream.synchronize()
