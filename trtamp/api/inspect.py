"""`trtamp.inspect`."""

from __future__ import annotations

import os
from pathlib import Path
from typing import Any

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import MANIFEST, MODEL, PLAN, Manifest
from trtamp.artifacts.plan import Plan
from trtamp.compiler.describe import tensor_info
from trtamp.errors import InputError
from trtamp.files import HUB, PathLike, digest_of, read_text
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.type_counts import census, census_by_graph, type_of


def inspect(path: ModelSource) -> dict[str, Any]:
    """Describe an ONNX model, an output folder, a plan or a calibration as plain data. "kind" says which it was."""
    if not isinstance(path, str | os.PathLike) or str(path).startswith(HUB):
        return _model(path)
    place = Path(path)
    if place.is_dir() or (
        (place.name == MANIFEST or place.suffix == ".engine") and place.with_name(MANIFEST).is_file()
    ):
        return _folder(place if place.is_dir() else place.parent)
    if place.suffix == ".engine":
        raise InputError(
            f"'{path}' has no {MANIFEST} beside it, and only a GPU can read a bare engine. Give its folder."
        )
    return _document(path) if place.suffix.lower() in (".json", ".cache", ".txt", ".table") else _model(path)


def _model(source: ModelSource) -> dict[str, Any]:
    model = load_model(source)
    nodes = model.nodes()
    return {
        "kind": "model",
        "sha256": model.digest,
        "opset": model.opset,
        "weight_bytes": model.weight_bytes(),
        "metadata": model.metadata,
        "inputs": {each.name: tensor_info(each).as_json() for each in model.inputs},
        "outputs": {each.name: tensor_info(each).as_json() for each in model.outputs},
        "operators": census(nodes),
        "operators_by_graph": census_by_graph(model),
        "nodes": {
            node.name: {"op": node.kind, "type": type_of(node), "outputs": [each.name for each in node.outputs]}
            for node in nodes
        },
    }


def _folder(folder: Path) -> dict[str, Any]:
    manifest = Manifest.load(folder / MANIFEST)
    present = {name for name in manifest.files if (folder / name).is_file()}
    altered = [
        name for name, file in manifest.files.items() if name not in present or digest_of(folder / name) != file.sha256
    ]
    found: dict[str, Any] = _model(folder / MODEL) | {
        "kind": "folder",
        "manifest": manifest.as_json(),
        "altered": altered,
    }
    if PLAN in present:
        found["plan"] = Plan.load(folder / PLAN).as_json()
        for name, decision in found["plan"]["nodes"].items():
            found["nodes"].get(name, {}).update(reason=decision.get("reason", ""))
    return found


def _document(path: PathLike) -> dict[str, Any]:
    if '"trtamp.plan"' in read_text(path, "file"):
        plan = Plan.load(path).as_json()
        return {"kind": "plan", "plan": plan, "nodes": plan["nodes"]}
    return Calibration.load(path).describe()
