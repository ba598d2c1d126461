import pytest
import torch


@pytest.fixture(autouse=True)
def _one_thread(monkeypatch):
    """On a busy machine, torch's threads make these many small calls three times slower."""
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
