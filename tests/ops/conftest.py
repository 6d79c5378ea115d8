import pytest
import torch

from lm_modules.ops import cpu


@pytest.fixture
def four_threads():
    """Their ranges of tasks end in the middle of a sequence."""
    torch.manual_seed(0)
    threads = torch.get_num_threads()
    torch.set_num_threads(4)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def slow_mkl(monkeypatch):
    """Take the paths for AMD processors with AVX-512, on any processor."""
    monkeypatch.setattr(cpu, "has_mkl_on_amd", lambda: True)
    monkeypatch.setattr(cpu, "mkl_is_slow", lambda: True)
