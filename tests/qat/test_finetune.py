import json
import subprocess
import sys
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from kit import convnet, mlp, model, noise, normal, run, sqnr, standardised, types, weight, weights

import trtamp
from trtamp import InputError, MachineError, ToleranceError
from trtamp.cli import main
from trtamp.graph.load import load_model
from trtamp.graph.sparsity import has_sparse_layers


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def finetune(source, data, output=None, **options):
    return trtamp.finetune(source, output, data=data, **{"engine": False, "steps": 12, "tolerance": "none", **options})


def kept(source, result):
    """In dB, on samples that took no part."""
    feed = noise(source, 512)
    return sqnr(run(source, feed)[0], run(result.model, feed)[0])


def test_distilling_recovers_what_poor_scales_lose_and_the_plan_replays(torch, tmp_path):
    source, options = mlp(), {"calibrator": "percentile", "percentile": 90}
    data = noise(source, 256)
    start = trtamp.compile(source, precision="int8", data=data, engine=False, tolerance="none", **options)
    result = finetune(source, data, folder := tmp_path / "out", steps=250, **options)
    assert types(result) == types(start) and kept(source, result) > kept(source, start) + 10
    assert (result.verification.data, result.verification.samples) == ("held-out", 64)
    assert "Trained for 250 steps" in result.summary() and result.calibration.samples == 192
    assert list(tmp_path.iterdir()) == [folder] and not trtamp.inspect(folder)["altered"]
    assert trtamp.compile(source, plan=folder / "plan.json", tolerance="none", engine=False).model == result.model
    assert result.manifest.command[:2] == ("trtamp", "finetune") and "--steps=250" in result.manifest.command


def test_a_compile_into_the_same_folder_does_not_reuse_the_trained_weights(torch, tmp_path):
    source = convnet()
    options = {"precision": "int8", "data": noise(source), "engine": False, "tolerance": "none"}
    trtamp.finetune(source, tmp_path / "out", steps=2, sparsity="2:4", **options)
    assert trtamp.compile(source, tmp_path / "out", **options).model == trtamp.compile(source, **options).model


def test_a_run_that_only_does_harm_gives_the_post_training_result(torch):
    source = convnet()
    result = finetune(source, data := noise(source), rate=1e4)
    assert result.model == trtamp.compile(source, precision="int8", data=data, engine=False, tolerance="none").model
    assert "improved on nothing" in result.summary()


def test_layers_are_widened_where_training_cannot_reach_the_tolerance(torch):
    result = finetune(source := mlp(), noise(source, 64), tolerance="sqnr=55")
    assert result.verification.passed and result.manifest.widened and kept(source, result) > 54


def classifier():
    text = "(float[N,32] x) => (float[N,4] y) { h = MatMul(x, a)  r = Relu(h)  s = Gemm(r, b, bias)  y = Softmax(s) }"
    return model(text, a=weight(32, 32), b=weight(32, 4), bias=np.zeros(4))


@pytest.mark.parametrize("apart", [False, True])
def test_labels_teach_what_the_float_model_does_not_know(torch, apart):
    source, x = classifier(), normal(1024, 32)
    labels = np.where(x[:, 0] > 0, 3, 1)
    more = {"eval_data": x[512:640], "eval_labels": labels[512:640]} if apart else {}
    result = finetune(source, x[:512], labels=labels[:512], steps=200, rate=200, tolerance=None, **more)
    before, after = (np.mean(run(each, {"x": x[640:]})[0].argmax(1) == labels[640:]) for each in (source, result.model))
    assert before < 0.3 and after > 0.7 and result.verification.passed


@pytest.mark.parametrize("precision", ["int8", "fp16"])
def test_two_of_four_is_kept_and_recovered_from(torch, precision):
    source = mlp()
    x = normal(512, 8) @ weight(8, 32)  # inputs that move together leave something to recover
    pruned = trtamp.convert(source, prune="2:4").model
    result = finetune(source, x[:256], precision=precision, sparsity="2:4", steps=200, rate=40)
    expected, before, after = (run(each, {"x": x[256:]})[0] for each in (source, pruned, result.model))
    assert has_sparse_layers(load_model(result.model)) and sqnr(expected, after) > sqnr(expected, before) + 2
    again = finetune(pruned, x, precision=precision, calibrator="percentile" if precision == "int8" else None, rate=5)
    stored = [each != 0 for each in weights(again.model).values() if each.shape == (32, 32)]
    assert len(stored) == 2 and not any(
        (a & (b == 0)).any() for a, b in zip(stored, weights(pruned).values(), strict=True)
    )


