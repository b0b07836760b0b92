"""Without a GPU, Triton kernels run in its interpreter, and tests marked `gpu` are skipped."""

import gc
import os

import pytest
import torch
from hypothesis import HealthCheck, settings

# They start first, so that no core is left alone with one of them at the end.
LONGEST_FILES = [
    "test_parallel_models",
    "test_local_serve",
    "test_parallel_workers",
    "test_local_install",
    "test_api_served",
    "test_api_models",
    "test_vision_models",
    "test_vision_served",
    "test_faults",
    "test_feature_sets",
    "test_speculation",
    "test_fleet_served",
    "test_expert_parallel",
    "test_bench_command",
    "test_options_served",
    "test_router_recovery",
]

# Neither chance nor the machine's speed decides a test.
settings.register_profile(
    "steady", deadline=None, derandomize=True, suppress_health_check=[HealthCheck.too_slow]
)
settings.load_profile("steady")

if "PYTEST_XDIST_WORKER" in os.environ:  # the other cores are busy, and threads that wait for each other spin
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_collection_modifyitems(items):
    place = {name: at for at, name in enumerate(LONGEST_FILES)}
    items.sort(key=lambda item: place.get(item.path.stem, len(place)))


def pytest_collection_finish():
    """A full collection of all that is imported would stop the threads of a test for most of a second."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()  # or Triton reports leaks at exit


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
