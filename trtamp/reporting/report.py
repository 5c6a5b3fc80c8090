"""report.html: one page that works offline."""

from __future__ import annotations

import shlex
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import jinja2

from trtamp.artifacts.estimate import KernelCost
from trtamp.artifacts.manifest import Manifest
from trtamp.artifacts.plan import Plan
from trtamp.artifacts.shapes import Profile, ShapeRange, shape_text
from trtamp.numerics import PRECISIONS, QUANTIZED
from trtamp.reporting import accuracy
from trtamp.reporting import figures as drawing
from trtamp.reporting.figures import Figures
from trtamp.reporting.summary import profile_rows, summary_rows, verdict
from trtamp.reporting.text import names_text, percent
from trtamp.runtime.engine_layers import run_in_float

_MOST_SKETCHES = 1000
_NEGLIGIBLE_TIME = 0.001  # of the total


class NodeRow(NamedTuple):
    name: str
    op: str
    type: str
    built: str
    share: float | None
    db: float | None
    reason: str
    differs: bool


def render_report(manifest: Manifest, plan: Plan | None, figures: Figures) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader("trtamp.reporting", "."), autoescape=True, trim_blocks=True, lstrip_blocks=True
    )
    nodes = _node_rows(manifest, plan, figures) if plan else []
    points, grid = drawing.curve(plan, figures.errors) if plan else ([], [])
    strips = {"Nodes": dict.fromkeys(plan.nodes, 1.0), "MACs": figures.macs} if plan else {}
    return pages.get_template("report.html.jinja").render(
        manifest=manifest,
        verdict=verdict(manifest),
        facts=_facts(manifest),
        profiles=[_by_range(each) for each in manifest.profiles if each],
        accuracy=accuracy,
        names_text=names_text,
        percent=percent,
        shape_text=shape_text,
        command=list(map(shlex.quote, manifest.command)),
        drawing=drawing,
        strips={title: found for title, weights in strips.items() if plan and (found := drawing.bands(plan, weights))},
        types=[kind for kind in reversed(PRECISIONS) if any(row.type == kind for row in nodes)],
        points=points,
        grid=grid,
        tensors=figures.tensors[:_MOST_SKETCHES],
        more_tensors=max(0, len(figures.tensors) - _MOST_SKETCHES),
        reasons=_higher_precision_reasons(nodes, plan.precision) if plan else [],
        nodes=nodes,
        built=any(row.built for row in nodes),
        kernels=figures.kernels,
        boundaries=_costly_conversions(figures.kernels),
        times=_time_by_kind(figures.kernels),
    )


def _facts(manifest: Manifest) -> dict[str, list[str]]:
    """The summary's lines by label, less those that the page shows in another form."""
    facts, shapes = defaultdict(list), profile_rows(manifest)
    for label, text in summary_rows(manifest):
        if label not in ("Result", "Error") and (label, text) not in shapes:
            facts[label].append(text)
    return facts


def _by_range(profile: Profile) -> dict[ShapeRange, list[str]]:
    names = defaultdict(list)
    for name, span in profile.items():
        names[span].append(name)
    return names


def _node_rows(manifest: Manifest, plan: Plan, figures: Figures) -> list[NodeRow]:
    layers = manifest.engine.layers if manifest.engine else ()
    built: dict[str, str] = {}
    for layer in sorted(layers, key=lambda each: (bool(each.narrow_bits), each.kind != "kgen")):  # a gemm wins
        # A generated kernel may hold several types, and the log shows only those at its edges.
        text = (
            "fused kernel"
            if layer.kind == "kgen"
            else f"{f'{layer.narrow_bits}-bit' if layer.narrow_bits else layer.type or ''} {layer.kind}"
        )
        built |= dict.fromkeys(layer.nodes, text.replace("correlation", "conv").strip())
    in_float, total = set(run_in_float(plan, manifest.engine)), sum(figures.macs.values()) or 1
    return [
        NodeRow(
            name,
            each.op,
            each.type,
            built.get(name, "not listed" if layers else ""),
            figures.macs[name] / total if name in figures.macs else None,
            figures.errors.get(name),
            each.reason,
            name in in_float,
        )
        for name, each in plan.nodes.items()
    ]


def _higher_precision_reasons(nodes: list[NodeRow], precision: str) -> list[tuple[str, str, int, float]]:
    """Each reason with its type, its nodes and their share of the MACs. If quantized, FP16 counts only for layers."""
    quantized = precision in QUANTIZED
    counts: Counter[tuple[str, str]] = Counter()
    shares: dict[tuple[str, str], float] = {}
    for row in nodes:
        if row.type != precision and (row.type == "fp32" or (quantized and row.share is not None)):
            counts[row.reason, row.type] += 1
            shares[row.reason, row.type] = shares.get((row.reason, row.type), 0) + (row.share or 0)
    return sorted(((*key, count, shares[key]) for key, count in counts.items()), key=lambda each: (-each[3], -each[2]))


def _costly_conversions(kernels: Sequence[KernelCost]) -> list[KernelCost]:
    least = _NEGLIGIBLE_TIME * sum(each.ms for each in kernels)
    return sorted((each for each in kernels if each.boundary_ms > least), key=lambda each: -each.boundary_ms)


def _time_by_kind(kernels: Sequence[KernelCost]) -> list[tuple[tuple[str, str], float]]:
    times: dict[tuple[str, str], float] = defaultdict(float)
    for each in kernels:
        times[
            each.op if each.op in ("Conv", "ConvTranspose", "MatMul", "Gemm", "Attention") else "Other", each.type
        ] += each.ms
    return sorted(times.items(), key=lambda item: -item[1])
