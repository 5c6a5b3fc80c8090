import re
from pathlib import Path

import numpy as np
import onnx
import pytest
from kit import convnet, noise, ops

import trtamp


def run_example(page, folder, monkeypatch):
    text = (Path(trtamp.__file__).parent.parent / "docs" / page).read_text()
    monkeypatch.chdir(folder)
    onnx.save(source := convnet(), "model.onnx")
    np.savez("samples.npz", **noise(source))
    (code,) = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    exec(code, names := {})
    return names


def test_the_conversions_example_runs(tmp_path, monkeypatch):
    run_example("conversions.md", tmp_path, monkeypatch)
    assert ops(onnx.load("converted.onnx")) == {"Conv": 3, "Clip": 2, "Add": 1}


def test_the_training_example_runs(tmp_path, monkeypatch):
    pytest.importorskip("torch")
    names = run_example("training.md", tmp_path, monkeypatch)
    assert names["result"].verification.outputs["y"].sqnr_db > 25
    assert ops(onnx.load("build/model/model.onnx"))["QuantizeLinear"] >= 2
