import numpy as np
import pytest

import trtamp
from trtamp.data.labels import read_labels
from trtamp.data.samples import read_samples
from trtamp.graph.model import Variable


def inputs(classes):
    return [Variable("x", np.dtype("float32"), ["N", classes])]


def scores(feed):
    """A model whose answer is the class that its input spells."""
    return [feed["x"]]


def folder(root, classes, files, limit=None):
    for name, label in files.items():
        (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        np.save(root / "data" / name, np.eye(classes, dtype=np.float32)[label])
    return read_samples(root / "data", inputs(classes), limit)


def from_text(root, text, samples, name="labels.txt"):
    (root / name).write_bytes(text.encode())
    return read_labels(root / name, samples, False).tolist()


@pytest.mark.parametrize(
    "text",
    [
        "2\n0\n1\n",
        "\ufeff2\r\n\r\n 0 \r\n1",
        "label\n2\n0\n1\n",
        "truth\n2\n0\n1\n",
        "2, 0, 1",
        "2 0 1\n",
        "2.000000000000000000e+00\n0.0\n001\n",
        ",label\n0,2\n1,0\n2,1\n",
        "id;Class\n7;2\n8;0\n9;1\n",
    ],
)
def test_a_list_of_labels_as_people_save_it(tmp_path, text):
    assert from_text(tmp_path, text, read_samples(np.eye(3), inputs(3))) == [2, 0, 1]


@pytest.mark.parametrize(
    "text",
    [
        "b/10.npy,1\na/x y.npy,2\nb/9.npy,0\nother.npy,1\n",
        '10.npy 1\n9.npy 0\n"x y.npy" 2\n',
        "file\tlabel\nC:\\data\\b\\9.npy\t0\nC:\\data\\b\\10.npy\t1\nC:\\data\\a\\x y.npy\t2\n",
        "label,id\n1,10\n0,9\n2,x y\n",
    ],
)
def test_rows_that_name_files_are_matched_by_name(tmp_path, text):
    samples = folder(tmp_path, 3, {"a/x y.npy": 2, "b/9.npy": 0, "b/10.npy": 1})
    assert from_text(tmp_path, text, samples) == [2, 0, 1]


def test_a_list_of_class_names_numbers_the_folders(tmp_path):
    samples = folder(tmp_path, 4, {"cat/a.npy": 3, "n02/a.npy": 1})
    assert from_text(tmp_path, "ant\nn02 bee, wasp\ndog\nCat\n", samples) == [3, 1]
    (tmp_path / "titled.txt").write_text("My animals\nant\nn02\ndog\ncat\n")
    with pytest.raises(trtamp.InputError, match="lists 5 classes, and the model has 4"):
        read_labels(tmp_path / "titled.txt", samples, False, scores)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("2\n0\n", "2 labels for 3 samples"),
        ("0\n2\n0\n1\n", "4 labels for 3 samples"),
        ("2\n-1\n1\n", "Line 2 .* '-1'"),
        ("2\n0.5\n1\n", "Line 2 .* '0.5'"),
        ("2\n1.000\n1\n", "Line 2 .* '1.000'"),
        ("cat\ndog\ncat\n", "holds names"),
        ("0,2\n1,0\n2,1\n", "which column"),
        ("", "no labels"),
    ],
)
def test_unclear_labels_are_refused(tmp_path, text, message):
    with pytest.raises(trtamp.InputError, match=message):
        from_text(tmp_path, text, read_samples(np.eye(3), inputs(3), 2))


def test_a_plain_list_is_refused_where_the_order_of_the_files_is_in_doubt(tmp_path):
    samples = folder(tmp_path, 3, {"9.npy": 0, "10.npy": 1})
    with pytest.raises(trtamp.InputError, match="files' order"):
        read_labels([0, 1], samples, False)
    with pytest.raises(trtamp.InputError, match=r"'10\.npy' exactly one label"):
        from_text(tmp_path, "9.npy,0\n11.npy,1\n", samples)


def test_labels_that_count_from_one_are_refused():
    with pytest.raises(trtamp.InputError, match="up to 3, and the model has 3 classes"):
        read_labels([1, 2, 3], read_samples(np.eye(3), inputs(3)), False, scores)


@pytest.mark.parametrize("order", [list(range(12)), sorted(range(12), key=str)])
def test_numbered_folders_are_read_the_way_that_the_model_was_trained(tmp_path, order):
    samples = folder(tmp_path, 12, {f"val/{name}/a.npy": order.index(name) for name in range(12)})
    assert read_labels(None, samples, False, scores).tolist() == [order.index(name) for name in range(12)]


@pytest.mark.parametrize(
    ("classes", "truth"),
    [(2, {"cat": 1, "dog": 0}), (2, {"day1": 0, "day2": 0}), (6, {"a": 0, "b": 1, "c": 2, "d": 3, "f": 5})],
    ids=["another order", "not classes", "a class is missing"],
)
def test_folders_that_are_not_the_models_classes_give_no_labels(tmp_path, classes, truth):
    samples = folder(tmp_path, classes, {f"{name}/{i}.npy": label for name, label in truth.items() for i in range(4)})
    assert read_labels(None, samples, False, scores) is None
    assert read_labels(None, samples, False) is None


def test_named_folders_must_be_all_of_the_classes(tmp_path):
    samples = folder(tmp_path, 3, {"cat/a.npy": 0, "dog/a.npy": 2})
    with pytest.raises(trtamp.InputError, match="gives 2 classes, and the model has 3"):
        read_labels("folders", samples, False, scores)
