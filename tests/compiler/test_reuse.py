import kit
import numpy as np
import pytest

import trtamp


@pytest.fixture
def first(tmp_path):
    source = kit.convnet()
    options = {"precision": "int8", "data": kit.noise(source), "engine": False, "output": tmp_path / "out"}
    return source, options, trtamp.compile(source, **options)


def observed(result):
    return "observe" in result.manifest.seconds


def test_one_more_pin_reuses_the_calibration_and_is_verified_again(first):
    source, options, before = first
    after = trtamp.compile(source, **options, keep=["inner"])
    assert observed(before) and not observed(after) and after.verification.passed
    assert kit.types(after)["inner"] == "fp32" and after.plan.nodes["stem"] == before.plan.nodes["stem"]
    assert after.calibration == before.calibration
    assert not observed(trtamp.compile(source, **options, keep=["head=fp16"]))


def test_the_same_command_again_gives_the_same_files(first):
    source, options, before = first
    assert trtamp.compile(source, **options).manifest.files == before.manifest.files


def test_a_folders_calibration_brings_its_refinement_to_another_folder(first, tmp_path):
    source, options, before = first
    after = trtamp.compile(source, **options | {"output": None}, calibration=tmp_path / "out/calibration.json")
    assert not observed(after) and after.plan.dumps() == before.plan.dumps()


@pytest.mark.parametrize(
    "change",
    [
        {"reuse": False},
        {"calibrator": "max"},
        {"precision": "fp8"},
        {"samples": 16},
        {"outputs": ["r"]},
        {"keep": "head=fp8"},
        {"placement": "full"},
    ],
)
def test_options_that_shape_the_calibration_prevent_it(first, change):
    source, options, _ = first
    assert observed(trtamp.compile(source, **options | change))


def test_other_data_another_model_a_dropped_pin_or_an_altered_file_prevent_it(first, tmp_path):
    source, options, _ = first
    options["data"]["x"][0, 0, 0, 0] += 1
    assert observed(trtamp.compile(source, **options))
    assert observed(trtamp.compile(other := kit.convnet(), **options, keep=["stem"]))
    assert observed(trtamp.compile(other, **options))
    for name in ("calibration.json", "refinement.json", "plan.json", "plan.weights.npz"):
        path = tmp_path / "out" / name
        path.write_bytes(path.read_bytes().replace(b"1", b"2", 3) if name.endswith("json") else b"")
        assert observed(trtamp.compile(other, **options))


@pytest.mark.parametrize("position", [3, 7, 107, 255])
def test_one_large_held_out_sample_is_among_those_verified(position):
    source = kit.mlp()
    data = kit.noise(source, 256)
    data["x"][position] *= 1e5
    assert trtamp.compare(source, kit.convert(source, data=data), data, engine=False).passed


def test_one_large_sample_among_many_is_seen_and_then_all_are():
    source = kit.mlp()
    data = kit.noise(source, 256)
    data["x"][101] *= 3e4
    result = kit.convert(source, data=data)
    assert result.calibration.samples == 192 and result.calibration.ranges["x"].peak == np.abs(data["x"]).max()
    assert trtamp.compare(source, result, data, engine=False).passed
