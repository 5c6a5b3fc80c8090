import importlib.util
import os

import kit
import pytest
from hypothesis import HealthCheck, settings

import trtamp  # noqa: F401 (before ONNX Runtime starts)

settings.register_profile(
    "quick", derandomize=True, database=None, deadline=None, max_examples=40, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")


def pytest_configure(config):
    config.addinivalue_line("markers", "rtx: builds an engine with TensorRT-RTX")
    config.addinivalue_line("markers", "gpu: needs an NVIDIA GPU")


def pytest_runtest_setup(item):
    if item.get_closest_marker("rtx") and not importlib.util.find_spec("tensorrt_rtx"):
        pytest.skip("TensorRT-RTX has no package for this platform")
    if item.get_closest_marker("gpu") and not os.path.exists("/dev/nvidiactl"):
        pytest.skip("needs an NVIDIA GPU")


@pytest.fixture(autouse=True)
def _own_random_numbers(request):
    kit.reseed(request.node.name)


@pytest.fixture(params=["fp16", "bf16"])
def low(request):
    return request.param
