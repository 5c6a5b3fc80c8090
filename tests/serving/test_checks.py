"""What is refused before TensorRT reads anything. None of it needs a GPU."""

import json
import os
import shutil
from types import SimpleNamespace

import pytest
from kit import convert, mlp

from trtamp import Engine, InputError, MachineError
from trtamp.artifacts.manifest import EngineInfo
from trtamp.runtime import targets
from trtamp.serving.bundle import Bundle, require_gpu, require_version
from trtamp.serving.engine_header import PlanHeader, read_header
from trtamp.serving.gpu_backend import explain_refusal

pytestmark = pytest.mark.rtx


@pytest.fixture(scope="module")
def result():
    return convert(mlp(), engine=True, backend="rtx", gpu="sm89")


@pytest.fixture
def folder(result, tmp_path):
    return result.save(tmp_path / "out")


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="a GPU is present")
def test_with_no_gpu_the_simulator_is_offered_and_never_chosen(folder):
    shutil.copy(folder / "model.engine", folder.parent / "bare.plan")
    for path in (folder, folder / "model.engine", folder.parent / "bare.plan"):
        with pytest.raises(MachineError, match=r"needs an NVIDIA GPU.*--simulate"):
            Engine(path)


@pytest.mark.parametrize(("name", "simulate"), [("model.engine", False), ("model.onnx", True)])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[:-1], "is truncated"),
        (lambda data: data + b"\n", "has been altered"),
        (lambda data: data[:2000] + bytes([data[2000] ^ 1]) + data[2001:], "has been altered"),
        (lambda data: bytes(len(data)), "has been altered"),
        (lambda data: None, "is missing"),
    ],
)
def test_a_damaged_file_is_named(folder, name, simulate, damage, message):
    data = damage((folder / name).read_bytes())
    (folder / name).unlink() if data is None else (folder / name).write_bytes(data)
    for path in (folder, folder / name)[: 1 + (data is not None)]:
        with pytest.raises(InputError, match=f"{name}' {message}.*Copy the whole folder again"):
            Engine(path, simulate=simulate)


def test_the_simulator_needs_no_engine_file(folder):
    (folder / "model.engine").unlink()
    with Engine(folder, simulate=True) as engine:
        assert engine.infer(engine.example())["y"].shape == (8, 32)


def test_another_tools_manifest_beside_a_bare_file_is_passed_over(folder):
    (folder / "manifest.json").write_text("{}")
    assert Bundle.open(folder / "model.engine").read_engine()[0] == (folder / "model.engine").read_bytes()
    with pytest.raises(InputError, match="not a trtamp manifest"):
        Engine(folder)


def test_a_folder_with_no_engine_or_no_folder(compiled, tmp_path):
    with pytest.raises(InputError, match=r"holds no engine.*--simulate"):
        Engine(compiled(mlp()))
    with pytest.raises(InputError, match="Check the path"):
        Engine(tmp_path / "nowhere")


def test_another_version_or_runtime_is_named(folder, edit_engine):
    edit_engine(folder, version="1.0.0.21")
    with pytest.raises(
        MachineError, match=r"built with TensorRT-RTX 1\.0\.0\.21.*pip install tensorrt-rtx==1\.0\.0\.21"
    ):
        Engine(folder)
    if not targets.is_installed("tensorrt"):
        edit_engine(folder, backend="tensorrt")
        with pytest.raises(MachineError, match=r"Only TensorRT loads.*`pip install tensorrt`"):
            Engine(folder)


@pytest.mark.parametrize(
    ("installed", "plain", "compatible"),
    [
        ("10.9.0", True, True),
        ("10.9.1.2", False, True),
        ("10.13.0", False, True),
        ("10.3.0", False, False),
        ("11.0.0", False, False),
    ],
)
def test_which_versions_load_an_engine(installed, plain, compatible):
    for flag, loads in ((False, plain), (True, compatible)):
        built = EngineInfo(
            bytes=1, layers=(), backend="tensorrt", version="10.9.0.34", gpus=("sm89",), version_compatible=flag
        )
        assert passes(require_version, built, installed) == loads


def test_which_gpus_load_an_engine():
    built = EngineInfo(bytes=1, layers=(), backend="tensorrt", version="10.9.0", gpus=("sm86",))
    assert [passes(require_gpu, built, "GPU", each) for each in (75, 86, 90)] == [False, True, False]
    assert [passes(require_gpu, built.replace(hardware_compatible=True), "GPU", each) for each in (75, 90)] == [
        False,
        True,
    ]
    with pytest.raises(MachineError, match=r"built for sm86, and this H100 is sm90.*trtamp build"):
        require_gpu(built, "H100", 90)


def passes(check, *arguments):
    try:
        check(*arguments)
    except MachineError:
        return False
    return True


def test_plugin_libraries_are_found_in_the_folder_or_where_they_are_named(folder, edit_engine, tmp_path):
    edit_engine(folder, plugins=["libacme.so"])
    with pytest.raises(InputError, match=r"needs the plugin library 'libacme\.so'.*--plugin-library"):
        Engine(folder)
    (tmp_path / "libacme.so").touch()
    assert Bundle.open(folder).plugins([tmp_path / "libacme.so"]) == [tmp_path / "libacme.so"]
    (folder / "libacme.so").touch()
    assert Bundle.open(folder).plugins(()) == [folder / "libacme.so"]

    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"]["libacme.so"] = {"bytes": 0, "sha256": "0" * 64}
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(InputError, match=r"libacme\.so' has been altered"):
        Engine(folder)
    edit_engine(folder, plugins=["../libacme.so"])
    with pytest.raises(InputError, match="wrong at engine > plugins"):
        Engine(folder)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda plan: plan[:5000], "truncated: it has 5,000 bytes"),
        (lambda plan: b"", "not a TensorRT engine"),
        (lambda plan: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "git lfs pull"),
        (lambda plan: b"\2\0\0\0{}" + plan, "after 6 bytes of metadata"),
    ],
)
def test_a_bare_file_that_is_no_engine(result, tmp_path, make, message):
    (tmp_path / "bare.plan").write_bytes(make(result.engine))
    with pytest.raises(InputError, match=message):
        Engine(tmp_path / "bare.plan")
    with pytest.raises(InputError, match="The simulator runs ONNX"):
        Engine(tmp_path / "bare.plan", simulate=True)


def test_a_bare_engine_tells_its_runtime_and_version(result, tmp_path):
    assert read_header(result.engine, tmp_path) == PlanHeader("rtx", result.manifest.engine.version)
    installed = SimpleNamespace(title="TensorRT", version="10.9.0.34")
    error = explain_refusal("magicTag failed", tmp_path, PlanHeader("tensorrt", "8.6.1.6"), installed)
    assert isinstance(error, MachineError) and "It was built with 8.6.1.6" in str(error)
