"""Runs every GPU test and benchmark that this machine allows, goes on past what fails, and ends with one table."""

import argparse
import functools
import importlib.util
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
PYTHON = sys.executable
SANITIZER = ["compute-sanitizer", "--error-exitcode", "1", "--target-processes", "application-only"]
PYTEST = [PYTHON, "-m", "pytest", "-q", "-m", "gpu"]
ENGINES = ("a GPU", "trtamp's dependencies", "pycuda", "cuda-bindings", "a TensorRT for this GPU")
EXPORTED = "mobilenetv3 from scripts/benchmark"


class Part(NamedTuple):
    name: str
    needs: tuple[str, ...]
    command: list[str]
    seconds: int = 1800


def parts(arguments):
    parser = argparse.ArgumentParser(prog="scripts/gpu_check", description=__doc__)
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmark", help="scripts/benchmark's models")
    work = parser.parse_args(arguments).work.resolve()
    stem = work / "mobilenetv3"
    CHECKS[EXPORTED] = Path(f"{stem}.onnx").exists
    tests = ("a GPU", "trtamp's dependencies", "pytest")
    questions = [
        Part(each, ENGINES, [PYTHON, "scripts/gpu/probes.py", each], 120)
        for each in ("epilogues", "accumulators", "estimates")
    ]
    kernels = [*PYTEST, "tests/plugins/test_kernels.py", "-k", "not two_to_the_31"]
    # Some of these tests make CUDA calls fail on purpose.
    streams = [
        "--report-api-errors",
        "no",
        *PYTEST,
        "tests/runtime/test_stream_slot.py",
        "-k",
        "not 32_threads and not memory_back and not other_libraries",
    ]
    return [
        Part("smoke run", ENGINES, [PYTHON, "scripts/gpu/probes.py", "smoke"], 120),
        *questions,
        Part("GPU tests", tests, PYTEST),
        Part("serving benchmark", ENGINES[:4], [PYTHON, "scripts/benchmarks/serving.py", "--gpu", "--work", work]),
        Part("sanitizer: streams", (*tests, *ENGINES[2:4], "compute-sanitizer"), [*SANITIZER, *streams]),
        *(
            Part(f"sanitizer: {tool}", (*tests, "nvcc", "compute-sanitizer"), [*SANITIZER, "--tool", tool, *kernels])
            for tool in ("memcheck", "racecheck", "synccheck")
        ),
        Part(
            "kernel benchmark",
            (*tests[:2], "nvcc", "PyTorch with CUDA"),
            [PYTHON, "scripts/benchmarks/plugin_kernels.py"],
        ),
        Part(
            "calibration benchmark",
            (*tests[:2], "onnxruntime-gpu", EXPORTED),
            [PYTHON, "scripts/gpu/calibration.py", f"{stem}.onnx", f"{stem}.calibration.npz"],
        ),
        Part(
            "training benchmark",
            (*tests[:2], "PyTorch with CUDA", "ModelOpt and timm", EXPORTED),
            [PYTHON, "scripts/benchmarks/training.py", "speed", stem.name, "--work", work, "--peer-python", PYTHON],
        ),
    ]


def holds(code):
    return not subprocess.run([PYTHON, "-c", code], capture_output=True, cwd=ROOT).returncode


CHECKS = {
    "a GPU": lambda: holds("from trtamp.runtime.builder_process import find_gpu; assert find_gpu()"),
    "trtamp's dependencies": lambda: holds("import trtamp; trtamp.compile"),
    "pycuda": lambda: holds("import pycuda.driver"),
    "cuda-bindings": lambda: holds("import cuda.bindings.driver"),
    "a TensorRT for this GPU": lambda: holds(
        "import trtamp.runtime.targets as t; assert t.choose_target(None, ()).runs_here"
    ),
    "pytest": lambda: all(map(importlib.util.find_spec, ("pytest", "hypothesis"))),
    "nvcc": lambda: holds("from trtamp.runtime.plugin_library import find_nvcc; assert find_nvcc()"),
    "compute-sanitizer": lambda: shutil.which("compute-sanitizer"),
    "onnxruntime-gpu": lambda: holds("from trtamp.graph.ort_session import cuda_loads; assert cuda_loads()"),
    "ModelOpt and timm": lambda: all(map(importlib.util.find_spec, ("modelopt", "timm"))),
    "PyTorch with CUDA": lambda: holds("import torch; assert torch.cuda.is_available()"),
}


def run(part):
    """Its result, and the last line that it printed."""
    print(f"== {part.name}", flush=True)
    try:
        done = subprocess.run(
            part.command,
            cwd=ROOT,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            timeout=part.seconds,
        )
    except subprocess.TimeoutExpired:
        return "FAILED", f"it took over {part.seconds} s"
    print(done.stdout, flush=True)
    return "FAILED" if done.returncode else "passed", done.stdout.strip().rpartition("\n")[2][:200]


def main(wanted):
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    present, rows = functools.cache(lambda need: bool(CHECKS[need]())), []
    for part in wanted:
        start, missing = time.perf_counter(), next((each for each in part.needs if not present(each)), None)
        result, said = ("skipped", f"it needs {missing}") if missing else run(part)
        rows.append((part.name, result, time.perf_counter() - start, said))
    print("| Part | Result | Seconds | Says |\n|---|---|---|---|")
    for name, result, seconds, said in rows:
        print(f"| {name} | {result} | {seconds:.0f} | {said} |")
    return any(result == "FAILED" for _, result, _, _ in rows)


if __name__ == "__main__":
    sys.exit(main(parts(sys.argv[1:])))
