import json

import pytest
from kit import convert


@pytest.fixture
def compiled(tmp_path):
    """Compiles a model into a folder, by default in FP32, so that NumPy gives the right answers."""

    def make(source, name="out", precision="fp32", **options):
        convert(source, precision, output=tmp_path / name, **options)
        return tmp_path / name

    return make


@pytest.fixture
def edit_engine():
    """Changes what a folder's manifest says of its engine."""

    def edit(folder, **changes):
        manifest = json.loads((folder / "manifest.json").read_text())
        manifest["engine"] |= changes
        (folder / "manifest.json").write_text(json.dumps(manifest))

    return edit
