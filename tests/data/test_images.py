import struct
import zlib

import numpy as np
import pytest
from kit import convert, model, random
from PIL import Image

import trtamp
from trtamp.data.samples import read_samples
from trtamp.graph.model import Variable
from trtamp.options import DataOptions


def picture(height=20, width=30):
    return random.integers(0, 256, (height, width, 3), np.uint8)


def save(path, pixels, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    (pixels if isinstance(pixels, Image.Image) else Image.fromarray(pixels)).save(path, **options)


def read(folder, steps, shape=("N", 3, "H", "W"), dtype="float32", limit=None):
    return read_samples(folder, [Variable("x", np.dtype(dtype), list(shape))], limit, DataOptions(preprocess=steps))


def values(*arguments, **options):
    return np.concatenate([batch.without_repeats(batch.feed["x"]) for batch in read(*arguments, **options)])


def test_the_imagenet_preset_resizes_crops_and_normalizes_to_the_models_size(tmp_path):
    save(tmp_path / "a.png", pixels := picture(60, 90))
    expected = np.asarray(Image.fromarray(pixels).resize((48, 32), Image.BILINEAR))[2:30, 10:38] / 255
    expected = (expected - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    one_level = 1.01 / 255 / 0.224
    assert values(tmp_path, "imagenet", ("N", 28, 28, 3))[0] == pytest.approx(expected, abs=one_level)
    for steps in ("ImageNet", "resize=32, crop=28, mean=0.485,0.456,0.406, std=[0.229 0.224 0.225]"):
        assert values(tmp_path, steps, (2, 3, 28, 28))[0] == pytest.approx(expected.transpose(2, 0, 1), abs=one_level)


def test_a_letterbox_keeps_the_proportions_and_pads_with_grey(tmp_path):
    save(tmp_path / "a.png", np.full((10, 40, 3), (10, 20, 30), np.uint8))
    (found,) = values(tmp_path, "yolo,bgr", ("N", 3, 16, 16)) * 255
    assert pytest.approx(np.tile([30, 20, 10], (64, 1))) == found[:, 6:10].reshape(3, -1).T
    assert np.delete(found, range(6, 10), 1) == pytest.approx(114)


def test_a_model_that_takes_bytes_gets_them_unscaled(tmp_path):
    save(tmp_path / "a.png", pixels := picture())
    assert np.array_equal(values(tmp_path, "raw", (1, "H", "W", 3), "uint8")[0], pixels)
    assert np.array_equal(values(tmp_path, "raw,bgr", (1, "H", "W", 3), "uint8")[0], pixels[..., ::-1])
    assert np.array_equal(read(tmp_path, "raw", (3, 20, 30)).one()["x"], pixels.transpose(2, 0, 1))


def test_every_usual_kind_of_image_gives_its_colours(tmp_path):
    grey = np.full((8, 8), 100, np.uint8)
    plain = Image.fromarray(grey).convert("RGB")
    for name, image in {
        "upper.JPG": plain,
        "grey.png": grey,
        "alpha.png": plain.convert("RGBA"),
        "print.jpeg": plain.convert("CMYK"),
        "deep.png": grey.astype(np.uint16) * 257,
        "deep/er/palette.gif": plain.quantize(),
        "b.bmp": plain,
        "t.tiff": plain,
    }.items():
        save(tmp_path / name, image)
    save(tmp_path / "really_png.jpg", plain, format="PNG")
    (tmp_path / "__MACOSX").mkdir()
    for stray in ("Thumbs.db", ".DS_Store", "._upper.JPG", "notes.txt", "__MACOSX/a.jpg"):
        (tmp_path / stray).write_text("stray")
    (tmp_path / "deep/loop").symlink_to(tmp_path)
    assert values(tmp_path, "raw") == pytest.approx(np.full((9, 3, 8, 8), 100), abs=1)
    assert values(tmp_path, "raw", ("N", 1, 5, 5)) == pytest.approx(np.full((9, 1, 5, 5), 100), abs=1)


def test_a_photo_is_turned_as_its_exif_says(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    save(tmp_path / "a.png", pixels := picture(), exif=exif)
    assert np.array_equal(values(tmp_path, "raw", ("N", "H", "W", 3))[0], np.rot90(pixels, -1))


def test_only_images_drawn_from_across_the_folder_are_decoded(tmp_path):
    for index in range(12):
        save(tmp_path / f"{index // 4}/{index}.png", picture(4, 4 + index))
    (tmp_path / "0/1.png").write_text("never read")
    samples = read(tmp_path, "unit", limit=3)
    assert list(map(samples.name, samples.positions)) == ["0/0.png", "1/7.png", "2/9.png"]
    assert samples.shapes["x"] == ((1, 3, 4, 4), (1, 3, 4, 13))
    with pytest.raises(trtamp.InputError, match=r"Cannot decode the image '.*0/1\.png'"):
        read(tmp_path, "unit")


def test_a_folder_of_classes_compiles_with_its_labels(tmp_path):
    source = model(
        "(float[N,3,8,8] x) => (float[N,3] y) { p = GlobalAveragePool(x)  f = Flatten(p)  y = MatMul(f, a) }",
        a=np.float32([[0, 0, 9], [0, 9, 0], [9, 0, 0]]),
    )
    for index in range(24):
        pixels = picture() // 4
        pixels[..., index % 3] += 150
        save(tmp_path / ("red", "green", "blue")[index % 3] / f"{index}.png", pixels)
    assert convert(source, data=tmp_path, preprocess="unit").verification.outputs["y"].top1 == (1, 1)


@pytest.mark.parametrize("side", [13_300, 60_000])
def test_an_image_past_the_pixel_limit_is_refused_from_its_header(tmp_path, side):
    save(tmp_path / "a.png", picture())
    data = (tmp_path / "a.png").read_bytes()
    header = b"IHDR" + struct.pack(">II", side, side) + data[24:29]
    (tmp_path / "a.png").write_bytes(data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:])
    with pytest.raises(trtamp.InputError, match="past the limit of 175,000,000"):
        read(tmp_path, "imagenet")


@pytest.mark.parametrize(
    ("steps", "shape", "message"),
    [
        (None, ("N", 3, 8, 8), "holds images.*--preprocess"),
        ("imagnet", ("N", 3, 8, 8), "Did you mean 'imagenet'"),
        ("crop=6", ("N", 3, 8, 8), r"images of \(6, 6\)"),
        ("mean=123/116/103", ("N", 3, 8, 8), "add scale=1"),
        ("scale=255", ("N", 3, 8, 8), "Check scale"),
        ("std=0", ("N", 3, 8, 8), "Check scale"),
        ("imagenet", ("N", 1, 8, 8), "give one number"),
        ("unit", ("N", "A", "B", "C2"), "nchw or nhwc"),
        ("letterbox", ("N", 3, "H", "W"), "needs one"),
        ("resize=99999", ("N", 3, "H", "W"), "past the limit"),
        ("unit", ("N", 32), "not an image"),
    ],
)
def test_wrong_steps_are_named(tmp_path, steps, shape, message):
    save(tmp_path / "a.png", picture())
    with pytest.raises(trtamp.InputError, match=message):
        read(tmp_path, steps, shape)


def test_steps_are_not_silently_ignored_for_arrays():
    with pytest.raises(trtamp.InputError, match="--preprocess cannot apply"):
        read(np.zeros((2, 3, 8, 8), np.float32), "imagenet")


def test_one_set_may_be_images_and_the_other_arrays(tmp_path):
    source = model("(float[N,3,8,8] x) => (float[N,3,8,8] y) { y = Relu(x) }")
    for index in range(3):
        save(tmp_path / f"{index}.png", picture())
    arrays = random.random((5, 3, 8, 8), np.float32)
    for data, held, counts in [(tmp_path, arrays, (3, 5)), (arrays, tmp_path, (5, 3))]:
        result = convert(source, data=data, eval_data=held, preprocess="unit")
        assert (result.calibration.samples, result.verification.samples) == counts
    with pytest.raises(trtamp.InputError, match="--preprocess cannot apply"):
        convert(source, data=arrays, eval_data=arrays, preprocess="unit")
