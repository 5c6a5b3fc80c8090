"""A finished result, and the output folder that it becomes: whole or not at all."""

from __future__ import annotations

import os
import shutil
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import onnx

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import CALIBRATION, ENGINE, MANIFEST, MODEL, PLAN, REPORT, Manifest, StoredFile
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.verification import Verification
from trtamp.errors import InputError, listed
from trtamp.files import PathLike, Scratch, digest_of, replacing, writing
from trtamp.parallel import in_parallel
from trtamp.reporting.figures import Figures
from trtamp.reporting.report import render_report
from trtamp.reporting.summary import as_text, summary_rows


@dataclass(frozen=True)
class Result:
    """What `compile` or `build` made. Its files last as long as it does; `save` keeps them."""

    manifest: Manifest
    plan: Plan | None
    calibration: Calibration | None
    _scratch: Scratch
    _inputs: tuple[Path, ...]
    _figures: Figures

    @property
    def folder(self) -> Path:
        """Its files, in a temporary place."""
        return self._scratch.path

    @property
    def verification(self) -> Verification | None:
        return self.manifest.verification

    @property
    def model(self) -> onnx.ModelProto:
        """The typed ONNX model, read anew each time."""
        return onnx.load(self.folder / MODEL)

    @property
    def engine(self) -> bytes | None:
        return (self.folder / ENGINE).read_bytes() if self.manifest.engine else None

    def summary(self) -> str:
        return as_text(summary_rows(self.manifest))

    def __repr__(self) -> str:
        return self.summary()

    def amended(self, manifest: Manifest, calibration: Calibration | None) -> Result:
        """The same model and engine, described anew. This result gives way to the new one, which has its files."""
        for name in (MANIFEST, REPORT):
            (self.folder / name).unlink()
        return seal(self._scratch, manifest, self.plan, calibration, self._inputs, self._figures)

    def save(self, folder: PathLike) -> Path:
        """Write the output folder. It replaces only a folder that trtamp wrote."""
        check_destination(folder, self._inputs)
        with replacing(folder) as draft:
            draft.mkdir()
            for name in (*self.manifest.files, REPORT, MANIFEST):
                shutil.copyfile(self.folder / name, draft / name)
        return Path(folder)


def seal(
    scratch: Scratch,
    manifest: Manifest,
    plan: Plan | None,
    calibration: Calibration | None,
    inputs: tuple[Path, ...],
    figures: Figures | None = None,
) -> Result:
    """Add the documents to the model and engine in `scratch`. `inputs` are files that saving must not replace."""
    folder = scratch.path
    with writing(folder):
        if plan:
            plan.save(folder / PLAN)
        if calibration:
            calibration.save(folder / CALIBRATION)
        paths = sorted(folder.iterdir())
        digests = in_parallel(digest_of, paths)
        files = {
            path.name: StoredFile(bytes=path.stat().st_size, sha256=each)
            for path, each in zip(paths, digests, strict=True)
        }
        manifest = manifest.replace(files=files)
        figures = figures or Figures()
        (folder / REPORT).write_text(
            render_report(manifest, plan, figures), encoding="utf-8", errors="backslashreplace"
        )
        (folder / MANIFEST).write_text(manifest.dumps(), encoding="utf-8")
    return Result(manifest, plan, calibration, scratch, inputs, figures)


def failed_folder(folder: PathLike) -> Path:
    return Path(f"{os.path.abspath(folder)}.failed")


def check_destination(folder: PathLike, inputs: Iterable[Path]) -> None:
    """Refuse a folder whose replacement would lose anything of the user's."""
    path = Path(folder).resolve()
    with writing(folder):
        nearest = next(each for each in (path, *path.parents) if each.exists())
        if not nearest.is_dir():
            raise InputError(f"'{nearest}' is a file, and the output is a folder. Choose another with -o.")
        if not os.access(path.parent if nearest == path else nearest, os.W_OK):
            raise InputError(f"Cannot write '{folder}': permission denied. Choose another place.")
    if inside := [each for each in inputs if each.is_relative_to(path)]:
        raise InputError(
            f"Replacing '{folder}' would delete '{inside[0]}', an input of this run. Choose another with -o."
        )
    while nearest == path:
        with writing(folder):
            seen = path.stat()
            problem, now = _foreign_contents(path), path.stat()
        if not problem:
            return
        if (seen.st_ino, seen.st_ctime_ns) == (
            now.st_ino,
            now.st_ctime_ns,
        ):  # else another compile has just replaced it
            raise InputError(f"'{folder}' {problem}")


def _foreign_contents(path: Path) -> str | None:
    if not (names := set(os.listdir(path))):
        return None
    try:
        ours = {*Manifest.load(path / MANIFEST).files, REPORT, MANIFEST}
    except InputError:
        return "is not empty, and trtamp did not write it. Choose another with -o."
    if foreign := sorted(names - ours):
        return f"holds {listed(foreign)}, which trtamp did not write. Move that away, or choose another -o."
    return None
