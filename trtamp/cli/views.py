"""What `inspect` and `doctor` found, as text."""

from __future__ import annotations

from collections import Counter
from typing import Any

from trtamp.artifacts.manifest import Manifest
from trtamp.reporting.summary import summary_rows
from trtamp.reporting.text import Row, as_table, as_text, size_text
from trtamp.runtime.cuda_packages import OLDEST_DRIVERS
from trtamp.runtime.targets import TITLES


def inspection_text(facts: dict[str, Any], nodes: bool, layers: bool) -> str:
    if facts["kind"] == "calibration":
        rows = [
            ("Model", facts["model"] or "not recorded"),
            ("Samples", str(facts["samples"])),
            ("Calibrator", facts["method"]),
        ]
        return (
            as_text(rows)
            + "\n\n"
            + as_table(["Tensor", "Scale"], [[name, f"{scale:.6g}"] for name, scale in facts["scales"].items()])
        )
    parts = [as_text(_overview(facts))]
    graphs = facts.get("operators_by_graph", {})
    for title, counts in (
        {"Operator": facts["operators"]} | (graphs if len(graphs) > 1 else {}) if graphs else {}
    ).items():
        types = sorted({kind for row in counts.values() for kind in row})
        parts.append(
            as_table(
                [title or "Main graph", *types],
                [[op, *(row.get(kind, "") for kind in types)] for op, row in counts.items()],
            )
        )
    if nodes:
        table = [
            [name, each.get("op", ""), each["type"], ", ".join(each.get("outputs", ())), each.get("reason", "")]
            for name, each in facts["nodes"].items()
        ]
        parts.append(as_table(["Node", "Operator", "Type", "Outputs", "Reason"], table))
    if layers:
        built = (facts.get("manifest", {}).get("engine") or {}).get("layers", ())
        table = [
            [
                each["name"],
                each["kind"],
                "FP4" if each.get("four_bit") else "yes" * each["eight_bit"],
                ", ".join(each["nodes"]),
            ]
            for each in built
        ]
        parts.append(
            as_table(["Layer", "Kind", "8-bit", "Nodes"], table)
            if built
            else "There is no engine, or its layers are not known."
        )
    return "\n\n".join(parts)


def _overview(facts: dict[str, Any]) -> list[Row]:
    if facts["kind"] == "plan":
        types = Counter(each["type"] for each in facts["nodes"].values())
        return [
            ("Model", facts["plan"]["model"]),
            ("Precision", facts["plan"]["precision"]),
            *((kind, f"{n} nodes") for kind, n in types.items()),
        ]
    rows = [
        (side.title()[:-1], f"{name}: {each['dtype']} {each['shape']}")
        for side in ("inputs", "outputs")
        for name, each in facts[side].items()
    ]
    rows += [("Opset", str(facts["opset"])), ("Weights", size_text(facts["weight_bytes"]))]
    if "manifest" in facts:
        manifest = Manifest.model_validate(facts["manifest"])
        versions = ", ".join(f"{name} {version}" for name, version in manifest.versions.items())
        rows += [
            *summary_rows(manifest),
            ("Source", f"{manifest.source.name}, SHA-256 {manifest.source.sha256}"),
            ("Made with", versions),
        ]
        rows += [("Altered", f"{name} is missing, or is not the file that was verified") for name in facts["altered"]]
    return rows


def doctor_text(facts: dict[str, Any]) -> str:
    rows = [("trtamp", facts["trtamp"]), ("Python", facts["python"])]
    rows += [(name, version or "not installed") for name, version in facts["packages"].items()]
    rows += [(TITLES[name], each["problem"] or _with_cuda(each)) for name, each in facts["backends"].items()]
    gpu, builds = facts["gpu"], facts["builds"]
    rows += [
        ("GPU", f"{gpu['name']} ({gpu['capability']})" if gpu else "none"),
        ("nvcc", facts["nvcc"] or "not installed"),
        ("Calibrates on", "the GPU" if facts["calibrates_on"] == "GPU" else f"{facts['cores']} CPU cores"),
        ("Builds", f"{TITLES[builds['backend']]} engines for {', '.join(builds['gpus'])}" if builds else "no engines"),
    ]
    return as_text([*rows, *(("Advice", text) for text in facts["advice"])])


def _with_cuda(backend: dict[str, Any]) -> str:
    cuda = backend["cuda"]
    return backend["version"] + (f", for CUDA {cuda} (driver {OLDEST_DRIVERS[cuda]} or later)" if cuda else "")