@pytest.mark.parametrize("precision", ["int8", "fp32"])
@pytest.mark.parametrize(
    ("layer", "shape", "kernel"),
    [
        ("Conv<pads=[1,0,2,1], strides=[2,1], dilations=[1,2]>(x, w, b)", "N,32,6,6", (16, 32, 3, 2)),
        ("Conv(x, w, b)", "1,32,3", (16, 32, 3)),
        ("Gemm<transB=1, alpha=0.5>(x, w, b)", "N,32", (16, 32)),
        ("MatMul(x, w)", "N,3,32", (32, 16)),
    ],
    ids=["conv", "one sample a call", "gemm", "no bias"],
)
def test_the_weights_that_are_kept_make_up_for_the_pruned_before_the_first_step(torch, precision, layer, shape, kernel):
    sizes = list(map(int, shape.split(",")[1:]))
    free = ",".join("ABCD"[: len(sizes) + 1])
    source = model(f"(float[{shape}] x) => (float[{free}] y) {{ y = {layer} }}", w=weight(*kernel), b=normal(16))
    axis = 1 + sizes.index(32)
    x = np.moveaxis(normal(320, *(each for each in sizes if each != 32), 4) @ weight(4, 32) + 1, -1, axis)
    result = finetune(source, x[:256], precision=precision, sparsity="2:4", steps=1)
    expected, plain, refitted = (
        np.concatenate([run(each, {"x": row[None]})[0] for row in x[256:]])
        for each in (source, trtamp.convert(source, prune="2:4").model, result.model)
    )
    assert has_sparse_layers(load_model(result.model)) and sqnr(expected, refitted) > sqnr(expected, plain) + 12


def test_a_result_out_of_tolerance_fails_and_keeps_its_checkpoint(torch, tmp_path):
    with pytest.raises(ToleranceError, match="Train for longer") as caught:
        finetune(source := mlp(), noise(source), tmp_path / "out", sparsity="2:4", tolerance=None)
    assert sorted(each.name for each in tmp_path.iterdir()) == ["out.checkpoint.npz", "out.failed"]
    assert "To train on" in caught.value.__notes__[-1]


class Interrupting(trtamp.Progress):
    @contextmanager
    def stage(self, name, total=None, unit=""):
        done = []

        def advance(count):
            done.append(count)
            if name == "train" and sum(done) >= 50:
                raise KeyboardInterrupt

        yield advance


def test_an_interrupted_run_resumes_to_the_same_bits(torch, tmp_path):
    source = convnet()
    data, options = noise(source), {"calibrator": "percentile", "percentile": 95}
    with pytest.raises(KeyboardInterrupt):
        finetune(source, data, tmp_path / "out", progress=Interrupting(), **options)
    with np.load(checkpoint := tmp_path / "out.checkpoint.npz", allow_pickle=False) as arrays:
        header = json.loads(arrays["checkpoint.json"].tobytes())
    assert (header["format_version"], header["step"]) == (1, 6)
    with pytest.raises(InputError, match="another model, data or options"):
        finetune(source, noise(source), tmp_path / "out", **options)
    resumed = finetune(source, data, tmp_path / "out", **options)
    assert "at step 12" in resumed.summary() and not checkpoint.exists()
    assert resumed.model == finetune(source, data, **options).model


@pytest.mark.parametrize("content", [b"", b"notes", b"PK\x03\x04 cut short"])
def test_a_file_that_is_no_checkpoint_is_left_alone(torch, tmp_path, content):
    (path := tmp_path / "mine").write_bytes(content)
    with pytest.raises(InputError, match="not a trtamp checkpoint"):
        finetune(source := mlp(), noise(source), checkpoint=path)
    assert path.read_bytes() == content


def test_a_generator_of_varied_lengths_trains_a_model_of_tokens(torch):
    source = model(
        """(int64[N,T] ids) => (float[N,32] y) {
            e = Gather(table, ids)  h = MatMul(e, a)  g = Tanh(h)  p = ReduceMean<axes=[1], keepdims=0>(g)  y = MatMul(p, b) }""",
        table=normal(50, 32),
        a=weight(32, 32),
        b=weight(32, 32),
    )
    feeds = ({"ids": np.arange(index, index + 4 * (3 + index % 3)).reshape(4, -1)} for index in range(16))
    result = finetune(source, feeds, calibrator="percentile", percentile=80)
    assert 12 < result.verification.samples < 20 and "went from" in result.summary()


