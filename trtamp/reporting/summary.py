"""The few lines that end a run."""

from __future__ import annotations

from collections import Counter

from trtamp.artifacts.estimate import Estimate, Range
from trtamp.artifacts.manifest import GpuCheck, Manifest
from trtamp.artifacts.shapes import shape_text
from trtamp.artifacts.verification import Verification
from trtamp.numerics import PRECISIONS
from trtamp.reporting.accuracy import check_rows, output_rows
from trtamp.reporting.commands import polygraphy_line, trtexec_line
from trtamp.reporting.pipeline_rows import pipeline_rows
from trtamp.reporting.text import Row, counted, percent, size_text
from trtamp.runtime.targets import TITLES

_MOST_INPUTS = 4
_ORIGINS = {
    "held-out": "{} kept out of calibration",
    "calibration": "{} also used for calibration",
    "given": "{}",
    "generated": "{} of generated input only",
}


def summary_rows(manifest: Manifest) -> list[Row]:
    rows = [
        ("Result", verdict(manifest)),
        ("Nodes", ", ".join(f"{n} {kind}" for kind, n in manifest.node_types.items())),
    ]
    if manifest.multiply_adds:
        rows.append(("MACs", ", ".join(f"{percent(share)} {kind}" for kind, share in manifest.multiply_adds.items())))
    if manifest.widened:
        rows.append(("Fallbacks", f"{counted(len(manifest.widened), 'node')}; plan.json has the reasons"))
    if manifest.verification:
        rows += [("Error", line) for line in output_rows(manifest.verification)]
        rows += check_rows(manifest.verification)
    rows += pipeline_rows(manifest.pipeline)
    rows += profile_rows(manifest)
    for name, (least, _, most) in manifest.engine.shape_values.items() if manifest.engine else ():
        rows.append(("Shapes", f"{name} sets a shape, and may hold from {list(least)} to {list(most)}"))
    sizes = {"source weights": manifest.source.weight_bytes}
    sizes["ONNX"] = sum(file.bytes for name, file in manifest.files.items() if name.startswith("model.onnx"))
    sizes |= {"engine": manifest.engine.bytes} if manifest.engine else {}
    rows.append(("Sizes", ", ".join(f"{what} {size_text(size)}" for what, size in sizes.items())))
    rows += [("Simulated", _simulated(manifest.verification)), ("Built", _built(manifest))]
    rows += estimate_rows(manifest.estimate) if manifest.estimate and not manifest.failure else []
    rows += [("Run on a GPU", line) for line in _on_gpu(manifest.gpu)]
    if line := polygraphy_line(manifest):
        rows.append(
            ("Reference", f"the folder holds some of your samples; to check an engine on them, run in it: {line}")
        )
    return rows + [("Note", note) for note in manifest.notes]


def profile_rows(manifest: Manifest) -> list[Row]:
    rows: list[Row] = []
    for profile in manifest.profiles:
        spans = [f"{name}:{span}" for name, span in profile.items()]
        more = f" and {len(spans) - _MOST_INPUTS} more" if len(spans) > _MOST_INPUTS else ""
        rows += [("Shapes", " ".join(spans[:_MOST_INPUTS]) + more)] if spans else []
    return rows


def estimate_rows(estimate: Estimate) -> list[Row]:
    def span(times: Range) -> str:
        return (
            f"{times[0]:.3g} ms"
            if times[0] == times[1]
            else f"{times[0]:.2g} to {times[1]:.2g} ms"
            if times[1] < 10
            else f"{times[0]:.0f} to {times[1]:.0f} ms"
        )

    shapes = " ".join(dict.fromkeys(shape_text(each) for each in list(estimate.shapes.values())[:_MOST_INPUTS]))
    text = f"{span(estimate.latency_ms)} on {estimate.gpu}" + f" at {shapes}" * bool(shapes)
    timed_beside = estimate.fp16_latency_ms[0] == estimate.fp16_latency_ms[1]
    if timed_beside if estimate.measured else abs(estimate.speedup - 1) >= 0.005:
        text += f", {estimate.speedup:.2f}x the speed of FP16 ({span(estimate.fp16_latency_ms)})"
        text += f", or {estimate.least_speedup:.2f}x if no quantized epilogue fuses" * (
            estimate.least_speedup < 0.95 * estimate.speedup
        )
    text += f"; transfers add about {estimate.transfer_ms:.2g} ms"
    return [
        ("Measured" if estimate.measured else "Estimated", text),
        *(("Warning", each) for each in estimate.warnings),
    ]


