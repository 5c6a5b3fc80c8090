"""`trtamp.debug`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from trtamp.api.compare import blame
from trtamp.api.model_pair import CandidateSource, ModelPair, open_pair
from trtamp.artifacts.verification import Verification
from trtamp.config import configurable
from trtamp.data.samples import Data, Samples
from trtamp.debugging.bisect_engine import first_departure
from trtamp.debugging.diagnosis import Diagnosis, EngineFault, tabulate
from trtamp.debugging.effective_weights import mend_axes, store_weights
from trtamp.debugging.repro import check_reproduction_folder, write_reproduction
from trtamp.debugging.suggest_pins import Curer, cure_order, fit_for_fp16
from trtamp.debugging.suspects import MOST_MEASURED, describe, measure_effects, rank
from trtamp.debugging.undo_smoothing import with_same_smoothing
from trtamp.errors import InputError, listed
from trtamp.files import PathLike, files_read, input_files
from trtamp.graph.model import Model
from trtamp.graph.split_scales import join_weight_scales
from trtamp.graph.type_counts import has_quantizers, types_in
from trtamp.options import CompareOptions
from trtamp.passes.batch_norm import fold_batch_norms
from trtamp.passes.context import Context
from trtamp.passes.einsum import einsums_to_matmuls
from trtamp.passes.fold_constants import fold_constants
from trtamp.passes.integer_ops import rewrite_integer_operators
from trtamp.passes.opset import convert_opset
from trtamp.passes.qdq_repair import standardise_quantizers
from trtamp.passes.speedups import speedups_of
from trtamp.passes.standard import prepare_graph
from trtamp.progress import Progress
from trtamp.serving.engine_check import engine_results, follows
from trtamp.torch_export import ModelOrModule
from trtamp.verification.layerwise.match_tensors import Pairing, pair_tensors
from trtamp.verification.layerwise.trace import Tracer
from trtamp.verification.reference import Reference
from trtamp.verification.verifier import Verifier

_WORST_TRACED, _USUAL_TRACED = 2, 2
_STEERING_SAMPLES = 24


@configurable(CompareOptions)
def debug(
    source: ModelOrModule,
    candidate: CandidateSource,
    data: Data,
    *,
    cure: bool = True,
    reproduce: PathLike | None = None,
    progress: bool | Progress = False,
    **options: Any,
) -> Diagnosis:
    """Find the layers to blame for a candidate's error, their causes, and pins that are verified to cure it.

    `candidate` is an ONNX model from any tool, an output folder or a `Result`. `reproduce` is a folder for the worst
    layer of both models and its inputs. `options` are the fields of `CompareOptions`.
    """
    chosen, stages = CompareOptions.of({**options, "data": data}), Progress.of(progress)
    if reproduce is not None:
        check_reproduction_folder(reproduce, (*files_read(source, chosen), *input_files(candidate)))
    pair = open_pair(source, candidate, chosen, stages)
    typed = pair.candidate.model
    if typed is None or typed is pair.source:
        raise InputError("debug looks inside both graphs. Give the FP32 ONNX file, and an ONNX file or output folder.")
    wrong_axes, invalid = mend_axes(typed)
    store_weights(typed)
    verdict = pair.verifier.verify(typed)
    traced = _with_worst(pair.samples, verdict, _WORST_TRACED, _USUAL_TRACED)
    with stages.stage("pair"):
        tracer = Tracer(_paired(pair.source, typed), [batch.feed for batch in replace(traced, joins=False)])
        tracer.drop_strangers()
    pairing = tracer.pairing
    if not pairing.twins:
        raise InputError("The two models share no tensor, not even an output. Give a candidate made from this source.")
    with stages.stage("trace", len(pairing.twins), "tensor") as advance:
        traces = tracer.trace(advance)
    rows = tabulate(pairing, traces)
    misplaced = {
        name: wrong_axes[each.name]
        for name in (pairing.twins if wrong_axes else ())
        for node in pairing.candidate_nodes(name)
        for each in node.outputs
        if each.name in wrong_axes
    }
    few = Verifier.measuring(pair.source, traced)
    with stages.stage("weigh", MOST_MEASURED, "layer") as advance:
        effects = measure_effects(pairing, traces, few, advance)
    ranked = rank(traces, effects, misplaced, verdict)
    with stages.stage("explain"):
        suspects = describe(tracer, traces, rows, ranked, effects, misplaced)
    if reproduce is not None and suspects:
        write_reproduction(tracer, suspects[0].tensor, reproduce)
    del tracer
    if invalid:
        complaint = f"the weight scales of {listed(invalid)} do not fit; these errors are with their axis corrected"
        verdict = verdict.replace(passed=False, failures=(complaint, *verdict.failures), excess=max(verdict.excess, 1))
    found = None
    if cure and verdict.failures and ranked:
        order, counts = cure_order(pairing, rows, ranked, suspects, verdict)
        halved, pinnable = fit_for_fp16(pairing, rows), _pinnable(pair.source, typed)
        trials = order, counts, _steering(pair, verdict), pair.verifier
        found = Curer(pairing, halved, pinnable).find(*trials)
        if found is None and halved:  # the tolerance is finer than FP16
            found = Curer(pairing, (), pinnable).find(*trials)
    on_gpu, fault = _on_gpu(pair, typed, verdict, chosen.engine)
    wrong = (row for name, row in rows.items() if traces[name].total.noise == float("inf"))
    return Diagnosis(
        verification=verdict,
        traced_samples=tuple(map(traced.name, traced.positions)),
        first_non_finite=next(wrong, None),
        suspects=tuple(suspects),
        cure=found,
        engine=on_gpu,
        engine_fault=fault,
        layers=tuple(rows.values()),
        notes=tuple(pair.notes),
        seconds=stages.seconds,
    )


def _with_worst(samples: Samples, verdict: Verification, worst: int, usual: int) -> Samples:
    return samples.at([*(each.position for each in verdict.worst_samples[:worst]), *samples.spread(usual).positions])


def _paired(source: Model, typed: Model) -> Pairing:
    """Both in one opset, so that layers can pass between them, and with the rewrites that the candidate has had."""
    reference, candidate = source.copy(), typed.copy()
    if has_quantizers(candidate):
        join_weight_scales(candidate)
        standardise_quantizers(candidate, Context())
        rewrite_integer_operators(candidate, Context())
    fold_constants(reference)
    kept = Context(spare={node.name for node in candidate.nodes()})
    if speedups := speedups_of(typed):
        reference, _ = prepare_graph(source, replace(kept, types=types_in(typed), speedups=speedups))
    fold_batch_norms(reference, kept)
    if has_quantizers(candidate):
        einsums_to_matmuls(reference, kept)
    opset = max(reference.opset, candidate.opset)
    reference, candidate = convert_opset(reference, opset), convert_opset(candidate, opset)
    return pair_tensors(with_same_smoothing(reference, candidate), candidate)


def _pinnable(source: Model, typed: Model) -> dict[str, str]:
    prepared, _ = prepare_graph(
        source, Context(["fp16"], {node.name for node in typed.nodes()}, speedups=speedups_of(typed))
    )
    return {name: node.kind for node in prepared.nodes() for name in (node.name, *node.sources)}


def _steering(pair: ModelPair, verdict: Verification) -> Verifier:
    if pair.samples.count <= 2 * _STEERING_SAMPLES or pair.tolerance.check:
        return pair.verifier
    # The worst samples would bias a measure of the average, and only they may show an overflow.
    some = _with_worst(pair.samples, verdict, _WORST_TRACED * verdict.is_broken, _STEERING_SAMPLES)
    return pair.verifier.on(Reference.kept(pair.source, some, pair.progress), "cure")


def _on_gpu(
    pair: ModelPair, typed: Model, simulated: Verification, wanted: bool
) -> tuple[Verification | None, EngineFault | None]:
    with pair.engine(wanted) as engine:
        if engine is None:
            return None, None
        verdict = pair.verifier.verify_outputs(engine_results(engine, pair.source, pair.samples), "engine")
    if blame(simulated, verdict) != "TensorRT":
        return verdict, None
    samples = _with_worst(pair.samples, verdict, _WORST_TRACED, _USUAL_TRACED)

    def departure(part: Model) -> Verification | None:
        """Against the graph's own values with no rounding of floats, which both should be equally near."""
        verifier = Verifier.measuring(part, samples)
        with pair.built(part).open() as engine:
            actual = verifier.verify_outputs(engine_results(engine, verifier.reference.source, samples), "engine")
        return None if follows(actual, verifier.verify(part)) or follows(actual, simulated) else actual

    return verdict, first_departure(typed, departure)
