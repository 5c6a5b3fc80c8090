from collections import OrderedDict
from pathlib import Path

import numpy as np
import pytest
from kit import run, sqnr
from PIL import Image

import trtamp
from trtamp.options import DataOptions

torch = pytest.importorskip("torch")
pytest.importorskip("onnxscript")
from torch import nn  # noqa: E402
from torch.utils.data import DataLoader, TensorDataset  # noqa: E402

from trtamp.torch_export.axes import dynamic_axes  # noqa: E402
from trtamp.torch_export.export import read_for_module  # noqa: E402


@pytest.fixture(autouse=True)
def _seeded(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


def net(forward, **layers):
    module = type("Net", (nn.Module,), {"forward": forward})()
    for name, layer in {"fc": nn.Linear(16, 16), **layers}.items():
        module.add_module(name, layer)
    return module


def classifier(channels=3):
    stem = nn.Sequential(nn.Conv2d(channels, 16, 3), nn.BatchNorm2d(16), nn.ReLU(), nn.AdaptiveAvgPool2d(1))
    return nn.Sequential(OrderedDict(stem=stem, flat=nn.Flatten(), drop=nn.Dropout(), head=nn.Linear(16, 4)))


def declared(module, data, **options):
    flat, sets = read_for_module(module.eval(), DataOptions(data=data, **options))
    axes, feed = dynamic_axes(sets, []), sets["data"].one()
    shapes = {name: [axes.get((name, axis), size) for axis, size in enumerate(feed[name].shape)] for name in flat.names}
    return sets["data"].count, shapes


def test_a_module_in_training_compiles_from_a_generator_and_is_left_as_it_was(capfd):
    module, images = classifier(), torch.randn(64, 3, 8, 8)
    before = {name: each.clone() for name, each in module.state_dict().items()}
    result = trtamp.compile(module, "out", data=iter(images.split(8)), keep="/stem/0/*", engine=False)
    assert module.training and all(torch.equal(each, before[name]) for name, each in module.state_dict().items())
    assert result.verification.passed and result.plan.nodes["/stem/0/Conv"].type == "fp32"
    assert result.manifest.inputs["input"].shape == ("batch", 3, 8, 8) and "Exported from" in result.summary()
    assert sqnr(module.eval()(images[:5]).detach().numpy(), run(result.model, {"input": images[:5].numpy()})[0]) > 50
    assert b".py" not in Path("out/model.onnx").read_bytes() and capfd.readouterr() == ("", "")
    # The same export again, so a plan is not stale.
    assert trtamp.compile(module, data=images, plan="out/plan.json", engine=False).plan.nodes == result.plan.nodes


def test_lengths_that_vary_together_are_one_dynamic_axis_and_outputs_keep_their_names():
    module = net(
        lambda self, x, mask: {"x": (self.fc(x) * mask[..., None]).cumsum(-2), "none": None, "half": x[:, ::2]}
    ).bfloat16()
    data = [{"mask": torch.ones(n), "x": torch.randn(n, 16), "id": "a", "label": 1} for n in (3, 5, 9)]
    trtamp.convert(module, "m.onnx", data=data)
    found = trtamp.inspect("m.onnx")
    shapes = {name: each["shape"] for name, each in (found["inputs"] | found["outputs"]).items()}
    assert shapes.pop("half") == ["batch", "half_dim1", 16]
    assert shapes == {"x": ["batch", "x_dim1", 16], "mask": ["batch", "x_dim1"], "x_output": ["batch", "x_dim1", 16]}
    assert module.fc.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    "form",
    [
        lambda x, y: x,
        lambda x, y: {"input": x.double().numpy(), "labels": y},
        lambda x, y: list(x),
        lambda x, y: TensorDataset(x, y),
        lambda x, y: DataLoader(TensorDataset(x, y), 5),
        lambda x, y: [({"input": part}, labels) for part, labels in zip(x.split(4), y.split(4), strict=True)],
        lambda x, y: np.savez("d.npz", x.numpy()) or "d.npz",
        lambda x, y: [np.save(f"{index}.npy", each.numpy()) for index, each in enumerate(x)] and ".",
    ],
)
def test_every_form_of_data_gives_the_same_input(form):
    data = form(torch.randn(12, 1, 8, 6), torch.arange(12))
    assert declared(classifier(1), data) == (12, {"input": ["batch", 1, 8, 6]})


def test_a_sequence_with_no_batch_axis_is_not_taken_for_a_batch():
    data = [torch.randn(n, 16) for n in (3, 4)]
    assert declared(nn.TransformerEncoderLayer(16, 2, 8, batch_first=True), data)[0] == 2
    assert declared(nn.Linear(16, 16), data) == (7, {"input": ["batch", 16]})


def test_images_get_the_channels_of_the_first_layer():
    Image.new("RGB", (20, 30)).save("a.png")
    assert declared(classifier(1), ".", preprocess="unit,resize=8x6") == (1, {"input": ["batch", 1, 8, 6]})


@pytest.mark.parametrize("table", ["token_type_embeddings", "other"])
def test_text_gets_token_types_only_where_the_module_has_a_table_for_them(table):
    tokenizer = Path("tokenizer")
    tokenizer.mkdir()
    (tokenizer / "vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\na")
    (tokenizer / "tokenizer_config.json").write_text("{}")
    module = net(
        lambda self, input_ids=None, token_type_ids=None, attention_mask=None, labels=None: input_ids,
        **{table: nn.Embedding(2, 2)},
    )
    names = ["input_ids", "attention_mask", *["token_type_ids"] * (table != "other")]
    assert declared(module, ["a", "a a"], tokenizer=tokenizer)[1] == {
        name: ["batch", "input_ids_dim1"] for name in names
    }


def test_a_module_for_one_sample_gets_a_fixed_batch():
    result = trtamp.compile(
        net(lambda self, x: self.fc(x.view(1, 16))), data=iter(torch.randn(64, 1, 16)), engine=False
    )
    assert result.manifest.inputs["x"].shape == (1, 16) and "fixed at 1" in result.summary()


@pytest.mark.parametrize(
    ("forward", "message"),
    [
        (
            lambda self, x: self.fc(x) * (2 if x.shape[0] > 20 else 1),
            r"differs from the module: on x float32\[21, 16\]",
        ),
        (lambda self, x: self.fc(x) * (2 if x.shape[0] == 1 else 1), r"differs from the module: on x float32\[1, 16\]"),
        (lambda self, x: self.fc(x) if x.sum() > 0 else x, "cannot export"),
        (lambda self, x: self.fc(x[:, 1:]), "module fails on x float32"),
        (lambda self, x, y: x, "forward takes 'x', 'y'"),
        (lambda self, x: None, "returns no tensor"),
    ],
)
def test_an_export_that_would_not_be_the_module_is_refused(capfd, forward, message):
    with pytest.raises(trtamp.InputError, match=message):
        trtamp.compile(net(forward), data={"x": torch.randn(64, 16)}, engine=False)
    assert capfd.readouterr() == ("", "")


def test_a_module_needs_data():
    with pytest.raises(trtamp.InputError, match="data="):
        trtamp.compile(classifier())
    with pytest.raises(trtamp.InputError, match=r"trtamp\.convert\(module"):
        trtamp.estimate(classifier())
