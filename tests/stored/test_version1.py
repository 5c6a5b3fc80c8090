"""`version1/` was written by release 0.1.0, at commit d92ee33. Its engine and report are left out, for their size."""

import json
import shutil
from pathlib import Path

import kit
import onnx
import pytest

import trtamp
from trtamp.artifacts.manifest import Manifest
from trtamp.artifacts.refinement import RefinementFindings


@pytest.fixture
def stored(tmp_path):
    return Path(shutil.copytree(Path(__file__).with_name("version1"), tmp_path / "stored"))


def contains(whole, part):
    if isinstance(part, dict):
        return all(key in whole and contains(whole[key], value) for key, value in part.items())
    if isinstance(part, list):
        return len(whole) == len(part) and all(map(contains, whole, part))
    return whole == part


@pytest.mark.parametrize("kind", [Manifest, trtamp.Plan, trtamp.Calibration, RefinementFindings])
def test_each_document_opens_whole(stored, kind):
    path = stored / "int8" / f"{kind.kind}.json"
    assert contains(json.loads(kind.load(path).dumps()), json.loads(path.read_text()))


def test_the_plan_replays_to_the_same_model_with_no_data(stored):
    result = trtamp.compile(stored / "source.onnx", plan=stored / "int8/plan.json", engine=False)
    # Since then, a MatMul's scales have moved from its DequantizeLinear to a Mul.
    models = kit.with_usual_scales(result.model), onnx.load(stored / "int8/model.onnx")
    assert kit.ops(models[0]) == kit.ops(models[1])
    ours, theirs = (sorted(each.tobytes() for each in kit.weights(model).values()) for model in models)
    assert ours == theirs


@pytest.mark.parametrize("name", ["int8/calibration.json", "scales.cache"])
def test_stored_scales_compile(stored, name):
    data = {"x": kit.normal(64, 16)}
    result = kit.convert(stored / "source.onnx", "int8", calibration=stored / name, data=data, tolerance="none")
    assert result.manifest.multiply_adds == {"int8": 1} and kit.worst_db(result) > 10


def test_the_folder_is_inspected_served_exported_and_replaced(stored):
    assert trtamp.inspect(stored / "int8")["altered"] == ["model.engine"]
    feed = {"x": kit.normal(8, 16)}
    with trtamp.Engine(stored / "int8", simulate=True) as engine:
        assert kit.sqnr(kit.run(stored / "source.onnx", feed)[0], engine.infer(feed)["y"]) > 25
    trtamp.export_triton(stored / "int8", stored / "repository", simulate=True)
    assert (stored / "repository/int8/1/model.py").exists()
    assert kit.convert(stored / "source.onnx", "fp32", output=stored / "int8").manifest.precision == "fp32"
