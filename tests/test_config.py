import json
import os
from pathlib import Path

import numpy as np
import onnx
import pytest
from kit import mlp, normal, types

import trtamp
from trtamp.cli import main
from trtamp.options import CONFIGURABLE, CompileOptions

CONFIG = """
model = "m.onnx"
data = "d.npz"
precision = "INT8"
no-engine = true
keep = ["first=fp16"]
shapes = { x = [[1, 32], [2, 32], [4, 32]] }

[compile]
output = "out"

[convert]
output = "fixed.onnx"
batch = 2
"""


@pytest.fixture(autouse=True)
def _project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("ci")
    onnx.save(mlp(), "ci/m.onnx")
    np.savez("ci/d.npz", x=normal(64, 32))
    Path("ci/trtamp.toml").write_text(CONFIG)


def test_one_file_serves_several_commands_and_its_paths_start_at_its_folder(capsys):
    assert main(["compile", "--config", "ci/trtamp.toml", "--json"]) == 0
    made = json.loads(capsys.readouterr().out)
    assert (made["precision"], made["output"], made["profiles"][0]["x"]["max"]) == ("int8", "ci/out", [4, 32])
    assert {"--keep=first=fp16", "--data=ci/d.npz", "--no-engine"} <= set(made["command"])
    assert main(["convert", "--config=ci/trtamp.toml"]) == 0
    assert trtamp.inspect("ci/fixed.onnx")["inputs"]["x"]["shape"] == [2, 32]


def test_what_is_given_directly_wins_and_replaces_a_list(capsys):
    line = "compile --config ci/trtamp.toml --precision fp16 --keep second --maxShapes x:9x32 -o mine --json"
    assert main(line.split()) == 0
    assert json.loads(capsys.readouterr().out)["profiles"][0]["x"]["max"] == [9, 32]
    result = trtamp.compile(mlp(), config="ci/trtamp.toml", precision="fp16", keep="second")
    assert (types(result)["first"], types(result)["second"]) == ("fp16", "fp32")
    assert trtamp.Plan.load("mine/plan.json").nodes == result.plan.nodes


def test_a_list_of_data_is_files_and_never_texts():
    Path("a.toml").write_text('data = ["a.txt", "b.txt"]')
    assert trtamp.compile.from_config("a.toml") == {"data": [Path("a.txt"), Path("b.txt")]}


def test_pyproject_has_a_table_of_its_own():
    Path("pyproject.toml").write_bytes(b'\xef\xbb\xbf[project]\r\nname = "a"\r\n[tool.trtamp]\r\ndeny = "Relu,Add"\r\n')
    assert trtamp.compile.from_config("pyproject.toml") == {"deny": ["Relu", "Add"]}


@pytest.mark.parametrize("option", CompileOptions.declared(), ids=lambda each: each.name)
def test_every_option_is_a_key_under_its_flag_and_its_keyword(option):
    flag, keyword = option.flag, option.keyword
    value = 3 if flag.parse in (int, float) else "a:b=c"
    by_flag, by_keyword = (True, not option.default) if flag.metavar is None else (value, value)
    Path("a.toml").write_text(f"{option.name[2:]} = {json.dumps(by_flag)}")
    Path("b.toml").write_text(f"{keyword} = {json.dumps(by_keyword)}")
    found = trtamp.compile.from_config("a.toml")
    assert found == trtamp.compile.from_config("b.toml") and found[keyword] != option.default


@pytest.mark.parametrize("command", CONFIGURABLE)
def test_each_command_names_a_mistyped_key(capsys, command):
    Path("a.toml").write_text('precison = "int8"')
    assert main([command, "--config", "a.toml"]) == 2 and "'precison' is not an option" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('precison = "int8"', "Did you mean 'precision'"),
        ("precision = int8", "not valid TOML.*line 1"),
        ('engine = "false"', "true or false"),
        ("samples = 1.5", "a whole number"),
        ("tolerance = 0.99", "text in quotes"),
        ("engine = false\nno-engine = true", "the same option"),
        ('data = "new\\tables"', "single quotes"),
        ('[compil]\nprecision = "int8"', "Did you mean 'compile'"),
        ("[compile]\nsteps = 3", "not an option of compile"),
    ],
)
def test_a_wrong_file_is_refused_with_the_key(text, message):
    Path("a.toml").write_text(text)
    with pytest.raises(trtamp.InputError, match=message):
        trtamp.compile(mlp(), config="a.toml")


def test_a_missing_argument_is_named(capsys):
    Path("a.toml").write_text('model = "m.onnx"')
    assert main(["compile", "--config", "a.toml"]) == 2 and "--output is missing" in capsys.readouterr().err
