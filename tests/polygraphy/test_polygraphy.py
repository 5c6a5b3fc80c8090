import subprocess
import sys
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx
from polygraphy.comparator import Comparator, SimpleCompareFunc
from polygraphy.json import save_json

import trtamp
from trtamp.polygraphy import CompiledModel, DataFromFiles, TrtampRunner


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(kit.mlp(), "m.onnx")
    save_json([{"x": kit.normal(rows, 32)} for rows in (3, 8, 8, 5)], "inputs.json")
    return tmp_path


def polygraphy(*arguments):
    command = [sys.executable, Path(sys.executable).with_name("polygraphy"), "run", "m.onnx", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr
    return done.returncode, done.stdout + done.stderr


def test_polygraphy_run_compiles_and_compares_and_its_saved_outputs_come_back(folder):
    common = ["--trtamp", "--trtamp-simulate", "--trtamp-precision", "int8", "--load-inputs", "inputs.json"]
    status, printed = polygraphy("--onnxrt", *common, "--atol", "0.2", "--save-outputs", "fp32.json")
    assert status == 0 and "trtamp-simulator" in printed and "int8, within tolerance" in printed
    assert polygraphy(*common, "--load-outputs", "fp32.json", "--atol", "1e-4")[0] == 1
    narrow = kit.convert(onnx.load("m.onnx"), data="inputs.json")
    direct, saved = (trtamp.compare(source, narrow, "inputs.json", engine=False) for source in ("m.onnx", "fp32.json"))
    assert saved.passed and saved.simulated.db == pytest.approx(direct.simulated.db, abs=0.01)
    assert trtamp.compare("m.onnx", "fp32.json", "inputs.json", samples=7).saved.db > 100
    with pytest.raises(trtamp.InputError, match="4 iterations with 24 rows, and the data has 9"):
        trtamp.compare("m.onnx", "fp32.json", kit.normal(9, 32))


def test_random_inputs_serve_fp16_and_never_give_int8_its_scales(folder):
    assert polygraphy("--onnxrt", "--trtamp", "--trtamp-simulate", "--atol", "0.01")[0] == 0
    status, printed = polygraphy("--trtamp", "--trtamp-simulate", "--trtamp-precision", "int8")
    assert status == 1 and "only from real inputs" in printed


def test_a_pin_stays_text_in_the_generated_script(folder):
    status, printed = polygraphy("--trtamp", "--trtamp-simulate", "--trtamp-keep", "'); open('made', 'w') #")
    assert status == 1 and "matches no node" in printed and not (folder / "made").exists()


def test_runners_and_loaders_serve_a_script(folder):
    np.save("data.npy", kit.normal(20, 32))
    compiled = CompiledModel("m.onnx", precision="bf16", io_type="bf16", data="data.npy", engine=False)
    runners = [OnnxrtRunner(SessionFromOnnx("m.onnx")), TrtampRunner(compiled, simulate=True)]
    results = Comparator.run(runners, data_loader=DataFromFiles("m.onnx", "data.npy"))
    assert Comparator.compare_accuracy(results, compare_func=SimpleCompareFunc(atol=0.05))
    assert not Comparator.compare_accuracy(results, compare_func=SimpleCompareFunc(atol=1e-5))
