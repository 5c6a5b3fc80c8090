"""`trtamp.finetune`: compile, train that result's weights and scales, and replay the plan that they make."""

from __future__ import annotations

import contextlib
import os
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from trtamp.artifacts.plan import Plan
from trtamp.artifacts.verification import Verification, decibels
from trtamp.compiler.data_split import split_data
from trtamp.compiler.driver import compile_model
from trtamp.compiler.evidence import FEWEST_SAMPLES
from trtamp.compiler.request import Request
from trtamp.config import configurable
from trtamp.data.labels import read_labels
from trtamp.errors import InputError, ToleranceError, TrtampError, listed
from trtamp.files import PathLike, files_read, input_files, writing
from trtamp.graph.edit import is_left_in_training
from trtamp.graph.load import ModelSource, load_model
from trtamp.lowering.lower import lower
from trtamp.options import TrainOptions, command_line
from trtamp.progress import Progress
from trtamp.reporting.destination import check_destination
from trtamp.reporting.result import Draft, Result, deliver
from trtamp.torch_export import ModelOrModule, as_onnx
from trtamp.verification.input_probe import InputProbe
from trtamp.verification.reference import Reference
from trtamp.verification.tolerance import parse_tolerance
from trtamp.verification.verifier import Verifier

if TYPE_CHECKING:
    from trtamp.qat.checkpoints import Standing

_WITH_LABELS = "top1-drop=0.01"
"""Labels move a model away from FP32's answers on purpose, so the default tolerance would reject what they teach."""


@configurable(TrainOptions)
def finetune(
    model: ModelOrModule, output: PathLike | None = None, *, progress: bool | Progress = False, **options: Any
) -> Result:
    """Quantization-aware training, and then what `compile` does. `options` are the fields of `TrainOptions`.

    The precision defaults to int8, and `labels` belong to `data`. A run resumes from `checkpoint` if that exists. With
    `output`, the default is `output`.checkpoint.npz, which is deleted once the result is saved.
    """
    options["precision"] = options.get("precision") or "int8"
    if options.get("labels") is not None and options.get("tolerance") is None:
        options["tolerance"] = _WITH_LABELS
    chosen = TrainOptions.of(options)
    _check(chosen)
    files, checkpoint = files_read(model, chosen), chosen.checkpoint
    place = checkpoint if checkpoint is not None or output is None else f"{os.path.abspath(output)}.checkpoint.npz"
    if output is not None:
        check_destination(output, (*files, *input_files(checkpoint)))
    if place is not None:
        with writing(place):  # now, not after a minute of training
            Path(place).resolve().parent.mkdir(parents=True, exist_ok=True)
    stages = Progress.of(progress)
    with stages.stage("load"):
        from trtamp.qat.trainer import choose_device  # without PyTorch, this says how to get it

    choose_device(chosen.device)
    origin, chosen, notes = as_onnx(model, chosen, stages)
    try:
        result = deliver(lambda: _Finetuning(origin, chosen, place, stages).run().noting(notes), output, files)
    except TrtampError as error:
        if error.result is not None and place is not None and os.path.exists(place):
            error.add_note(f"To train on from '{place}', run this again with more --minutes, --steps or --epochs.")
        raise
    if place is not None and checkpoint is None:
        Path(place).unlink(missing_ok=True)
    return result


def _check(options: TrainOptions) -> None:
    if options.data is None:
        raise InputError("Training needs real inputs. Give --data with a few hundred samples or more.")
    if options.precision == "auto":
        raise InputError("finetune trains for one precision. Name it, as in --precision int8.")
    if options.plan is not None:
        raise InputError("finetune makes its own plan. Drop --plan, and choose types with --keep.")
    if (options.eval_labels is not None) != (options.labels is not None and options.eval_data is not None):
        raise InputError(
            "In finetune, --labels belong to --data and --eval-labels to --eval-data. With --eval-data give both or "
            "neither, and without it only --labels."
        )
    if "nvfp4" in Request.of(options.compiling).types:
        raise InputError("Training has no NVFP4. Use `trtamp compile --precision nvfp4`, or train for fp8.")


class _Candidate(NamedTuple):
    plan: Plan
    found: Verification
    trained: bool


