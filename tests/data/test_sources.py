import base64
import json
import zipfile

import numpy as np
import pytest
from kit import normal
from onnx import numpy_helper
from polygraphy.comparator import RunResults
from polygraphy.json import save_json

import trtamp
from trtamp.data.labels import read_labels
from trtamp.data.readers.polygraphy_json import read_saved_outputs
from trtamp.data.samples import read_samples
from trtamp.graph.model import Variable


def variables(dtype="float32", **shapes):
    return [Variable(name, np.dtype(dtype), list(shape)) for name, shape in shapes.items()]


X = variables(x=("N", 4))


def joined(samples, name="x"):
    return np.concatenate([batch.without_repeats(batch.feed[name]) for batch in samples])


def test_a_folder_mixes_samples_and_batches_in_natural_order(tmp_path):
    x = normal(6, 4)
    np.save(tmp_path / "1.npy", x[0].astype(np.float64))
    np.savez(tmp_path / "2.npz", x[1:3])
    np.savez_compressed(tmp_path / "10.npz", x=x[3:])
    np.save(tmp_path / "labels.npy", np.arange(6))
    (tmp_path / "README.md").write_text("stray")
    samples = read_samples(tmp_path, X)
    assert np.array_equal(joined(samples), x)
    assert [samples.name(0), samples.name(4)] == ["1.npy", "10.npz, sample 1"]
    assert np.array_equal(joined(read_samples(tmp_path, X, 3)), x[[0, 3, 5]])


