"""Measures `trtamp finetune` against post-training results, and times it and `trtamp convert` beside their peers."""

import argparse
import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import run
from peer import IMAGE_MODELS, TEXT_MODELS

WARM_UP_STEPS, TIMED_STEPS = 2, 20


def accuracy(stem, minutes, extra):
    """Each result keeps every layer that the planner finds eligible in 8 bits."""
    common = [f"{stem}.onnx", "--data", f"{stem}.calibration.npz", "--precision", "int8", "--tolerance", "none"]
    common += ["--placement", "fused"]
    for title, command in {
        "entropy": ["compile", "--calibrator", "entropy"],
        "default": ["compile"],
        "finetune": ["finetune", "--minutes", minutes, *extra],
    }.items():
        out = f"{stem}.{title}"
        cost, printed = run.timed("trtamp", *command, *common, "-o", out, "--no-engine", "--json")
        manifest = json.loads(printed)
        found = cost | run.in_child("quality", stem, f"{out}/model.onnx")
        yield title, found | {"int8 %": 100 * manifest["multiply_adds"]["int8"], "notes": manifest["notes"]}


def samples_per_second(stem, batch, steps):
    """On a GPU if PyTorch has one. Its evaluations, of half a batch each, are in the time."""
    import trtamp

    options = {"data": f"{stem}.calibration.npz", "tolerance": "none", "engine": False, "samples": 2 * batch}
    for count in (WARM_UP_STEPS, steps):
        stages = trtamp.Progress()
        trtamp.finetune(f"{stem}.onnx", steps=count, batch_size=batch, placement="fused", progress=stages, **options)
    return steps * batch / stages.seconds["train"]


def peer_samples_per_second(name, stem, batch, steps):
    """ModelOpt's INT8 training of the original PyTorch model, distilling from a float copy as `finetune` does."""
    import copy

    import modelopt.torch.quantization as mtq
    import timm
    import torch

    batch, steps, device = int(batch), int(steps), "cuda" if torch.cuda.is_available() else "cpu"
    images = torch.from_numpy(np.load(f"{stem}.calibration.npz")["image"][:batch]).to(device)
    teacher = timm.create_model(IMAGE_MODELS[name], pretrained=True).eval().to(device)
    student = mtq.quantize(copy.deepcopy(teacher), mtq.INT8_DEFAULT_CFG, lambda model: model(images))
    optimizer, ends = torch.optim.Adam(student.parameters(), 1e-6, fused=True), []
    for _ in range(WARM_UP_STEPS + steps):
        with torch.no_grad():
            expected = teacher(images)
        optimizer.zero_grad()
        (loss := torch.nn.functional.mse_loss(student(images), expected)).backward()
        optimizer.step()
        loss.item()  # waits for the GPU
        ends.append(time.perf_counter())
    return steps * batch / (ends[-1] - ends[WARM_UP_STEPS - 1])


def export_with_norms(name, path):
    import timm
    import torch

    model, example = timm.create_model(IMAGE_MODELS[name], pretrained=True).eval(), (torch.zeros(1, 3, 224, 224),)
    torch.onnx.export(model, example, path, opset_version=17, dynamo=False, do_constant_folding=False)


def in_peer(python, function, *arguments):
    code = f"import sys, training; print(); print(training.{function}(*sys.argv[1:]))"
    return run.timed(python, "-c", code, *arguments)[1].splitlines()[-1]


def folding(name, stem, peer):
    source, out = f"{stem}.norms.onnx", f"{stem}.folded.onnx"
    if not os.path.exists(source):
        in_peer(peer, "export_with_norms", name, source)
    for title, command in {
        "trtamp convert --fold-bn": ["trtamp", "convert", source, "--fold-bn", "-o", out],
        "onnxslim, with its check": [peer, "-m", "onnxslim", source, out, "--model-check"],
        "onnxslim": [peer, "-m", "onnxslim", source, out],
    }.items():
        yield title, min((run.timed(*command)[0] for _ in range(3)), key=lambda cost: cost["seconds"])


def speed(name, stem, peer, batch, steps):
    yield "trtamp finetune", {"samples/s": samples_per_second(stem, batch, steps)}
    if name in IMAGE_MODELS:
        rate = in_peer(peer, "peer_samples_per_second", name, stem, batch, steps)
        yield "ModelOpt on PyTorch", {"samples/s": float(rate)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to `trtamp finetune`.")
    parser.add_argument("what", choices=["accuracy", "speed", "folding"])
    parser.add_argument("model", choices=[*IMAGE_MODELS, *TEXT_MODELS], help="scripts/benchmark must have exported it")
    parser.add_argument("--minutes", default="10")
    parser.add_argument("--timed-batch", type=int, default=run.BATCH, help="samples in each step of `speed`")
    parser.add_argument("--timed-steps", type=int, default=TIMED_STEPS)
    parser.add_argument("--peer-python", help="a Python that has peer-requirements.txt; default: make one")
    parser.add_argument("--work", type=Path, default=run.ROOT / "build/benchmark", help="holds the exported models")
    given, extra = parser.parse_known_args()
    if not Path(f"{(stem := given.work / given.model)}.onnx").exists():
        sys.exit(f"There is no {stem}.onnx. Run scripts/benchmark --models {given.model} first.")
    run.prepare_children()
    if given.what == "accuracy":
        rows = accuracy(stem, given.minutes, extra)
    else:
        common = given.model, stem, given.peer_python or run.peer_environment()
        rows = speed(*common, given.timed_batch, given.timed_steps) if given.what == "speed" else folding(*common)
    for title, row in rows:
        cells = (f"{key} {value:.2f}" if isinstance(value, float) else f"{key} {value}" for key, value in row.items())
        print(f"{given.model}, {title}: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    main()