@dataclass
class _Finetuning:
    origin: ModelSource
    options: TrainOptions
    checkpoint: PathLike | None
    progress: Progress

    def run(self) -> Draft:
        from trtamp.qat import Config, Network, trained_plan
        from trtamp.qat.blueprint import Blueprint
        from trtamp.qat.from_onnx import planned_model
        from trtamp.qat.trainer import Labelled, train

        self._read()
        # With its engine: a model that cannot be built should fail before it is trained.
        start = self._post_training(tolerance="none", require=())
        assert start.plan is not None
        self.model = planned_model(self.source, start.plan)
        network = Network(Blueprint(self.origin, self.model, start.plan, Config.from_post_training()))
        if self.options.sparsity and not network.sparsify():
            raise InputError(
                "No layer has a shape that sparse kernels take, so 2:4 would gain nothing. Drop --sparsity."
            )
        before = self._verified(trained_plan(network) if self.options.sparsity else start.plan, False)
        validation = Labelled(self.validation, None if self.labels is None else self.data_split.labels)
        standing = train(
            network, Labelled(self.learning, self.labels), validation, self.options, self.checkpoint, self.progress
        )
        after = self._verified(trained_plan(network), True) if standing.best_step or self.options.sparsity else before
        del network
        best = min(before, after, key=self._rank)
        if best.found.passed is False and not self.options.sparsity:
            with contextlib.suppress(ToleranceError):  # then the replay reports the best that there is
                start = self._post_training(engine=False)
                assert start.plan is not None
                floats = {name: each for name, each in start.plan.nodes.items() if not each.is_quantized}
                mixed = after.plan.replace(nodes=after.plan.nodes | floats)
                best = min(self._verified(start.plan, False), self._verified(mixed, after.trained), key=self._rank)
        return self._replayed(best, start, self._note(standing, before, after, best))

    def _read(self) -> None:
        from trtamp.qat.from_onnx import check_source

        options = self.options.compiling
        with self.progress.stage("load"):
            self.source = source = load_model(self.origin, options.ort_libraries)
            if training := [node.name for node in source.nodes() if is_left_in_training(node)]:
                raise InputError(
                    f"The model was exported in training mode, as {listed(training, 2)} shows. Run `trtamp convert "
                    "--test-mode` on it first."
                )
            check_source(source, options.outputs)
        self.tolerance = parse_tolerance(options, Request.of(options).narrowest, [each.name for each in source.outputs])
        with self.progress.stage("read data"):
            inputs = InputProbe(source, options)
            verifying = options if options.eval_data is None else replace(options, labels=self.options.eval_labels)
            self.data_split = data_split = split_data(verifying, inputs, None, self.tolerance, [], True)
            if data_split.calibration is None or data_split.validation is None or data_split.origin != "held-out":
                raise InputError(
                    "No sample is left to judge the training on. Give more --data, or --eval-data with other samples."
                )
            self.learning, self.validation = data_split.calibration, data_split.validation
            if self.tolerance.has_default_checks and (count := self.validation.distinct) < FEWEST_SAMPLES:
                raise InputError(
                    f"Judging the training needs {FEWEST_SAMPLES} distinct samples that it does not learn from, and "
                    f"has {count}. Give --data with a few hundred, of which a quarter is held out, or more --eval-data."
                )
            # Labels that merely come with the data verify, as in a compile, and do not train.
            self.labels = None if options.labels is None else data_split.labels
            if self.options.eval_labels is not None:
                self.labels = read_labels(options.labels, self.learning, options.samples is not None, inputs.run)
        # Each compile gets the samples that were read here, since an iterable may come only once.
        sets: dict[str, Any] = dict(zip(("data", "eval_data"), data_split.real, strict=False))
        self.compiling = replace(verifying, **sets)

    def _post_training(self, **changes: Any) -> Draft:
        return compile_model(self.origin, replace(self.compiling, **changes), self.progress).unless_failed()

    @cached_property
    def _verifier(self) -> Verifier:
        return Verifier.of(
            Reference.kept(self.source, self.validation, self.progress),
            "held-out",
            self.tolerance,
            self.data_split.labels,
        )

    def _verified(self, plan: Plan, trained: bool) -> _Candidate:
        return _Candidate(plan, self._verifier.verify(lower(self.model, plan)), trained)

    def _rank(self, candidate: _Candidate) -> tuple[float, ...]:
        """In the simulator, which rounds the 16-bit layers too. Lower is better."""
        found = candidate.found
        if self.labels is None:
            return (found.passed is False, found.noise)
        return (found.passed is False, -_accuracy(found), not candidate.trained)

    def _note(self, standing: Standing, before: _Candidate, after: _Candidate, best: _Candidate) -> str:
        if self.labels is None:
            first, last = (f"{decibels(1, each.found.noise):.1f} dB" for each in (before, after))
        else:
            first, last = (f"{_accuracy(each.found):.1%}" for each in (before, after))
        ran = f"Trained for {standing.step:,} steps in {standing.seconds:.0f} s"
        if not best.trained:
            return f"{ran}, which improved on nothing, so this is the result without training."
        measure = "SQNR about the mean" if self.labels is None else "top-1"
        return (
            f"{ran}. Held-out {measure} went from {first} to {last}, at step {standing.best_step:,}. Those samples "
            "chose that step, and took no other part."
        )

    def _replayed(self, best: _Candidate, start: Draft, note: str) -> Draft:
        options = replace(self.compiling.for_a_plan(best.plan), data=None, eval_data=self.validation)
        draft, data = compile_model(self.origin, options, self.progress), start.manifest.calibration
        failure = draft.failure
        if isinstance(failure, ToleranceError) and best.found.passed is False:  # a replay's advice is to edit the plan
            failures = "; ".join(best.found.failures[:3])
            failure = ToleranceError(
                f"After training, {failures}. Train for longer or on more data, or loosen --tolerance."
            )
        return replace(draft, failure=failure, calibration=start.calibration).described(
            calibration=data and data.replace(recipe=None),  # or a compile would take these weights for its own
            widened=start.manifest.widened,
            verification=best.found,
            notes=(note, *draft.manifest.notes),
            command=command_line("finetune", self.origin, self.options),
        )


def _accuracy(found: Verification) -> float:
    return next((each.top1[1] for each in found.outputs.values() if each.top1), 0.0)
