"""Tells what a model is that is not ONNX, and how to export it. Only bytes and names are read: nothing is unpickled."""

from __future__ import annotations

import os
import shlex
import zipfile
from collections.abc import Collection
from pathlib import Path, PurePosixPath

from trtamp.errors import InputError, listed
from trtamp.files import PathLike

SAFETENSORS, CHECKPOINT, PICKLE = "a safetensors file", "a PyTorch checkpoint", "a Python pickle"
TORCHSCRIPT, EXPORTED_PROGRAM, ULTRALYTICS = "a TorchScript archive", "a torch.export program", "an Ultralytics model"
KERAS, TFLITE, TENSORFLOW, GGUF = "a Keras model", "a TensorFlow Lite model", "a TensorFlow model", "a GGUF file"
ENGINE, ORT, ARRAYS = "a TensorRT engine", "a model in ONNX Runtime's own format", "a file of NumPy arrays"
POINTER, PAGE = "a Git LFS pointer", "a web page"

SUFFIXES = {
    ".safetensors": SAFETENSORS,
    **dict.fromkeys((".pt", ".pth", ".ckpt", ".bin"), CHECKPOINT),
    **{".pt2": EXPORTED_PROGRAM, ".gguf": GGUF, ".tflite": TFLITE, ".h5": KERAS, ".keras": KERAS},
}
"""For a file on the Hub, whose bytes are not at hand."""

_MAGIC = (
    (4, b"\0\0\0\0{", SAFETENSORS),  # the length of a JSON header, in eight bytes
    (0, b"GGUF", GGUF),
    (0, b"\x89HDF", KERAS),
    (2, b"\0\0TFL3", TFLITE),  # without the zeros, these could be the name of an ONNX file's producer
    (2, b"\0\0ORTM", ORT),
    (1, b"trt", ENGINE),
    (0, b"\x93NUMPY", ARRAYS),
    (0, b"version https://git-lfs", POINTER),
    (0, b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20", CHECKPOINT),  # from before PyTorch 1.6
    *((0, bytes([0x80, protocol]), PICKLE) for protocol in (2, 3, 4, 5)),
)
_MEMBERS = {
    "constants.pkl": TORCHSCRIPT,
    "archive_format": EXPORTED_PROGRAM,
    "serialized_exported_program.json": EXPORTED_PROGRAM,
    "data.pkl": CHECKPOINT,
    "model.weights.h5": KERAS,
}
_SAVED_MODEL = "saved_model.pb"
_SEEN = 2**16
_BY_HAND = (
    "build its torch.nn.Module in Python, load the weights, and pass the module to trtamp.compile, or export it with "
    '`torch.onnx.export(module.eval(), (example,), "model.onnx")`.'
)
_ADVICE = {
    SAFETENSORS: f"It holds weights and no graph, so {_BY_HAND}",
    CHECKPOINT: f"trtamp never unpickles a file, so {_BY_HAND}",
    PICKLE: f"trtamp never unpickles a file. If it holds PyTorch weights, {_BY_HAND}",
    GGUF: "It holds weights for llama.cpp. Export the model that it was made from.",
    **dict.fromkeys((KERAS, TFLITE, TENSORFLOW), "Export it with the tf2onnx package."),
    ENGINE: "An engine cannot be turned back into a graph. Give the ONNX file that it was built from.",
    ORT: "Give the ONNX file that it was converted from.",
    ARRAYS: "Samples go after --data.",
    POINTER: "Fetch the real file with `git lfs pull`.",
    PAGE: "Download the file itself, and not the page that shows it.",
}


def refuse_other_formats(path: Path, shown: PathLike) -> None:
    """Raises if it is a folder, or a file in a format that is known not to be ONNX."""
    if path.is_dir():
        if models := [str(each) for pattern in ("*.onnx", "onnx/*.onnx") for each in sorted(path.glob(pattern))]:
            raise InputError(f"'{shown}' is a folder. Give the ONNX file in it: {listed(models)}.")
        advice = folder_advice(os.path.abspath(path), os.listdir(path))
        raise InputError(f"'{shown}' is a folder with no ONNX file. {advice}")
    if kind := _kind(path):
        configured = path.with_name("config.json").is_file()
        advice = _advice(kind, path, os.path.abspath(path.parent) if configured else None)
        raise InputError(f"'{shown}' is {kind}, not an ONNX model. {advice}")


def folder_advice(place: str, files: Collection[str]) -> str:
    """For a folder, or a repository on the Hub, that has these files."""
    paths = [PurePosixPath(name) for name in files]
    found = {TENSORFLOW if each.name == _SAVED_MODEL else SUFFIXES.get(each.suffix.lower()): each for each in paths}
    configured = any(each.name == "config.json" for each in paths)
    kind = next((each for each in (*SUFFIXES.values(), TENSORFLOW) if each in found), None)
    if kind is None:
        return "It has no weights either. Check the path."
    return f"It has {kind}. {_advice(kind, Path(found[kind]), place if configured else None)}"


def _kind(path: Path) -> str | None:
    with open(path, "rb") as file:
        head = file.read(64)
    if kind := next((kind for offset, magic, kind in _MAGIC if head.startswith(magic, offset)), None):
        return kind
    if head.startswith(b"PK\x03\x04"):
        return _archive_kind(path)
    if head.lstrip().lower().startswith((b"<!doctype html", b"<html")):
        return PAGE
    return TENSORFLOW if path.name == _SAVED_MODEL else None


def _archive_kind(path: Path) -> str | None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = {PurePosixPath(each.filename).name: each for each in archive.infolist()}
            kind = next((kind for name, kind in _MEMBERS.items() if name in members), None)
            if kind == CHECKPOINT and members["data.pkl"].compress_type == zipfile.ZIP_STORED:
                with archive.open(members["data.pkl"]) as stream:
                    return ULTRALYTICS if b"ultralytics.nn" in stream.read(_SEEN) else kind
    except (zipfile.BadZipFile, RuntimeError, ValueError, EOFError):
        return None
    return kind or (ARRAYS if any(name.endswith(".npy") for name in members) else None)


def _advice(kind: str, path: Path, repository: str | None) -> str:
    """`repository` has the weights and Hugging Face's config.json."""
    if repository and kind in (SAFETENSORS, CHECKPOINT):
        command = f"optimum-cli export onnx --model {shlex.quote(repository)} exported"
        # It would downgrade Transformers and its dependencies.
        install = "`pip install 'optimum-onnx[onnxruntime]'` in an environment of its own"
        return f"Export it with `{command}`, after {install}. Or {_BY_HAND}"
    name = str(path)
    commands = {
        TORCHSCRIPT: f'torch.onnx.export(torch.jit.load({name!r}), (example,), "model.onnx", dynamo=False)',
        EXPORTED_PROGRAM: f'torch.onnx.export(torch.export.load({name!r}), f="model.onnx")',
        ULTRALYTICS: f"yolo export {shlex.quote(f'model={name}')} format=onnx",
    }
    if kind in commands:
        how = f"`{commands[kind]}`" + " in PyTorch 2.13, which can still load it" * (kind == TORCHSCRIPT)
        return f"Loading it can run code, so trtamp does not. If you trust it, export it with {how}."
    return _ADVICE[kind]
