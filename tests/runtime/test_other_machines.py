"""Faults of the machine, layer listings, and the hand-over to a machine that builds."""

import json
import shlex
import subprocess
import sys

import kit
import onnxruntime
import pytest
from kit import convert, mlp, noise

import trtamp
from trtamp.artifacts.manifest import EngineInfo
from trtamp.cli import main
from trtamp.graph import ort_session
from trtamp.reporting.commands import trtexec_line
from trtamp.runtime import builder, cuda_packages, engine_layers, plugin_library, targets


@pytest.mark.parametrize(
    ("name", "capability"),
    [
        *{"rtx4090": 89, "RTX 4090": 89, "NVIDIA GeForce RTX 3060 Ti": 86, "RTX 5000 Ada": 89, "RTX A4000": 86}.items(),
        *{"l4": 89, "Tesla T4": 75, "h100": 90, "NVIDIA H100 80GB HBM3": 90, "A100-SXM4-40GB": 80, "A10G": 86}.items(),
        *{"orin": 87, "Jetson AGX Orin": 87, "rtx5090": 120, "b200": 100, "8.6": 86}.items(),
    ],
)
def test_a_gpu_by_its_product_name(name, capability):
    assert targets.parse_gpus(name) == (capability,)


def test_an_unknown_product_is_not_guessed():
    with pytest.raises(trtamp.InputError, match="such as rtx4090"):
        targets.parse_gpus("rtx4000")


@pytest.mark.rtx
def test_a_missing_library_is_the_machines_fault_and_no_nodes(monkeypatch):
    """TensorRT-RTX has no lean runtime, so asking it for one fails as TensorRT does without tensorrt-lean."""
    requests, real = [], builder.run_child
    monkeypatch.setattr(
        builder,
        "run_child",
        lambda job, advance: requests.append(job) or real(job | {"version_compatible": True}, advance),
    )
    with pytest.raises(
        trtamp.MachineError, match=r"cannot build any engine on this machine.*pip install tensorrt-lean=="
    ):
        convert(mlp(), engine=True, gpu="sm89")
    assert len(requests) == 2


def test_a_lack_of_memory_is_the_machines_fault():
    seen = builder.Transcript([{"error": "Error Code 2: OutOfMemory (Requested size was 9 bytes.)"}], 0, "")
    with pytest.raises(trtamp.MachineError, match="ran out of memory"):
        builder._require_a_working_machine(seen, builder.BuildJob(targets.Target("rtx", "1", (89,), True)), print)


def test_an_old_driver_is_named_with_the_packages_that_suit_it(monkeypatch):
    monkeypatch.setattr(cuda_packages, "version_of", {"tensorrt-cu13-libs": "11.4"}.get)
    problem = cuda_packages.driver_problem("tensorrt", 12)
    assert "driver 580" in problem and "`pip install tensorrt-cu12`" in problem
    assert "pip" not in cuda_packages.driver_problem("tensorrt", 11)
    assert cuda_packages.driver_problem("tensorrt", 13) is cuda_packages.driver_problem("rtx", 12) is None
    found = targets.Installation(None, "libcudart.so.13", (), "L4", 89, problem)
    monkeypatch.setattr(targets, "is_installed", bool)
    monkeypatch.setattr(targets, "examine", lambda _: found)
    monkeypatch.setattr("trtamp.api.doctor.examine", lambda _: found)
    with pytest.raises(trtamp.MachineError, match="driver 580"):
        targets.choose_target("tensorrt", ())
    assert trtamp.doctor()["advice"].count(problem) == 1


def test_a_gpu_in_the_machine_that_rtx_cannot_target_is_named_with_the_way_out(monkeypatch):
    found = targets.Installation("1.7", None, (86, 89), "NVIDIA H200", 90)
    monkeypatch.setattr(targets, "is_installed", lambda backend: backend == "rtx")
    monkeypatch.setattr(targets, "examine", lambda _: found)
    for gpus, kind in (((), trtamp.MachineError), ((90,), trtamp.InputError)):
        with pytest.raises(kind, match=r"this machine's NVIDIA H200 \(sm90\).*pip install tensorrt"):
            targets.choose_target(None, gpus)
    assert not targets.choose_target(None, (89,)).runs_here


