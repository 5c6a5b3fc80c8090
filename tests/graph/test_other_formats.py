import ast
import json
import pickle
import re
import zipfile
from pathlib import Path

import pytest

import trtamp


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def refusal(path):
    with pytest.raises(trtamp.InputError) as caught:
        trtamp.convert(path)
    assert "truncated" not in str(caught.value)
    return str(caught.value)


def test_safetensors_get_the_command_that_suits_their_folder():
    header = json.dumps({"w": {"dtype": "F32", "shape": [1], "data_offsets": [0, 4]}}).encode()
    (folder := Path("my model").resolve()).mkdir()
    (folder / "model.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    assert re.search("is a safetensors file.*torch.onnx.export", refusal(folder / "model.safetensors"))
    (folder / "config.json").write_text("{}")
    for path in (folder, folder / "model.safetensors"):
        assert f"`optimum-cli export onnx --model '{folder}' exported`" in refusal(path)


@pytest.mark.parametrize(
    ("head", "words"),
    [
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (b"\n<!DOCTYPE html>", "web page"),
        (b"\x1c\0\0\0TFL3", "tf2onnx"),
        (b"vtrt\0\0\0\0", "TensorRT engine"),
        (pickle.dumps({"weights": [1.0]}), "never unpickles"),
    ],
)
def test_a_file_is_known_by_its_bytes_whatever_its_name(head, words):
    Path("model.onnx").write_bytes(head)
    assert words in refusal("model.onnx")


class Marker:
    def __reduce__(self):
        return Path.touch, (Path("loaded"),)


@pytest.mark.parametrize("zipped", [True, False])
def test_a_checkpoint_is_never_loaded(zipped):
    torch = pytest.importorskip("torch")
    torch.save({"w": torch.ones(2), "marker": Marker()}, "model.pt", _use_new_zipfile_serialization=zipped)
    assert re.search("is a PyTorch checkpoint.*torch.onnx.export", refusal("model.pt"))
    assert not Path("loaded").exists()


def test_the_command_for_torchscript_quotes_the_path_and_names_a_pytorch_that_loads_it():
    with zipfile.ZipFile("it's.pt", "w") as archive:
        archive.writestr("model/data.pkl", b"")
        archive.writestr("model/constants.pkl", b"")
    message = refusal("it's.pt")
    assert ast.parse(message.split("`")[1]).body[0].value.args[0].args[0].value == "it's.pt" and "2.13" in message
