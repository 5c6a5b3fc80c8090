"""The code that runs engines cannot run without a GPU, so each name that it uses is looked up in the real packages."""

import ast
import importlib
import importlib.util
import re
from functools import reduce
from pathlib import Path

import pytest

import trtamp.runtime
from trtamp.runtime.execution import DTYPES

# For each package, how the source spells one of its objects, and that object's class.
TENSORRT = {
    "builder_process execution trt_library": {
        r"(self\.)?(_?library\.)?trt": "",
        r"(self\.)?engine": "ICudaEngine",
        r"(self\._)?context": "IExecutionContext",
        r"self\._runtime": "Runtime",
        r"self\._config": "IRuntimeConfig",
        r"self\._kernels": "IRuntimeCache",
        "registry": "IPluginRegistry",
        "config": "IBuilderConfig",
        "builder": "Builder",
    }
}
PYCUDA = {
    "gpu stream_slot": {
        r"(self\._?)?(gpu\.)?cuda": "",
        "device": "Device",
        r"self\._context": "Context",
        r"stream\.native|self\.native": "Stream",
    }
}
BINDINGS = {"gpu": {r"(self\._?)?driver": ""}}
ONLY_RTX = re.compile("Runtime(Config|Cache)|runtime_config|CudaGraph|compute_capabilit|ComputeCapability")
ONLY_TENSORRT = {"init_libnvinfer_plugins"}


def used(table):
    ((modules, owners),) = table.items()
    names = set()
    for module in modules.split():
        tree = ast.parse(Path(trtamp.runtime.__file__).with_name(f"{module}.py").read_text())
        for text in (ast.unparse(each) for each in ast.walk(tree) if isinstance(each, ast.Attribute)):
            for spelling, owner in owners.items():
                if found := re.fullmatch(rf"(?:{spelling})\.(?P<name>[\w.]+)", text):
                    names.add(f"{owner}.{found['name']}".lstrip("."))
    assert {name.partition(".")[0] for name in names} >= set(owners.values()) - {""}
    return names


def missing_from(module, names):
    return {name for name in names if reduce(lambda at, part: getattr(at, part, None), name.split("."), module) is None}


def missing_from_binary(package, pattern, names):
    """For a package that is installed and, with no driver or no TensorRT library, cannot be imported."""
    if (spec := importlib.util.find_spec(package)) is None:
        pytest.skip(f"{package} is not installed")
    binary = next(Path(spec.origin).parent.glob(pattern)).read_bytes()
    return {name for name in names if any(f"{part}\0".encode() not in binary for part in name.split("."))}


def tensorrt_names():
    return used(TENSORRT) | {f"DataType.{name}" for name in DTYPES}


@pytest.mark.rtx
def test_tensorrt_rtx_has_every_name():
    assert not missing_from(importlib.import_module("tensorrt_rtx"), tensorrt_names() - ONLY_TENSORRT)


@pytest.mark.rtx
def test_profile_values_take_the_index_first():
    signature = importlib.import_module("tensorrt_rtx").ICudaEngine.get_tensor_profile_values.__doc__
    assert re.search(r"ICudaEngine, \w+: (typing\.SupportsInt|int)[^,]*, \w+: str\)", signature)


def test_tensorrt_has_every_name():
    names = {name for name in tensorrt_names() if not ONLY_RTX.search(name) and "__" not in name}
    callbacks = {"reallocate_output", "reallocate_output_async", "notify_shape"}
    assert not missing_from_binary("tensorrt_bindings", "tensorrt*.so", names | callbacks)


def test_pycuda_has_every_name():
    assert not missing_from_binary("pycuda", "_driver*.so", used(PYCUDA))


def test_cuda_bindings_have_every_name_and_the_flags_have_their_values():
    driver = pytest.importorskip("cuda.bindings.driver")
    assert not missing_from(driver, used(BINDINGS))
    assert (driver.CUstream_flags.CU_STREAM_NON_BLOCKING, driver.CUevent_flags.CU_EVENT_DISABLE_TIMING) == (1, 2)
    assert (int(driver.CU_STREAM_LEGACY), int(driver.CU_STREAM_PER_THREAD)) == (1, 2)
