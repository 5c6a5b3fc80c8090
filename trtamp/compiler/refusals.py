"""Refuses what cannot build before any time is spent on calibration."""

from __future__ import annotations

from dataclasses import replace

from trtamp.graph.model import Model, Node
from trtamp.lowering.lower import fit_for_tensorrt
from trtamp.options import CompileOptions
from trtamp.progress import Progress
from trtamp.rewrites.apply import Outcome
from trtamp.rewrites.table import Parser, row_for
from trtamp.runtime.builder import BuildJob, try_out
from trtamp.runtime.gaps import ANOTHER_EXPORT, OTHER_BACKEND, known_gap, refusal
from trtamp.runtime.targets import TITLES

# A graph of only these is not worth a trial: TensorRT takes them in all their usual forms.
_USUAL = {
    *("Conv", "Gemm", "MatMul", "Add", "Sub", "Mul", "Div", "Pow", "Sqrt", "Exp", "Erf", "Gelu", "Relu", "LeakyRelu"),
    *("Sigmoid", "Tanh", "HardSigmoid", "HardSwish", "Clip", "Softmax", "LayerNormalization", "BatchNormalization"),
    *("MaxPool", "AveragePool", "GlobalAveragePool", "Reshape", "Transpose", "Flatten", "Concat", "Identity", "Cast"),
    *("Gather", "Shape", "Expand", "Where", "Equal", "QuantizeLinear", "DequantizeLinear"),
}
_USUAL_WITH_CONSTANTS = {"Squeeze", "Unsqueeze", "Split", "Slice", "ReduceMean", "ReduceSum"}


def refuse_early(
    model: Model, rewritten: Outcome, job: BuildJob | None, options: CompileOptions, progress: Progress
) -> None:
    """By what trtamp knows, and then by a trial where there is a builder to ask."""
    backend = job.target.backend if job else options.backend
    refuse_known_gaps(model, rewritten, backend, bool(options.plugin_libraries))
    needs_libraries = (options.plugin_libraries or options.plugins) and any(node.is_custom for node in model.nodes())
    if job and not needs_libraries and not all(map(_is_usual, model.nodes())):
        with progress.stage("build") as advance:
            fit_for_tensorrt(trial := model.copy(), False)
            try_out(trial, replace(job, declined=rewritten.declined), advance)


def refuse_known_gaps(model: Model, rewritten: Outcome, backend: str | None, has_libraries: bool) -> None:
    """A plugin of the user's may stand for any operator that the parser lacks."""
    opening, nodes = f"{TITLES[backend or 'tensorrt']} cannot build", model.nodes()
    for node in (node for node in nodes if node.name in rewritten.declined and not (has_libraries and node.is_custom)):
        cause = f"it has no such layer, and trtamp has no exact equivalent because {rewritten.declined[node.name]}"
        if row_for(node, Parser(has_plugins=True)):
            raise refusal(model, node, opening, cause, ANOTHER_EXPORT)
        if backend == "rtx" and node.kind != "RoiAlign":
            raise refusal(model, node, opening, cause, OTHER_BACKEND)
    for node in nodes:
        if not (has_libraries and node.is_custom) and (gap := known_gap(node, backend)):
            raise refusal(model, node, opening, *gap)


def _is_usual(node: Node) -> bool:
    if node.kind in _USUAL_WITH_CONSTANTS:
        axes = 3 if node.kind == "Slice" else 1
        return node.operand(axes) is None or node.constant(axes) is not None
    return node.kind in _USUAL