def test_a_fixed_batch_trains(torch):
    source = trtamp.convert(mlp(), batch=5).model
    assert "went from" in finetune(source, normal(63, 32), calibrator="percentile", percentile=80).summary()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ("[odd] y = Hardmax(h)", "Training has no 'Hardmax', which the model uses in 'odd'"),
        ("y = Dropout(h, ratio, yes)", "convert --test-mode"),
        ("q = QuantizeLinear(h, ratio)  y = DequantizeLinear(q, ratio)", "already quantized"),
    ],
)
def test_what_cannot_be_trained_is_named_before_training(torch, layer, message):
    text = f"(float[N,2,32] x) => (float[N,2,32] y) {{ h = MatMul(x, w)  {layer} }}"
    source, progress = model(text, 19, w=weight(32, 32), ratio=0.5, yes=True), trtamp.Progress()
    with pytest.raises(InputError, match=message):
        finetune(source, noise(source), progress=progress)
    assert "train" not in progress.seconds


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"data": None}, InputError, "Give --data"),
        ({"data": normal(1, 32)}, InputError, "No sample is left"),
        ({"data": normal(16, 32), "tolerance": None}, InputError, "does not learn from, and has 4"),
        ({"steps": 0}, InputError, "--steps is 0"),
        ({"minutes": float("nan")}, InputError, "--minutes is nan"),
        ({"sparsity": "1:4"}, InputError, "Choose from 2:4"),
        ({"precision": "auto", "engine": True}, InputError, "one precision"),
        ({"minuets": 1}, InputError, "no option 'minuets'"),
        ({"plan": "plan.json"}, InputError, "Drop --plan"),
        ({"eval_labels": [0]}, InputError, "--eval-labels to --eval-data"),
        ({"labels": [32] * 32}, InputError, "32 classes"),
        ({"calibrator": "dynamic"}, InputError, "Drop --calibrator dynamic"),
        ({"device": "abacus"}, InputError, "Unknown device"),
        ({"device": "cuda:99"}, MachineError, "--device cpu"),
    ],
)
def test_bad_options_name_the_way_out(torch, options, error, message):
    with pytest.raises(error, match=message):
        finetune(source := mlp(), **{"data": noise(source), **options})


@pytest.mark.rtx
def test_the_command_ends_in_the_usual_folder(torch, tmp_path, capsys):
    onnx.save(source := convnet(), path := tmp_path / "model.onnx")
    np.savez(data := tmp_path / "data.npz", **noise(source))
    arguments = ["--data", data, "-o", tmp_path / "out", "--epochs", 2, "--backend", "rtx", "--gpu", "sm89", "--json"]
    assert main(["finetune", str(path), *map(str, arguments)]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert facts["multiply_adds"] == {"int8": 1} and facts["notes"][0].startswith("Trained for 6 steps")
    assert {"model.onnx", "model.engine", "plan.json", "calibration.json"} <= set(facts["files"])


@pytest.mark.parametrize("dtype", ["float", "uint8"])
def test_images_are_augmented_on_the_device_that_trains(torch, dtype):
    source = model(
        f"({dtype}[N,3,8,8] x) => (float[N,16,6,6] y) {{ f = Cast<to=1>(x)  c = Conv(f, a)  y = Conv(c, b) }}",
        a=weight(16, 3, 3, 3),
        b=weight(16, 16, 1, 1),
    )
    data = np.random.default_rng(0).uniform(0, 255, (64, 3, 8, 8)).astype("float32" if dtype == "float" else dtype)
    options = {"calibrator": "percentile", "percentile": 90}
    varied, plain = (finetune(source, data, augment=each, **options) for each in (True, False))
    assert "went from" in varied.summary() and varied.manifest.files != plain.manifest.files


@pytest.mark.gpu
def test_a_gpu_learns_as_much_as_the_cpu_repeats_itself_and_takes_its_checkpoints(torch, tmp_path):
    if not torch.cuda.is_available():
        pytest.skip("this build of PyTorch has no CUDA")
    source, options = convnet(), {"calibrator": "percentile", "percentile": 90, "steps": 100}
    data = noise(source, 256)
    cpu, gpu, again = (finetune(source, data, device=each, **options) for each in ("cpu", "cuda", "cuda"))
    assert "went from" in gpu.summary() and kept(source, gpu) > kept(source, cpu) - 1
    assert gpu.manifest.files == again.manifest.files
    for steps, device in ((4, "cpu"), (8, "cuda"), (12, "cpu")):
        result = finetune(source, data, device=device, steps=steps, checkpoint=tmp_path / "state.npz")
        assert f"Trained for {steps} steps" in result.summary()


def test_without_pytorch_the_rest_works_and_finetune_says_how_to_get_it(tmp_path):
    onnx.save(source := mlp(), tmp_path / "model.onnx")
    np.savez(tmp_path / "data.npz", **noise(source))
    code = """if True:
        import sys
        from trtamp.cli import main
        assert main("convert model.onnx -o copy.onnx --fold-bn".split()) == 0
        assert main("compile model.onnx --data data.npz -o out --no-engine".split()) == 0
        assert "torch" not in sys.modules
        sys.modules["torch"] = None
        sys.exit(main("finetune model.onnx --data data.npz -o out".split()))"""
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 3 and done.stderr.endswith("Run: pip install 'trtamp[qat]'\n")


def test_a_standardised_weight_is_not_taken_for_training_mode(torch):
    source = standardised()
    assert kept(source, finetune(source, noise(source))) > 30
