"""Without a GPU, Triton kernels run in its interpreter, and tests marked `gpu` are skipped."""

import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def device():
    torch.manual_seed(0)
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


# The interpreter has no arithmetic in bfloat16.
@pytest.fixture(params=["float32", "float16", pytest.param("bfloat16", marks=pytest.mark.gpu)])
def dtype(request):
    return getattr(torch, request.param)


@pytest.fixture
def assert_near():
    """Compares with a reference in higher precision, row by row, to a few roundings of the result's type."""

    def check(actual, exact):
        limit = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}[actual.dtype]
        assert actual.shape == exact.shape
        errors = (actual.double() - exact.double()).norm(dim=-1) / exact.double().norm(dim=-1).clamp(min=1e-9)
        assert errors.max() < limit

    return check
