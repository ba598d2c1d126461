import pytest

from tests.twofold.nn.emulation import emulated_kernels


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.L1)])
def place(request):
    """A device to run converted models on. On the CPU, the kernels are emulated."""
    if request.param == "cpu":
        with emulated_kernels():
            yield "cpu"
    else:
        yield "cuda"
