"""A finished result, and the output folder that it becomes: whole or not at all."""

from __future__ import annotations

import contextlib
import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import onnx

from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import (
    CALIBRATION,
    ENGINE,
    MANIFEST,
    MODEL,
    PLAN,
    REFINEMENT,
    REPORT,
    Manifest,
    StoredFile,
)
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.refinement import RefinementFindings
from trtamp.artifacts.verification import Verification
from trtamp.errors import TrtampError
from trtamp.files import PathLike, Scratch, digest_of, replacing, writing
from trtamp.parallel import in_parallel
from trtamp.reporting.destination import check_destination
from trtamp.reporting.figures import Figures
from trtamp.reporting.report import render_report
from trtamp.reporting.summary import summary_rows
from trtamp.reporting.text import as_text


@dataclass(frozen=True)
class Result:
    """What `compile` or `build` made. Its files last as long as it does; `save` keeps them."""

    manifest: Manifest
    plan: Plan | None
    calibration: Calibration | None
    _scratch: Scratch
    _inputs: tuple[Path, ...]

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

    def save(self, folder: PathLike) -> Path:
        """Write the output folder. It replaces only a folder that trtamp wrote."""
        check_destination(folder, self._inputs)
        with replacing(folder) as draft:
            draft.mkdir()
            for name in (*self.manifest.files, REPORT, MANIFEST):
                shutil.copyfile(self.folder / name, draft / name)
        return Path(folder)


@dataclass(frozen=True)
class Draft:
    """A model and its engine in a temporary folder, and all that is still to be written beside them."""

    scratch: Scratch
    manifest: Manifest
    failure: TrtampError | None = None
    plan: Plan | None = None
    calibration: Calibration | None = None
    refinement: RefinementFindings | None = None
    figures: Figures = field(default_factory=Figures)
    report: Path | None = None
    """An earlier report to keep, whose figures cannot be drawn again."""

    def described(self, **changes: Any) -> Draft:
        return replace(self, manifest=self.manifest.replace(**changes))

    def noting(self, notes: tuple[str, ...]) -> Draft:
        return self.described(notes=(*notes, *self.manifest.notes))

    def unless_failed(self) -> Draft:
        """For a draft that is only a step on the way. Its failure is raised as a result's would be."""
        if self.failure:
            self.seal()
        return self

    def seal(self, inputs: tuple[Path, ...] = ()) -> Result:
        """Write the documents. `inputs` are files that saving must not replace. A failure is raised with the result."""
        folder = self.scratch.path
        with writing(folder):
            if self.plan:
                self.plan.save(folder / PLAN)
            if self.calibration:
                self.calibration.save(folder / CALIBRATION)
            if self.refinement:
                (folder / REFINEMENT).write_text(self.refinement.dumps(), encoding="utf-8")
            paths = sorted(folder.iterdir())
            files = {
                path.name: StoredFile(bytes=path.stat().st_size, sha256=digest)
                for path, digest in zip(paths, in_parallel(digest_of, paths), strict=True)
            }
            manifest = self.manifest.replace(files=files, failure=self.failure and str(self.failure))
            if self.report:
                shutil.copyfile(self.report, folder / REPORT)
            else:
                report = render_report(manifest, self.plan, self.figures)
                (folder / REPORT).write_text(report, encoding="utf-8", errors="backslashreplace")
            (folder / MANIFEST).write_text(manifest.dumps(), encoding="utf-8")
        result = Result(manifest, self.plan, self.calibration, self.scratch, inputs)
        if self.failure:
            self.failure.result = result
            raise self.failure
        return result


def deliver(make: Callable[[], Draft], output: PathLike | None, inputs: tuple[Path, ...]) -> Result:
    """Make a result and save it to `output`. A failed one goes beside that, and leaves it untouched."""
    if output is None:
        return make().seal(inputs)
    check_destination(output, inputs)
    try:
        result = make().seal(inputs)
    except TrtampError as error:
        if error.result is not None:
            with contextlib.suppress(TrtampError):  # the first error is the one to report
                failed = error.result.save(f"{os.path.abspath(output)}.failed")
                error.add_note(f"The report and the ONNX file are in '{failed}'.")
        raise
    result.save(output)
    return result
