"""The plugin classes. No package has TensorRT's headers, so most of these need TENSORRT_INCLUDE_DIR."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from kit import convert, mlp, noise

import trtamp
from trtamp.runtime import targets
from trtamp.runtime.plugin_library import INCLUDE_VARIABLE, LIBRARY, find_nvcc

INCLUDE = os.environ.get(INCLUDE_VARIABLE)
needs_headers = pytest.mark.skipif(
    not (INCLUDE and find_nvcc()), reason=f"needs nvcc, and TensorRT's headers in {INCLUDE_VARIABLE}"
)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield trtamp.build_plugins(INCLUDE)


@needs_headers
def test_the_classes_create_type_shape_serialize_and_clone(library, tmp_path):
    source = Path(__file__).with_name("class_harness.cpp")
    subprocess.run(
        [find_nvcc(), "-std=c++17", "-w", "-I", INCLUDE, source, "-ldl", "-o", tmp_path / "harness"], check=True
    )
    done = subprocess.run([tmp_path / "harness", library.path], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, "all checks hold\n")


@needs_headers
def test_the_library_is_cached_and_lies_beside_the_model(library, tmp_path):
    assert not library.cached and trtamp.build_plugins(INCLUDE).cached
    result = convert(mlp(), "int8", calibrator="dynamic", plugins=True, include=INCLUDE, output=tmp_path)
    assert (tmp_path / LIBRARY).read_bytes() == library.path.read_bytes()
    assert LIBRARY in result.manifest.files and "--staticPlugins" in result.summary()


@needs_headers
@pytest.mark.rtx
def test_a_real_registry_loads_the_library_and_creates_a_plugin(library):
    if not library.tensorrt.startswith("11."):
        pytest.skip("TensorRT-RTX has TensorRT 11's plugin interface")
    code = """if True:
        import sys, numpy as np, tensorrt_rtx as trt
        registry = trt.get_plugin_registry()
        assert registry.load_library(sys.argv[1])
        creator = registry.get_creator("Multicast", "1", "trtamp")
        fields = trt.PluginFieldCollection([trt.PluginField("count", np.int32([3]), trt.PluginFieldType.INT32)])
        print([each.name for each in creator.field_names], bool(creator.create_plugin("m", fields, trt.TensorRTPhase.BUILD)))
    """
    assert (
        subprocess.check_output([sys.executable, "-c", code, library.path], text=True).strip()
        == "['count', 'cast_narrow'] True"
    )


@needs_headers
@pytest.mark.gpu
@pytest.mark.skipif(not targets.is_installed("tensorrt"), reason="needs the tensorrt extra")
def test_tensorrt_builds_an_engine_with_the_plugins(library):
    source = mlp()
    result = convert(
        source, "int8", data=noise(source), calibrator="dynamic", plugins=True, include=INCLUDE, engine=True
    )
    assert result.engine and LIBRARY in result.manifest.files


def test_missing_or_old_headers_are_named(tmp_path):
    with pytest.raises(trtamp.InputError, match=r"holds no NvInferRuntime\.h"):
        trtamp.build_plugins(tmp_path)
    (tmp_path / "NvInferRuntime.h").touch()
    (tmp_path / "NvInferVersion.h").write_text(
        "".join(f"#define NV_TENSORRT_{part} 8\n" for part in ("MAJOR", "MINOR", "PATCH"))
    )
    with pytest.raises(trtamp.InputError, match=r"not those of TensorRT 10\.3 or later"):
        trtamp.build_plugins(tmp_path)