def test_a_cuda_provider_that_does_not_load_is_not_reported_as_the_gpu(monkeypatch, request, recwarn):
    if ort_session.cuda_loads():
        pytest.skip("it loads here")
    preloaded = []
    monkeypatch.setattr(onnxruntime, "get_available_providers", lambda: [ort_session.CUDA, ort_session.CPU])
    monkeypatch.setattr(onnxruntime, "preload_dlls", lambda: preloaded.append(True))
    ort_session.cuda_loads.cache_clear()
    request.addfinalizer(ort_session.cuda_loads.cache_clear)
    facts, result = trtamp.doctor(), convert(source := mlp(), data=noise(source))
    assert preloaded and facts["calibrates_on"] == "CPU" and any("cannot load CUDA" in each for each in facts["advice"])
    assert result.manifest.calibration.provider == ort_session.CPU and "calibration runs on the CPU" in result.summary()


def test_nvcc_12_is_not_asked_for_gpus_that_the_kernels_do_not_run_on(monkeypatch, tmp_path):
    commands = []

    def run(command, folder):
        commands.append(command)
        if "-o" in command:
            raise trtamp.MachineError("enough")
        return "compute_50\ncompute_61\ncompute_70\ncompute_75\ncompute_80\ncompute_89\ncompute_90\n"

    (tmp_path / "NvInferRuntime.h").touch()
    (tmp_path / "NvInferVersion.h").write_text(
        "#define NV_TENSORRT_MAJOR 10\n#define NV_TENSORRT_MINOR 3\n#define NV_TENSORRT_PATCH 0\n"
    )
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(plugin_library, "find_nvcc", lambda: "nvcc")
    monkeypatch.setattr(plugin_library, "_run", run)
    with pytest.raises(trtamp.MachineError, match="enough"):
        plugin_library.build_library(tmp_path)
    assert sorted(each[22:24] for each in commands[-1] if each.startswith("-gencode")) == ["70", "80", "90"]


def test_the_trtexec_line_has_every_option_of_the_build():
    source = trtamp.convert(mlp(), prune="2:4").model
    options = {"workspace": "1.5GiB", "version_compatible": True, "hardware_compatible": True}
    words = shlex.split(trtexec_line(convert(source, gpu="h100", **options).manifest))
    wanted = [
        "--memPoolSize=workspace:1536",
        "--versionCompatible",
        "--hardwareCompatibilityLevel=ampere+",
        "--sparsity=enable",
    ]
    assert set(wanted) < set(words) and set(wanted).isdisjoint(shlex.split(trtexec_line(convert(mlp()).manifest)))


@pytest.mark.rtx
def test_the_layers_of_several_profiles_are_counted_once():
    source, first = mlp(), "x:1x32,2x32,4x32"
    engines = [
        convert(source, "int8", data=noise(source), engine=True, gpu="sm89", shapes=each).manifest.engine
        for each in (first, [first, "x:8x32,9x32,32x32"])
    ]
    assert [each.name for each in engines[0].layers] == [each.name for each in engines[1].layers] and not engines[
        1
    ].in_float_elsewhere


def inspected(*layers):
    def row(node, kind, types, profile=0, **more):
        suffix = f" [profile {profile}]" * bool(profile)
        inputs = [{"Name": f"x{suffix}", "Format/Datatype": each} for each in types]
        return {
            "Name": f"{node}{suffix}",
            "LayerType": kind,
            "Inputs": inputs,
            "Metadata": f"[ONNX Layer: {node}]\x1e[ONNX Layer: relu]",
            **more,
        }

    listing = engine_layers.from_inspector(json.dumps({"Layers": [row(*each[:-1], **each[-1]) for each in layers]}))
    return EngineInfo(backend="tensorrt", version="10.3", gpus=(), bytes=1, **listing._asdict())


def test_an_fp4_gemms_fp8_scales_do_not_make_it_an_8_bit_layer():
    (layer,) = inspected(("first", "gemm", ["FP4", "FP8", "FP4", "FP8"], {})).layers
    assert layer.four_bit and not layer.eight_bit