@pytest.mark.parametrize("period", [2, 4, 5, 10])
def test_a_draw_does_not_fall_in_step_with_classes_that_take_turns(period):
    drawn = read_samples(normal(2000, 4), X, 100).positions
    assert np.array_equal(drawn // 20, np.arange(100))
    assert np.bincount(drawn % period, minlength=period).min() >= 40 / period


def test_files_of_differing_shapes_keep_them(tmp_path):
    for length in (3, 5, 8):
        np.savez(tmp_path / f"{length}.npz", ids=np.arange(length, dtype=np.int32), mask=np.ones(length))
    samples = read_samples(tmp_path, variables("int64", ids=("N", "T"), mask=("N", "T")))
    assert [batch.feed["ids"].tolist() for batch in samples] == [[list(range(length))] for length in (3, 5, 8)]
    assert samples.shapes["mask"] == ((1, 3), (1, 8))


def test_fractions_are_not_taken_for_integers():
    with pytest.raises(trtamp.InputError, match="values that int64 cannot"):
        read_samples(np.full((2, 4), 0.5), variables("int64", x=("N", 4)))


def test_files_named_after_the_inputs_belong_together(tmp_path):
    a, b = normal(5, 4), normal(5, 2)
    np.save(tmp_path / "a.npy", a)
    np.save(tmp_path / "b.npy", b)
    samples = read_samples(tmp_path, variables(a=("N", 4), b=("N", 2)))
    assert np.array_equal(joined(samples, "a"), a) and np.array_equal(joined(samples, "b"), b)


@pytest.mark.parametrize("names", [("", ""), ("b", "a")])
def test_onnx_test_data_sets_go_by_name_or_else_by_order(tmp_path, names):
    arrays = normal(3, 2, 1, 4)
    for index, pair in enumerate(arrays):
        (folder := tmp_path / f"test_data_set_{index}").mkdir()
        (folder / "output_0.pb").write_bytes(b"never read")
        for slot, name in enumerate(names):
            (folder / f"input_{slot}.pb").write_bytes(numpy_helper.from_array(pair[slot], name).SerializeToString())
    samples = read_samples(tmp_path, variables(a=(1, 4), b=(1, 4)))
    assert np.array_equal(joined(samples, "a"), arrays[:, int(names[1] == "a"), 0])
    assert samples.name(2) == "test_data_set_2"


def test_a_data_loader_is_drawn_from_evenly_with_its_labels():
    torch = pytest.importorskip("torch")
    x, fetched = normal(100, 4), []

    class Sorted(torch.utils.data.Dataset):
        def __len__(self):
            return 100

        def __getitem__(self, index):
            fetched.append(index)
            return torch.tensor(x[index]), index // 25

    for data in (torch.utils.data.DataLoader(Sorted(), 3), Sorted()):
        fetched.clear()
        samples = read_samples(data, X, 4)
        assert [each // 25 for each in fetched] == [0, 1, 2, 3] and np.array_equal(joined(samples), x[fetched])
        assert read_labels(None, samples, True)[samples.positions].tolist() == [0, 1, 2, 3]
    shuffled = read_samples(torch.utils.data.DataLoader(Sorted(), 8, shuffle=True), variables(x=(8, 4)))
    order = [np.flatnonzero((x == row).all(1))[0] for row in joined(shuffled)]
    assert read_labels(None, shuffled, False).tolist() == [index // 25 for index in order]
    with pytest.raises(trtamp.InputError, match="shuffles"):
        read_labels(np.arange(100) // 25, shuffled, False)


@pytest.mark.parametrize("name", ["inputs.json", "folder"])
def test_polygraphys_saved_inputs(tmp_path, name):
    x = normal(6, 4)
    feeds = [{"x": x[:2]}, {"x": np.asfortranarray(x[2:])}]
    save_json(feeds, str(tmp_path / "inputs.json"))
    for index, feed in enumerate(feeds):
        save_json(feed, str(tmp_path / f"folder/{index:010}.json"))
    assert np.array_equal(joined(read_samples(tmp_path / name, X)), x)


def test_polygraphys_saved_outputs(tmp_path):
    y, results = normal(2, 3, 4), RunResults()
    results.add([{"y": each} for each in y], runner_name="onnxrt")
    results.save(str(tmp_path / "outputs.json"))
    for index, part in enumerate(results.split()):
        part.save(str(tmp_path / f"folder/{index}.json"))
    for name in ("outputs.json", "folder"):
        ((runner, outputs),) = read_saved_outputs(tmp_path / name).items()
        assert runner == "onnxrt" and np.array_equal([each["y"] for each in outputs], y)
    with pytest.raises(trtamp.InputError, match="not what Polygraphy's --save-inputs writes"):
        read_samples(tmp_path / "outputs.json", X)


def test_pickles_in_polygraphys_files_are_refused(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    payload = base64.b64encode((tmp_path / "objects.npy").read_bytes()).decode()
    for kind, key in (("Tensor", "tensor"), ("ndarray", "array")):
        (tmp_path / "a.json").write_text(json.dumps([{"x": {key: payload, "polygraphy_class": kind}}]))
        for read in (read_saved_outputs, lambda path: read_samples(path, X)):
            with pytest.raises(trtamp.InputError, match="never loads"):
                read(tmp_path / "a.json")


def test_a_data_loader_script(tmp_path, capsys):
    (tmp_path / "loader_width.py").write_text("WIDTH = 4")
    (tmp_path / "loader.py").write_text(
        "import itertools, numpy as np\n"
        "from loader_width import WIDTH\n"
        "def load_data():\n"
        "    print('loading')\n"
        "    return ({'x': np.full((1, WIDTH), step, np.float32)} for step in itertools.count())\n"
        "def broken():\n"
        "    yield 1 / 0\n"
    )
    assert joined(read_samples(tmp_path / "loader.py", X, 3))[:, 0].tolist() == [0, 1, 2]
    assert capsys.readouterr().out == ""
    for function, message in (("broken", "line 7: ZeroDivisionError"), ("absent", "no function 'absent'")):
        with pytest.raises(trtamp.InputError, match=message):
            read_samples(f"{tmp_path}/loader.py:{function}", X)


@pytest.mark.parametrize(
    ("shape", "message"), [((2**40, 4), "declares float32"), ((2**40, 0), "no samples"), ((-1, 4), "declares float32")]
)
def test_a_header_that_declares_more_than_its_file_has_is_refused(tmp_path, shape, message):
    with open(tmp_path / "a.npy", "wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "<f4", "fortran_order": False, "shape": shape})
    with pytest.raises(trtamp.InputError, match=message):
        read_samples(tmp_path / "a.npy", variables(x=("N", "M")))


def test_an_archive_that_expands_past_the_limit_is_refused(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", b"")
        archive.getinfo("x.npy").file_size = 2**34
    with pytest.raises(trtamp.InputError, match="past the limit of 8 GiB and 100 times"):
        read_samples(tmp_path / "a.npz", X)


@pytest.mark.parametrize(("name", "message"), [("a.tar", "Unpack it"), ("a.csv", "--tokenizer"), ("", "no arrays")])
def test_a_path_that_needs_something_else_says_what(tmp_path, name, message):
    (tmp_path / (name or "notes.md")).write_text("text")
    with pytest.raises(trtamp.InputError, match=message):
        read_samples(tmp_path / name, X)
