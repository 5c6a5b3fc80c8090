import huggingface_hub
import onnx
import pytest
from kit import mlp

import trtamp
from trtamp.graph.hub import find_model


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A folder that plays the repository, and one that plays the cache."""
    remote, cache = tmp_path / "remote", tmp_path / "cache"
    (remote / "onnx").mkdir(parents=True)

    def listing(self, repository, revision):
        return [str(each.relative_to(remote)) for each in remote.rglob("*") if each.is_file()]

    def download(repository, name, revision):
        (cache / name).parent.mkdir(parents=True, exist_ok=True)
        (cache / name).write_bytes((remote / name).read_bytes())
        return cache / name

    def cached(repository, name, revision):
        return str(cache / name) if (cache / name).exists() else None

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", cached)
    return remote


@pytest.mark.parametrize(
    ("address", "files", "chosen"),
    [
        ("o/r", "onnx/model.onnx onnx/model_quantized.onnx onnx/text_model.onnx", "o/r/onnx/model.onnx"),
        ("o/r/", "net.onnx net_fp16.onnx net.int8.onnx README.md", "o/r/net.onnx"),
        ("o/r@v2", "model.onnx onnx/model.onnx", "o/r@v2/model.onnx"),
        ("o/r/onnx", "model.onnx onnx/other.onnx", "o/r/onnx/other.onnx"),
    ],
)
def test_a_repository_stands_for_its_usual_file(hub, address, files, chosen):
    for name in files.split():
        (hub / name).touch()
    assert str(find_model(f"hf://{address}")) == f"hf://{chosen}"


@pytest.mark.parametrize(
    ("address", "files", "message"),
    [
        ("o/r", "onnx/encoder.onnx onnx/decoder.onnx", "several ONNX files.*as in hf://o/r/onnx/decoder.onnx"),
        ("o/r", "config.json model.safetensors", "no ONNX file.*`optimum-cli export onnx --model o/r exported`"),
        ("o/r/model.safetensors", "config.json model.safetensors", "not an ONNX model.*optimum-cli"),
        ("o/r/model.safetensors", "onnx/model.onnx model.safetensors", "as in hf://o/r/onnx/model.onnx"),
        ("o/r", "weights.pth", "never unpickles.*torch.onnx.export"),
        ("o/r/gone", "model.onnx", "no file or folder 'gone'"),
    ],
)
def test_any_doubt_stops_before_a_download(hub, address, files, message):
    for name in files.split():
        (hub / name).touch()
    with pytest.raises(trtamp.InputError, match=message):
        trtamp.inspect(f"hf://{address}")
    assert not hub.with_name("cache").exists()


def test_weights_are_fetched_too_and_the_cache_serves_with_no_network(hub, monkeypatch):
    onnx.save(mlp(), hub / "onnx/model.onnx", save_as_external_data=True, location="weights")
    expected = trtamp.inspect(hub / "onnx/model.onnx")
    assert trtamp.inspect("hf://o/r") == expected

    def offline(*arguments, **keywords):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub.HfApi, "list_repo_files", offline)
    assert trtamp.inspect("hf://o/r") == expected
    with pytest.raises(trtamp.MachineError, match="Check the network"):
        trtamp.inspect("hf://o/r/elsewhere")
