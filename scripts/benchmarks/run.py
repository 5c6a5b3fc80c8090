"""Times trtamp beside NVIDIA ModelOpt and beside one plain FP32 pass, and compares what the two tools make."""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from peer import IMAGE_MODELS, TEXT_MODELS

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
DEFAULT_MODELS = ["resnet18", "resnet50", "mobilenetv3", "vit_small", "distilbert"]
BATCH, LARGE_BATCH = 8, 32
LOG = ROOT / "build/benchmark.log"


def prepare_children():
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    LOG.parent.mkdir(exist_ok=True)


def timed(*command):
    """Seconds and peak GiB of a whole process, and what it printed."""
    start = time.perf_counter()
    with open(LOG, "a") as log:
        child = subprocess.Popen(list(map(str, command)), stdout=subprocess.PIPE, stderr=log, text=True)
        printed = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"Failed: {' '.join(map(str, command))}\n{printed[-1000:]}\nIts messages are in {LOG}.")
    gibibytes = usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
    return {"seconds": time.perf_counter() - start, "GiB": gibibytes}, printed


def in_child(function, *arguments):
    """A child starts with its parent's peak memory, so this process stays small."""
    code = f"import json, sys, run; print(json.dumps(run.{function}(*sys.argv[1:])))"
    return json.loads(timed(sys.executable, "-c", code, *arguments)[1])


def outputs(model, data, optimize):
    """The first output on all the data, and the seconds that the pass took, loading aside."""
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.log_severity_level = 3
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    session, arrays = ort.InferenceSession(model, options), dict(np.load(data))
    starts = range(0, len(next(iter(arrays.values()))), BATCH)
    began = time.perf_counter()
    found = [
        session.run(None, {key: each[start : start + BATCH] for key, each in arrays.items()})[0] for start in starts
    ]
    return np.concatenate(found), time.perf_counter() - began


def plain_pass(model, data):
    return min(outputs(model, data, True)[1] for _ in range(2))


def quality(stem, candidate):
    """On plain ONNX Runtime, with none of trtamp's simulation. TensorRT-RTX builds it for one batch size."""
    import trtamp

    data, cached = f"{stem}.evaluation.npz", Path(f"{stem}.expected.npy")
    if not cached.exists():
        np.save(cached, outputs(f"{stem}.onnx", data, True)[0])
    expected, actual = np.load(cached).astype(np.float64), outputs(candidate, data, False)[0]
    found = {"SQNR dB": 10 * np.log10(np.sum(expected**2) / np.sum((expected - actual) ** 2))}
    if expected.ndim == 2:
        found["agreement %"] = 100 * np.mean(expected.argmax(1) == actual.argmax(1))
        if Path(labels := f"{stem}.labels.npy").exists():
            for title, scores in (("FP32 top-1 %", expected), ("top-1 %", actual)):
                found[title] = 100 * np.mean(scores.argmax(1) == np.load(labels))
    sizes = {key: each.shape[1:] for key, each in np.load(data).items()}
    target = {"backend": "rtx", "gpu": "rtx4090"}
    layers = trtamp.build(
        candidate, shapes={key: (BATCH, *each) for key, each in sizes.items()}, **target
    ).manifest.engine.layers
    estimate = trtamp.estimate(candidate, shapes={key: (LARGE_BATCH, *each) for key, each in sizes.items()}, **target)
    return found | {
        "layers": len(layers),
        "estimated MB": estimate["megabytes"],
        "estimated speedup": estimate["speedup"],
        "estimated low ms": estimate["latency_ms"][0],
    }


def nodes_of(folder):
    return json.loads(Path(folder, "plan.json").read_text())["nodes"]


