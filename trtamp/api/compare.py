"""`trtamp.compare`."""

from __future__ import annotations

from typing import Any

from trtamp.api.model_pair import CandidateSource, open_pair
from trtamp.artifacts.verification import Verification
from trtamp.config import configurable
from trtamp.data.samples import Data
from trtamp.options import CompareOptions
from trtamp.progress import Progress
from trtamp.serving.engine_check import engine_results, follows
from trtamp.torch_export import ModelOrModule
from trtamp.verification.comparison import Comparison
from trtamp.verification.saved_outputs import batch_by_batch


@configurable(CompareOptions)
def compare(
    source: ModelOrModule,
    candidate: CandidateSource,
    data: Data,
    *,
    progress: bool | Progress = False,
    **options: Any,
) -> Comparison:
    """Measure a candidate from any tool against FP32: in the simulator, and as an engine where there is a GPU.

    `candidate` is an ONNX model, an output folder, a `Result` or an engine. Either side may instead be the outputs that
    Polygraphy saved for `data`. A candidate that is out of tolerance raises nothing: see `passed`.
    `options` are the fields of `CompareOptions`.
    """
    chosen, stages = CompareOptions.of({**options, "data": data}), Progress.of(progress)
    pair = open_pair(source, candidate, chosen, stages)
    side, verifier, found = pair.candidate, pair.verifier, {}
    with pair.engine(chosen.engine) as opened:
        if opened:
            with stages.stage("run the engine"):
                found["engine"] = verifier.verify_outputs(engine_results(opened, pair.source, pair.samples), "engine")
    if side.model:
        found["simulated"] = verifier.verify(side.model)
    if side.saved:
        results = zip(pair.samples, batch_by_batch(side.saved, pair.samples), strict=True)
        found["saved"] = verifier.verify_outputs(results, "saved")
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
