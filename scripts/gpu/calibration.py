"""Times `trtamp calibrate` on the GPU and on the CPU, and compares their scales. It needs onnxruntime-gpu."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import trtamp


def calibrate(model, data, output, environment):
    """The calibration, and the seconds of the whole process and of its pass over the data."""
    command = [sys.executable, "-m", "trtamp", "calibrate", model, "--data", data, "-o", output, "--json"]
    start = time.perf_counter()
    done = subprocess.run(command, env=os.environ | environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    seconds = time.perf_counter() - start, json.loads(done.stdout)["seconds"]["observe"]
    return trtamp.Calibration.loads(output.read_text(), output), seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3, help="the best counts")
    given, found = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as folder:
        for environment in ({}, {"CUDA_VISIBLE_DEVICES": ""}):
            runs = [
                calibrate(given.model, given.data, Path(folder, "c.json"), environment) for _ in range(given.rounds)
            ]
            calibration, (whole, observing) = min(runs, key=lambda run: run[1])
            print(f"{calibration.provider}: {whole:.1f} s, of which the pass over the data takes {observing:.1f} s")
            found.append(calibration)
    gpu, cpu = found
    if gpu.provider == cpu.provider:
        sys.exit("ONNX Runtime did not use the GPU. See `trtamp doctor`.")
    ratios = np.abs([gpu.scales[name] / scale - 1 for name, scale in cpu.scales.items()])
    print(f"{np.sum(ratios == 0)} of {len(ratios)} scales are equal, and the rest differ by up to {ratios.max():.2%}")


if __name__ == "__main__":
    main()
