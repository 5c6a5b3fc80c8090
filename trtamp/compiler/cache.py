"""Takes the calibration of an earlier compile, where the model, the data and the options that shape it are the same."""

from __future__ import annotations

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from trtamp import __version__
from trtamp.artifacts.calibration import Calibration
from trtamp.artifacts.manifest import CALIBRATION, MANIFEST, PLAN, REFINEMENT, Manifest, Recipe
from trtamp.artifacts.plan import Cause, Decision, Plan
from trtamp.artifacts.refinement import RefinementFindings
from trtamp.compiler.search.trials import PER_TOKEN, RUNGS
from trtamp.compiler.setup import Setup
from trtamp.errors import InputError
from trtamp.files import PathLike, digest_of, reading
from trtamp.flags import Stage
from trtamp.numerics import FORMATS, QUANTIZED
from trtamp.pipeline.calibrations import for_the_pipeline


@dataclass(frozen=True)
class Earlier:
    recipe: Recipe
    calibration: Calibration
    plan: Plan
    refinement: RefinementFindings | None
    fallbacks: dict[str, Decision]
    """What its search made fall back, if that was for the same tolerance."""


def recipe_of(setup: Setup, unprofitable: Iterable[str]) -> Recipe | None:
    """None for a compile that has no calibration of its own to leave behind."""
    options, samples = setup.options, setup.data_split.calibration
    if samples is None or samples.generated or not isinstance(options.calibrator, str | None):
        return None
    pins = tuple(f"{pin}={pin.type}" for pin in setup.request.pins)
    if setup.request.max_size:  # its choice would rest on weights that were rounded for the last one
        return None
    parts = [
        *(__version__, setup.source.digest, setup.precision, setup.model.opset, setup.plugins.kept),
        sorted(options.words(Stage.CALIBRATION)),
        [node.name for node in setup.model.nodes()],
        sorted(unprofitable),
        [f"{pin}={pin.type}" for pin in setup.request.pins if pin.type in QUANTIZED],
        samples.hashes[samples.chosen].tolist(),
        *([setup.pipeline.as_json()] if setup.pipeline else []),
        # Such weights are rounded for the mix of formats that these lead to.
        *([setup.tolerance.text, pins] if FORMATS[setup.precision].weights_only else []),
    ]
    return Recipe(fingerprint=hashlib.sha256(repr(parts).encode()).hexdigest(), pins=pins)


def find_earlier(setup: Setup, recipe: Recipe | None, output: PathLike | None) -> Earlier | None:
    """In the output folder, or beside `--calibration`. Pins may have been added since, but none dropped."""
    given = setup.options.calibration
    if isinstance(given, str | os.PathLike):
        folder = Path(given).parent if Path(given).name == CALIBRATION else None
    else:
        folder = Path(output) if output is not None and given is None else None
    if folder is None or recipe is None or not setup.options.reuse:
        return None
    try:
        with reading(folder, "folder"):
            return _read(folder, setup, recipe)
    except InputError:  # it is not ours, or is damaged, or another compile is replacing it
        return None


def _read(folder: Path, setup: Setup, wanted: Recipe) -> Earlier | None:
    manifest = Manifest.load(folder / MANIFEST)
    recipe = manifest.calibration.recipe if manifest.calibration else None
    if recipe is None or recipe.fingerprint != wanted.fingerprint or not set(recipe.pins) <= set(wanted.pins):
        return None
    plan, calibration = Plan.load(folder / PLAN), Calibration.load(folder / CALIBRATION)
    refinement = RefinementFindings.load(folder / REFINEMENT) if REFINEMENT in manifest.files else None
    names = manifest.files.keys() & {PLAN, CALIBRATION, REFINEMENT}
    if any(digest_of(folder / name) != manifest.files[name].sha256 for name in names):
        return None
    same = (
        manifest.verification and manifest.verification.tolerance == setup.tolerance.text and not setup.tolerance.check
    )
    fallbacks = {
        name: RUNGS.get(each.type, PER_TOKEN)
        if each.is_quantized
        else Decision(
            type="fp32" if each.type == "fp32" else "fp16",
            fp32_sums=each.fp32_sums,
            cause=each.cause,
            reason=each.reason,
        )
        for name, each in plan.nodes.items()
        if same and each.cause is Cause.TOLERANCE
    }
    return Earlier(recipe, for_the_pipeline(calibration, setup.pipeline), plan, refinement, fallbacks)
