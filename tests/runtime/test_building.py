import os
import subprocess

import kit
import numpy as np
import pytest
from kit import convert, convnet, mlp, model, noise, normal, types, weight

import trtamp
from trtamp.runtime import targets

pytestmark = pytest.mark.rtx


def built(source, precision="fp16", **options):
    return convert(source, precision, **({"engine": True, "backend": "rtx", "gpu": "sm89"} | options))


@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8"])
def test_an_engine_is_built_in_each_precision(precision):
    source = convnet()
    result = built(source, precision, data=noise(source))
    engine = result.manifest.engine
    assert (engine.backend, engine.gpus, engine.bytes) == ("rtx", ("sm89",), len(result.engine))
    eight_bit = {name for layer in engine.layers if layer.eight_bit for name in layer.nodes}
    assert {"stem", "inner", "head"} <= eight_bit if precision == "int8" else not eight_bit
    assert "TensorRT-RTX" in result.summary() and not result.manifest.ran_on_gpu


def test_with_no_gpu_the_engine_is_for_every_gpu_that_has_the_types():
    if targets.examine("rtx").gpu_name:
        pytest.skip("a GPU is present, so it is the target")
    gpus = built(mlp(), "bf16", gpu=None).manifest.engine.gpus
    assert "sm75" not in gpus and {"sm80", "sm89", "sm120"} <= set(gpus)


def test_build_takes_a_typed_graph_with_several_inputs_outputs_and_profiles(tmp_path):
    source = model(
        "(float[N,T,32] x, float[N,T,32] z) => (float[N,T,32] y, float[N,T,32] s) { y = MatMul(x, a)  s = Add(y, z) }",
        a=weight(32, 32),
    )
    typed = convert(source).model
    with pytest.raises(trtamp.InputError, match="--shape x:MIN,OPT,MAX"):
        trtamp.build(typed, backend="rtx", gpu="sm89")
    result = trtamp.build(
        typed, tmp_path / "out", shapes=["x:1x1x32,2x8x32,4x64x32", "x:64x8x32"], backend="rtx", gpu="sm89"
    )
    assert len(result.manifest.profiles) == 2 and "NOT verified" in result.summary()
    assert (tmp_path / "out/model.engine").read_bytes() == result.engine


def test_an_input_that_sets_a_shape_takes_its_range_from_the_data():
    source = model(
        "(float[1,32] x, int64[2] size) => (float[A,B] y) { h = MatMul(x, a)  y = Expand(h, size) }", a=weight(32, 32)
    )
    feeds = [{"x": normal(1, 32), "size": np.int64([rows, 32])} for rows in (2, 1, 5, 3) * 2]
    assert built(source, data=feeds).engine


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "(float[2,4] x) => (int64[2,K] y) { r = Relu(x)  [bad] y = NonZero(r) }",
            r"cannot build node 'bad' \(NonZero\).*--backend tensorrt, or cut the graph before it with --outputs r\.",
        ),
        (
            "(float[4] x) => (float[K] y) { [bad] y = Unique(x) }",
            r"\(Unique\): it has no Unique\. Export the model without it",
        ),
        (
            "(int16[4] x) => (float[4] y) { [bad] y = Cast<to=1>(x) }",
            r"\(Cast\): it has no int16\. Export the model with int32",
        ),
        (
            "(float[4,4] x) => (float[4] y) { a = ArgMax<keepdims=0>(x)  b = Gather(a, first)  [bad] y = ReduceSum<keepdims=0>(x, b) }",
            r"cannot parse node 'bad' \(ReduceSum\): .*Axis input must",
        ),
        (
            "(float[2,4] x) => (float[2,4] y) { [bad] y = acme.Twist(x) }",
            r"node 'bad' \(acme\.Twist\).*--plugin-library",
        ),
        (
            "(float[1,8,4] x, float[1,1,8] s) => (int64[K,3] y) "
            "{ r = Relu(x)  t = Sigmoid(s)  [bad] n = NonMaxSuppression(r, t, most)  y = Abs(n) }",
            r"cannot build node 'bad' \(NonMaxSuppression\).*--outputs",
        ),
    ],
    ids=["parser", "operator", "type", "attribute", "plugin", "builder"],
)
def test_a_failure_names_the_node_and_a_compile_finds_it_before_calibration(tmp_path, text, message):
    source, progress = model(text, domains=', "acme" : 1', most=np.int64([4]), first=np.int64([0])), trtamp.Progress()
    with pytest.raises(trtamp.BuildError, match=message) as caught:
        trtamp.build(source, gpu="sm89")
    assert caught.value.node == "bad" and caught.value.exit_status == 4
    with pytest.raises(trtamp.BuildError, match=message):
        data = {"x": np.eye(4, dtype=np.float32)[None, :, ::-1] * 0} if "ReduceSum" in text else None
        trtamp.compile(source, tmp_path / "out", data=data, tolerance="none", gpu="sm89", progress=progress)
    assert "observe" not in progress.seconds and not list(tmp_path.iterdir())


def test_with_no_engine_only_what_no_parser_has_is_refused():
    picking = model("(float[2,4] x) => (int64[2,K] y) { r = Relu(x)  y = NonZero(r) }")
    assert "NonZero" in kit.ops(convert(picking).model)
    with pytest.raises(trtamp.BuildError, match="TensorRT-RTX cannot build"):
        convert(picking, backend="rtx")
    unique = model("(float[2,4] x) => (float[K] y) { r = Relu(x)  y = Unique(r) }")
    with pytest.raises(trtamp.BuildError, match=r"it has no Unique.*--outputs r\."):
        convert(unique)
    assert convert(unique, outputs=["r"], engine=True).engine


