"""`trtamp.compare`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from trtamp.api.model_pair import CandidateSource, open_pair
from trtamp.artifacts.verification import Verification
from trtamp.data.decoding import Decoding
from trtamp.data.samples import Data
from trtamp.files import PathLike
from trtamp.graph.load import ModelSource
from trtamp.progress import Progress
from trtamp.serving.engine_check import engine_results, follows
from trtamp.verification.comparison import Comparison
from trtamp.verification.saved_outputs import batch_by_batch
from trtamp.verification.tolerance import ToleranceSpec


def compare(
    source: ModelSource,
    candidate: CandidateSource,
    data: Data,
    *,
    samples: int | None = None,
    preprocess: str | None = None,
    tokenizer: PathLike | None = None,
    labels: Any = None,
    tolerance: ToleranceSpec = None,
    engine: bool = True,
    ort_libraries: Sequence[PathLike] = (),
    plugin_libraries: Sequence[PathLike] = (),
    progress: bool | Progress = False,
) -> Comparison:
    """Judge a candidate from any tool against FP32: in the simulator, and as an engine where there is a GPU.

    `candidate` is an ONNX model, an output folder, a `Result` or an engine. Either side may instead be the outputs that
    Polygraphy saved for `data`. A candidate that is out of tolerance raises nothing: see `passed`.
    """
    decoding, stages = Decoding(preprocess, tokenizer), Progress.of(progress)
    pair = open_pair(
        source, candidate, data, samples, decoding, labels, tolerance, ort_libraries, plugin_libraries, stages
    )
    side, verifier, found = pair.candidate, pair.verifier, {}
    with pair.engine(engine) as opened:
        if opened:
            with stages.stage("run the engine"):
                found["engine"] = verifier.judge_outputs(engine_results(opened, pair.samples), "engine")
    if side.model:
        found["simulated"] = verifier.judge(side.model)
    if side.saved:
        results = zip(pair.samples, batch_by_batch(side.saved, pair.samples), strict=True)
        found["saved"] = verifier.judge_outputs(results, "saved")
    worst = (each.position for verdict in found.values() for each in verdict.worst_samples)
    return Comparison(
        # With no tolerance, an output that is missing, misshapen or not finite still fails.
        passed=all(each.passed is not False and not each.is_broken for each in found.values()),
        blame=blame(found.get("simulated"), found.get("engine")),
        sample_names={position: pair.samples.name(position) for position in worst},
        notes=tuple(pair.notes),
        **found,
    )


def blame(simulated: Verification | None, engine: Verification | None) -> str | None:
    if simulated and engine and engine.failures and not follows(engine, simulated):
        return "TensorRT"
    return (
        "rounding" if simulated and simulated.outputs and (simulated.failures or (engine and engine.failures)) else None
    )