def test_a_tensorrt_build_is_confirmed_through_the_inspector_in_every_profile():
    plan = convert(source := mlp(), "int8", data=noise(source)).plan
    packed = "Thirty-two wide channel vectorized row major Int8 format"
    first = ("first", "CaskConvolution", [packed], {"Weights": {"Type": "Int8", "Count": 9}})
    second = ("second", "gemm", ["Int8"], {"TacticName": "sm80_xmma_gemm_i8i8_i8i32_f32"})
    assert sum(each.eight_bit for each in inspected(first, second).layers) == 2
    assert engine_layers.run_in_float(plan, inspected(first, second)) == []
    assert engine_layers.run_in_float(plan, inspected(first, ("second", "gemm", ["Half", "Half"], {}))) == ["second"]
    assert engine_layers.run_in_float(plan, inspected((*first[:3], {"Weights": {"Type": "Half"}}), second)) == ["first"]
    later = [(*first[:3], 1, first[3]), ("second", "gemm", ["Half"], 1, {})]
    assert (
        engine_layers.run_in_float(plan, both := inspected(first, second, *later)) == ["second"]
        and len(both.layers) == 2
    )
    # A kernel that lists no node, or a listing in another form, is no reason to fall back.
    assert engine_layers.run_in_float(plan, inspected(first)) == []
    assert engine_layers.from_inspector('{"Layers": ["a name"]}').layers == ()


@pytest.mark.rtx
def test_a_folder_is_built_with_no_gpu_and_bad_folders_are_explained(tmp_path, capsys):
    convert(mlp(), output=tmp_path / "out")
    assert main(["build", str(tmp_path / "out"), "--gpu", "RTX 4090"]) == 0 and "on sm89" in capsys.readouterr().out
    with pytest.raises(trtamp.InputError, match="verified with"):
        trtamp.build(tmp_path / "out", shapes="x:64x32")
    with pytest.raises(trtamp.InputError, match=r"has no manifest\.json"):
        trtamp.build(tmp_path, tmp_path.parent / "elsewhere")
    (tmp_path / "out/model.onnx").write_bytes(b"edited")
    with pytest.raises(trtamp.InputError, match="truncated"):
        trtamp.build(tmp_path / "out")
    assert main(["build", str(tmp_path / "out/model.onnx")]) == 2 and "-o" in capsys.readouterr().err


def test_samples_are_saved_only_when_asked(tmp_path):
    source = mlp()
    assert not [name for name in convert(source, data=noise(source)).manifest.files if name.startswith("reference")]
    for options, message in (
        ({"save_reference": 0, "data": noise(source)}, "Give a number"),
        ({"save_reference": 4}, "Add --data"),
    ):
        with pytest.raises(trtamp.InputError, match=message):
            convert(source, **options)


@pytest.mark.parametrize("backend", [None, pytest.param("rtx", marks=pytest.mark.rtx)])
def test_triton_gets_a_folder_with_no_engine_and_the_command_that_builds_it_in_place(tmp_path, backend):
    convert(source := kit.mlp(), data=noise(source), output=tmp_path / "my model", backend=backend)
    facts = trtamp.export_triton(tmp_path / "my model", tmp_path / "a repository")
    version = tmp_path / "a repository/my_model/1"
    assert facts["max_batch_size"] == 32 and shlex.split(facts["build"])[:3] == ["cd", str(version), "&&"]
    if backend:
        subprocess.run(
            facts["build"].replace("trtamp build", f"{shlex.quote(sys.executable)} -m trtamp build"),
            shell=True,
            check=True,
        )
        assert facts["backend"] == "python" and (version / "model/model.engine").exists()
    else:
        assert (
            "--onnx=source/model.onnx --saveEngine=model.plan" in facts["build"]
            and (version / "source/model.onnx").exists()
        )
        (version / "model.plan").write_bytes(b"built")
    trtamp.export_triton(tmp_path / "my model", tmp_path / "a repository")


@pytest.mark.rtx
def test_with_no_gpu_a_folder_is_built_for_the_one_that_it_was_compiled_for(tmp_path, monkeypatch):
    monkeypatch.setattr("trtamp.compiler.folder_build.has_gpu", lambda: False)
    for gpu in ("rtx3060", "orin"):
        kit.convert(kit.mlp(), gpu=gpu, backend="rtx").save(tmp_path / gpu)
    assert trtamp.build(tmp_path / "rtx3060").manifest.engine.gpus == ("sm86",)
    with pytest.raises(trtamp.InputError, match="cannot target sm87"):
        trtamp.build(tmp_path / "orin")


@pytest.mark.rtx
def test_a_model_that_comes_in_fp8_builds():
    typed = kit.convert(kit.mlp(), "fp8", data=kit.normal(64, 32), tolerance="none").model
    assert trtamp.build(typed, gpu="sm89", backend="rtx").manifest.batching.mixing is None
