"""Runs the guides' examples word for word, on a small image classifier."""

import re
from pathlib import Path

import kit
import numpy as np
import onnx
import pytest
from guides import ROOT, follow
from PIL import Image

import trtamp
from trtamp.polygraphy import DataFromFiles

LOADER = """import numpy as np

def load_data():
    for image in np.load("samples.npz")["image"][:8]:
        yield {"image": image[None]}
"""


@pytest.fixture
def desk(tmp_path, monkeypatch):
    """The files that the guides take for granted."""
    monkeypatch.chdir(tmp_path)
    source = kit.model(
        """(float[N,3,224,224] image) => (float[N,16] logits) {
            ["/stem/Conv"] a = Conv<strides=[16,16]>(image, stem)  r = Relu(a)  ["/body/Conv"] b = Conv(r, body)
            p = GlobalAveragePool(b)  f = Flatten(p)  ["/head/Gemm"] logits = Gemm(f, head) }""",
        stem=kit.weight(16, 3, 3, 3),
        body=kit.weight(16, 16, 1, 1),
        head=kit.weight(16, 16),
    )
    onnx.save(source, "model.onnx")
    Path("photos").mkdir()
    for index in range(32):
        Image.fromarray(kit.random.integers(0, 256, (3, 3, 3), np.uint8)).resize((60, 48)).save(f"photos/p{index}.png")
    images = np.concatenate([feed["image"] for feed in DataFromFiles(source, "photos", preprocess="imagenet")])
    np.savez("samples.npz", image=images)
    calibration = trtamp.calibrate(source, images, "model.cache")
    clipping = calibration.replace(scales=calibration.scales | {"r": calibration.scales["r"] / 50})
    onnx.save(kit.convert(source, "int8", calibration=clipping, placement="fused").model, "other.onnx")
    Path("loader.py").write_text(LOADER)
    return {"preprocessed_images": list(images)}


@pytest.mark.rtx
@pytest.mark.parametrize("page", ["first-engine", "debugging", "migrating", "precision"])
def test_a_guides_examples_run(page, desk):
    follow(page, desk)


def test_every_link_in_the_docs_leads_somewhere():
    def anchors(page):
        return {
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-")
            for each in re.findall(r"^#+ (.*)", page.read_text(), re.M)
        }

    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]
    links = [
        (page, *each) for page in pages for each in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text())
    ]
    targets = [(page.name, page.parent / (path or page.name), anchor) for page, path, anchor in links]
    assert links and not [
        each for each in targets if not each[1].exists() or (each[2] and each[2] not in anchors(each[1]))
    ]