def test_a_line_break_in_a_name_is_no_reason_to_fall_back():
    source = kit.mlp()
    source.graph.node[0].name = "first\nlayer, Outputs: ]\n"
    assert convert(source, "int8", data=noise(source), engine=True, gpu="sm89").manifest.multiply_adds == {"int8": 1}


def test_optional_outputs_that_nothing_reads_do_not_stop_a_build():
    source = model(
        """(float[N,2,4,4] x) => (float[N,2,3,3] y) {
            p, where = MaxPool<kernel_shape=[2,2]>(x)  y, mean, spread = LayerNormalization(p, gain) }""",
        gain=normal(3),
    )
    assert built(source).engine


def test_an_abort_of_the_builder_is_an_error_and_not_a_crash(tmp_path):
    (tmp_path / "plugin.c").write_text(
        "#include <stdlib.h>\n__attribute__((constructor)) void load(void) { abort(); }\n"
    )
    try:
        subprocess.run(["cc", "-shared", "-fPIC", "-o", tmp_path / "plugin.so", tmp_path / "plugin.c"], check=True)
    except FileNotFoundError:
        pytest.skip("needs a C compiler")
    with pytest.raises(trtamp.BuildError, match="aborts on"):
        built(mlp(), plugin_libraries=[tmp_path / "plugin.so"])


def test_a_node_that_tensorrt_refuses_in_a_narrow_type_is_widened():
    source = model(
        "(float[N,16,8,8] x) => (float[N,16,8,8] y) "
        "{ [conv] h = Conv(x, a)  [refused] r = HardSwish(h)  y = Conv(r, a) }",
        a=weight(16, 16, 1, 1),
    )
    result = built(source, "bf16")
    assert (types(result)["conv"], types(result)["refused"]) == ("bf16", "fp32")
    assert "TensorRT refuses 'refused'" in result.summary()


def test_a_gpu_that_rtx_cannot_target_is_named():
    with pytest.raises(trtamp.InputError, match=r"cannot target sm87.*--no-engine"):
        built(mlp(), gpu="sm87")


@pytest.mark.skipif(targets.is_installed("tensorrt"), reason="TensorRT is installed")
def test_a_missing_backend_is_never_replaced_silently():
    with pytest.raises(trtamp.MachineError, match="pip install tensorrt"):
        built(mlp(), backend="tensorrt")


@pytest.mark.gpu
@pytest.mark.skipif(not targets.is_installed("tensorrt"), reason="needs the tensorrt extra")
def test_tensorrt_builds_for_the_gpu_present():
    source = convnet()
    assert convert(source, "int8", data=noise(source), engine=True).manifest.engine.backend == "tensorrt"


def test_a_gpu_that_lacks_an_fp32_matmul_is_left_out_unless_it_was_named():
    gpus = trtamp.compile(
        kit.mlp(), keep=["first"], tolerance="none", backend="rtx", hardware_compatible=os.path.exists("/dev/nvidiactl")
    ).manifest.engine.gpus
    assert "sm89" in gpus and "sm75" not in gpus
    with pytest.raises(trtamp.BuildError, match="another --gpu"):
        trtamp.compile(kit.mlp(), keep=["first"], tolerance="none", backend="rtx", gpu="sm75")


def test_builder_options_reach_the_builder_or_say_why_not(tmp_path):
    options = {
        "backend": "rtx",
        "tolerance": "none",
        "workspace": "256 MiB",
        "timing_cache": tmp_path / "cache",
        "hardware_compatible": True,
    }
    manifest = trtamp.compile(kit.mlp(), **options).manifest
    assert min(manifest.engine.gpus, key=lambda name: int(name[2:])) == "sm80" and "--timing-cache" in manifest.notes[0]
    with pytest.raises(trtamp.InputError, match="no lean runtime"):
        trtamp.build(kit.mlp(), backend="rtx", version_compatible=True)


@pytest.mark.parametrize("size", ["4096", "lots", "-1GiB", "1,5GB", "9" * 400 + "GB", ""])
def test_a_workspace_needs_a_unit(size):
    with pytest.raises(trtamp.InputError, match="as in 512MiB"):
        trtamp.compile(kit.mlp(), workspace=size)


@pytest.mark.gpu
def test_tensorrt_fills_a_timing_cache_and_builds_compatible_engines(tmp_path):
    pytest.importorskip("tensorrt")
    options = {"backend": "tensorrt", "timing_cache": tmp_path / "cache", "workspace": "1GiB", "tolerance": "none"}
    trtamp.compile(kit.convnet(), **options)
    assert (tmp_path / "cache").stat().st_size
    engine = trtamp.compile(kit.convnet(), **options, version_compatible=True).manifest.engine
    assert engine.version_compatible
    (tmp_path / "cache").write_text("mine")
    with pytest.raises(trtamp.InputError, match="not a timing cache"):
        trtamp.compile(kit.convnet(), **options)
    assert (tmp_path / "cache").read_text() == "mine"


@pytest.mark.skipif(os.path.exists("/dev/nvidiactl"), reason="needs a machine with no GPU")
@pytest.mark.parametrize("make", [mlp, convnet])
@pytest.mark.parametrize("precision", ["fp32", "fp16", "bf16", "int8", "fp8"])
def test_the_default_gpus_cost_no_layer_its_type(make, precision):
    source = make()
    options = {"precision": precision, "data": noise(source), "tolerance": "none", "backend": "rtx"}
    default, named = trtamp.compile(source, **options), trtamp.compile(source, **options, gpu="sm89")
    assert types(default) == types(named) and default.manifest.multiply_adds == named.manifest.multiply_adds