def measure(name, precisions, peer, work, more):
    stem = work / name
    model, data = f"{stem}.onnx", f"{stem}.calibration.npz"

    def ours(command, output, *options):
        cost, printed = timed("trtamp", command, model, "--data", data, "-o", output, "--json", *options)
        return cost, json.loads(printed)

    yield "one FP32 pass", {"seconds": in_child("plain_pass", model, data)}
    for precision in precisions:
        cost, _ = timed(peer, HERE / "peer.py", "convert", name, precision, work)
        judged = {} if precision == "fp16" else in_child("quality", stem, f"{stem}.modelopt-{precision}.onnx")
        yield f"ModelOpt {precision}", cost | judged
        options = ["--no-engine", "--precision", precision, "--no-reuse"]
        cost, manifest = ours("compile", out := f"{stem}.{precision}", *options)
        if precision == "fp16":  # ONNX Runtime widens FP16, so only the simulator can judge it
            judged = {"SQNR dB": manifest["verification"]["outputs"]["out"]["sqnr_db"]}
        else:
            judged = in_child("quality", stem, f"{out}/model.onnx")
        yield f"trtamp {precision}", cost | judged | {"narrow %": 100 * manifest["multiply_adds"].get(precision, 0)}
        if not more:
            continue
        pin = next(name for name, each in nodes_of(out).items() if each["op"] in ("Conv", "MatMul"))
        yield f"trtamp {precision} again, with a pin", ours("compile", out, *options[:-1], f"--keep={pin}")[0]
        if precision == "int8":
            cost, facts = ours("calibrate", f"{stem}.json", "--calibrator", "entropy")
            yield "trtamp calibrate, entropy", cost
            yield "its observing stage", {"seconds": facts["seconds"]["observe"]}
            cost, _ = ours("compile", out, *options, "--calibrator", "entropy", "--tolerance", "none")
            yield "trtamp int8, entropy, no tolerance", cost | in_child("quality", stem, f"{out}/model.onnx")


def peer_environment():
    folder = ROOT / ".venv-peer"
    if not (folder / "ready").exists():
        print(f"Installing ModelOpt and PyTorch in {folder} (7 GB), once.", file=sys.stderr)
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        subprocess.run([folder / "bin/pip", "install", "--quiet", "-r", HERE / "peer-requirements.txt"], check=True)
        (folder / "ready").touch()
    return folder / "bin/python"


def main():
    parser = argparse.ArgumentParser(prog="scripts/benchmark", description=__doc__)
    parser.add_argument("--images", help="a folder of images; names such as 281.jpg serve as ImageNet classes")
    parser.add_argument("--sentences", help="a file with a sentence on each line, and after a tab its label, if any")
    parser.add_argument("--models", nargs="+", default=DEFAULT_MODELS, choices=[*IMAGE_MODELS, *TEXT_MODELS])
    parser.add_argument("--precisions", nargs="+", default=["int8", "fp16"], choices=["int8", "fp8", "fp16"])
    parser.add_argument("--more", action="store_true", help="also time a second compile, and plain entropy calibration")
    parser.add_argument("--peer-python", help="a Python that has peer-requirements.txt; default: make one")
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmark", help="keeps the exported models")
    given = parser.parse_args()
    sources = {name: given.images if name in IMAGE_MODELS else given.sentences for name in given.models}
    if not any(sources.values()):
        parser.error("give --images, --sentences or both")
    prepare_children()
    given.work.mkdir(parents=True, exist_ok=True)
    peer = given.peer_python or peer_environment()
    columns = [
        "seconds",
        "GiB",
        "narrow %",
        "SQNR dB",
        "agreement %",
        "FP32 top-1 %",
        "top-1 %",
        "layers",
        "estimated MB",
        "estimated low ms",
        "estimated speedup",
    ]
    print(f"| model | run | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 2)}", flush=True)
    for name, source in sources.items():
        if not source:
            continue
        if not (given.work / f"{name}.onnx").exists():
            timed(peer, HERE / "peer.py", "export", name, source, given.work)
        for title, row in measure(name, given.precisions, peer, given.work, given.more):
            cells = [f"{row[key]:.2f}" if isinstance(row.get(key), float) else str(row.get(key, "")) for key in columns]
            print(f"| {name} | {title} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
