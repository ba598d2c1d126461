import contextlib
import os
import tempfile
from pathlib import Path

import pytest
import torch

from tests.emulation import emulated_kernels
from tests.fake_gpu import FakeGpu
from twofold.common.jit import cache


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    folder = tmp_path / "cache"
    monkeypatch.setenv("TWOFOLD_CACHE_DIR", str(folder))
    return folder


@pytest.fixture
def closed_cache(monkeypatch):
    """A context in which the cache holds x.o, and the path that is named cannot be read.

    Root can read anything, so it acts as an ordinary user inside.
    """

    @contextlib.contextmanager
    def closing(name):
        with tempfile.TemporaryDirectory() as parent:  # pytest's own folders are private
            os.chmod(parent, 0o755)
            monkeypatch.setenv("TWOFOLD_CACHE_DIR", f"{parent}/cache")
            umask, user = os.umask(0o022), os.geteuid()
            cache.fetch("x.o", lambda reason: b"code")
            os.umask(umask)
            if name:
                Path(parent, "cache", name).chmod(0)
            os.seteuid(user or 65534)
            try:
                yield
            finally:
                os.seteuid(user)

    return closing


@pytest.fixture
def no_gpu():
    if torch.cuda.is_available():
        pytest.skip("needs a machine with no GPU")


@pytest.fixture
def fake_gpu(monkeypatch):
    gpu = FakeGpu(monkeypatch)
    yield gpu
    gpu.forget()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.L1)])
def place(request):
    """Runs a test twice: on the CPU with the kernels emulated, and on the GPU."""
    with emulated_kernels() if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@pytest.fixture
def device(place):
    """As `place`, and seeded."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # With tensors this small, more would only wait for each other.
    torch.manual_seed(0)
    yield place
    torch.set_num_threads(threads)
