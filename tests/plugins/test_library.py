"""The plugin classes. No package has TensorRT's headers, so most of these need TENSORRT_INCLUDE_DIR."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
from kit import convert, mlp, model, noise

import trtamp
from trtamp.artifacts.manifest import PLUGIN_LIBRARY
from trtamp.runtime import targets
from trtamp.runtime.plugin_library import INCLUDE_VARIABLE, find_nvcc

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
    assert (tmp_path / PLUGIN_LIBRARY).read_bytes() == library.path.read_bytes()
    assert PLUGIN_LIBRARY in result.manifest.files and "--staticPlugins" in result.summary()


@pytest.fixture
def library_for_rtx(library):
    if not library.tensorrt.startswith("11."):
        pytest.skip("TensorRT-RTX has TensorRT 11's plugin interface")
    return library.path


@needs_headers
@pytest.mark.rtx
@pytest.mark.parametrize(
    "load", ["assert registry.load_library(path)", "ctypes.CDLL(path)"], ids=["load_library", "as Triton does"]
)
def test_a_real_registry_gets_the_creators(library_for_rtx, tmp_path, load):
    if "CDLL" in load:  # the library looks for a loaded runtime under TensorRT's name
        (runtime,) = Path(importlib.util.find_spec("tensorrt_rtx_libs").origin).parent.glob("libtensorrt_rtx.so*")
        (tmp_path / "libnvinfer.so.11").symlink_to(runtime)
    code = f"""if True:
        import ctypes, sys, numpy as np, tensorrt_rtx as trt
        registry, path = trt.get_plugin_registry(), sys.argv[1]
        {load}
        creator = registry.get_creator("Multicast", "1", "trtamp")
        fields = trt.PluginFieldCollection([trt.PluginField("count", np.int32([3]), trt.PluginFieldType.INT32)])
        print([each.name for each in creator.field_names], bool(creator.create_plugin("m", fields, trt.TensorRTPhase.BUILD)))
    """
    printed = subprocess.check_output(
        [sys.executable, "-c", code, library_for_rtx], text=True, env=os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    )
    assert printed.strip() == "['count', 'cast_narrow'] True"


@needs_headers
@pytest.mark.rtx
def test_rtxs_abort_on_a_users_plugin_names_the_node(library_for_rtx):
    source = model(
        '(float[2,4] x) => (float[2,4] y) { r = Relu(x)  [mine] y = acme.Multicast<plugin_namespace="trtamp", count=1>(r) }',
        domains=', "acme" : 1',
    )
    with pytest.raises(trtamp.BuildError, match=r"aborts on node 'mine'.*--backend tensorrt"):
        convert(source, engine=True, backend="rtx", gpu="sm89", plugin_libraries=[library_for_rtx])


@needs_headers
@pytest.mark.gpu
@pytest.mark.skipif(not targets.is_installed("tensorrt"), reason="needs the tensorrt extra")
def test_tensorrt_builds_an_engine_with_the_plugins(library):
    source = mlp()
    result = convert(
        source, "int8", data=noise(source), calibrator="dynamic", plugins=True, include=INCLUDE, engine=True
    )
    assert result.engine and PLUGIN_LIBRARY in result.manifest.files


def test_missing_or_old_headers_are_named(tmp_path):
    with pytest.raises(trtamp.InputError, match=r"holds no NvInferRuntime\.h"):
        trtamp.build_plugins(tmp_path)
    (tmp_path / "NvInferRuntime.h").touch()
    (tmp_path / "NvInferVersion.h").write_text(
        "".join(f"#define NV_TENSORRT_{part} 8\n" for part in ("MAJOR", "MINOR", "PATCH"))
    )
    with pytest.raises(trtamp.InputError, match=r"not those of TensorRT 10\.3 or later"):
        trtamp.build_plugins(tmp_path)
