"""What `debug` reports, and its table of layers."""

from __future__ import annotations

from collections.abc import Mapping

from trtamp.artifacts.document import Record
from trtamp.artifacts.verification import EXACT_DB, Verification
from trtamp.debugging.causes import Cause
from trtamp.graph.type_counts import quantized_type, type_of
from trtamp.numerics import QUANTIZED_NAMES
from trtamp.verification.layerwise.match_tensors import Pairing
from trtamp.verification.layerwise.tensor_stats import TensorRow, judged
from trtamp.verification.layerwise.trace import Trace


class Suspect(Record):
    node: str
    op: str
    tensor: str
    type: str
    cause: Cause
    detail: str
    own_db: float
    """SQNR of the layer's output on FP32's inputs."""
    inherited_db: float
    effect_db: float | None
    """SQNR of the model's outputs when only this layer is the candidate's."""


class Cure(Record):
    keep: dict[str, str]
    """The type for each of the source's nodes, as `compile` takes it."""
    flags: tuple[str, ...]
    """The same as command-line arguments."""
    verification: Verification
    """Of the candidate with those nodes taken from the source."""


class EngineFault(Record):
    """The first node after which the engine and the simulator part."""

    node: str
    op: str
    sqnr_db: float


class Diagnosis(Record):
    """What `debug` found."""

    verification: Verification
    traced_samples: tuple[str, ...]
    first_non_finite: TensorRow | None
    suspects: tuple[Suspect, ...]
    cure: Cure | None
    """None if the candidate is within tolerance, or if no set of layers brings it there."""
    engine: Verification | None = None
    engine_fault: EngineFault | None = None
    layers: tuple[TensorRow, ...]
    notes: tuple[str, ...] = ()
    seconds: dict[str, float]

    @property
    def passed(self) -> bool:
        return not any(each.failures for each in (self.verification, self.engine) if each)


def tabulate(pairing: Pairing, traces: Mapping[str, Trace]) -> dict[str, TensorRow]:
    rows = {}
    for name, trace in traces.items():
        node, fp32, candidate = pairing.node(name), trace.fp32.contents(), trace.candidate.contents()
        rows[name] = TensorRow.model_validate(
            {
                "tensor": name,
                "node": node.name,
                "op": node.kind,
                "type": _type(pairing, name),
                "size": trace.fp32.size,
                "fp32": fp32,
                "candidate": candidate,
                "own_db": trace.own.db,
                "inherited_db": min((traces[each].total.db for each in pairing.before(name)), default=EXACT_DB),
                "total_db": trace.total.db,
                **judged(fp32, candidate, trace.fp32.size),
            }
        )
    return rows


def _type(pairing: Pairing, name: str) -> str:
    nodes, op = pairing.candidate_nodes(name), pairing.node(name).op
    main = next((each for each in reversed(nodes) if each.op == op), nodes[-1])
    through = (QUANTIZED_NAMES.get(each.inputs[0].dtype, "int8") for each in nodes if each.kind == "DequantizeLinear")
    return quantized_type(main) or next(through, type_of(main))