def verdict(manifest: Manifest) -> str:
    verification, what = manifest.verification, _types_text(manifest)
    if manifest.failure:
        return f"{what}, FAILED"
    if verification is None:
        return (
            f"{what}, as an earlier compile verified it"
            if manifest.verified_earlier
            else f"{what}, accuracy NOT verified"
        )
    if verification.data == "generated":
        return (
            f"{what}, accuracy NOT verified on real data"
            if manifest.precision != "fp32"
            else f"{what}, with no real data"
        )
    if verification.passed is None:
        return f"{what}, measured with no tolerance" + "; it would FAIL the default one" * bool(verification.failures)
    lenient = "; it would FAIL the default one" * bool(verification.default_failures)
    return f"{what}, within tolerance ({verification.tolerance}){lenient}"


def _types_text(manifest: Manifest) -> str:
    """The type that most of the engine has, and what was asked for if that is another."""
    asked = manifest.precision
    if asked is None:
        return "typed graph"
    shares = manifest.multiply_adds
    if not shares:  # any narrow node is then all that there is to gain
        main = next((kind for kind in reversed(PRECISIONS) if manifest.node_types.get(kind)), asked)
    else:
        main = asked if shares.get(asked, 0) >= 0.5 else max(shares, key=shares.__getitem__)
    if main == asked:
        return asked
    why = f", since {'more ' * (shares.get(asked, 0) >= 0.005)}{asked} would be no faster" * manifest.no_gain
    if shares.get(asked, 0) >= 0.005:
        return f"{main} with {shares[asked]:.0%} in {asked}{why}"
    return f"{main} in place of {asked}{why}"


def _simulated(verification: Verification | None) -> str:
    if verification is None:
        return "no"
    text = "against FP32, on " + _ORIGINS[verification.data].format(counted(verification.samples, "sample"))
    text += f", and checked again with the other {verification.calibration_samples}" * bool(
        verification.calibration_samples
    )
    return text + f"; also at {counted(len(verification.stretched), 'size')} that the data lacks" * bool(
        verification.stretched
    )


def _on_gpu(check: GpuCheck | None) -> list[str]:
    if check is None:
        return ["no"]
    lines = [check.device + (f": {check.latency_ms:.3g} ms at the opt shapes" if check.latency_ms else "")]
    lines += output_rows(check.verification) if check.verification else []
    lines += [f"{each.shapes}: {each.engine_db:.1f} dB; simulated, {each.simulated_db:.1f}" for each in check.shapes]
    return lines if lines[1:] else [*lines, "its outputs were not checked"]


def _built(manifest: Manifest) -> str:
    engine = manifest.engine
    if engine is None:
        return (
            "no"
            if manifest.failure
            else f"no; on the target, run `trtamp build` on this folder, or in it: {trtexec_line(manifest)}"
        )
    narrow = Counter(layer.narrow_bits for layer in engine.layers)
    layers = f"; {counted(len(engine.layers), 'layer')}" if engine.layers else "; its layers' types are not confirmed"
    layers += "".join(f", {narrow[bits]} in {bits} bits" for bits in (4, 8) if narrow[bits])
    layers += "; 2:4 sparse weights" * engine.sparse_weights
    runtime = "it and its later minor releases load it" if engine.version_compatible else "only that runtime loads it"
    gpus = "sm80 and later" if engine.hardware_compatible else ", ".join(engine.gpus)
    return f"{TITLES[engine.backend]} {engine.version}; {runtime}, on {gpus}{layers}"
