"""Times every command, and its Python function, on a tiny input, a usual one, and ten times that along each axis."""

import argparse
import contextlib
import json
import sys
import tempfile
import time

import run as harness

TOKENS = 16
SIZES = {  # blocks of six nodes, their width, and samples
    "tiny": (1, 32, 32),
    "usual": (50, 384, 256),
    "10x nodes": (500, 128, 256),
    "10x weights": (50, 1216, 256),
    "10x samples": (50, 384, 2560),
}
ON_DATA = {"data": "data.npz"}
COMPILING = {**ON_DATA, "engine": False, "reuse": False}
CASES = {  # the function, its arguments and its keywords; later ones read what earlier ones wrote
    "compile, FP16": ("compile", ["model.onnx"], {"output": "fp16", **COMPILING}),
    "compile, INT8": ("compile", ["model.onnx"], {"output": "int8", "precision": "int8", **COMPILING}),
    "compile, INT4": (
        "compile",
        ["model.onnx"],
        {"output": "int4", "precision": "int4", "tolerance": "none", **COMPILING},
    ),
    "calibrate": ("calibrate", ["model.onnx"], {"output": "calibration.json", **ON_DATA}),
    "convert": ("convert", ["model.onnx"], {"output": "converted.onnx", "batch": 4}),
    "build": ("build", ["int8/model.onnx"], {"output": "built", "backend": "rtx", "gpu": "sm89"}),
    "inspect": ("inspect", ["int8"], {}),
    "estimate": ("estimate", ["int8"], {}),
    "compare": ("compare", ["model.onnx", "int8"], {**ON_DATA, "engine": False}),
    "debug": ("debug", ["model.onnx", "int8"], {**ON_DATA, "engine": False}),
    "run": ("run", ["int8"], {"output": "outputs.npz", "simulate": True, **ON_DATA}),
    "bench": ("bench", ["int8"], {"simulate": True, "batch": 1, "concurrency": 1, "seconds": 0.1}),
    "export-triton": ("export_triton", ["int8"], {"output": "repository", "simulate": True}),
    "finetune": ("finetune", ["model.onnx"], {"output": "tuned", "steps": 8, **ON_DATA, "engine": False}),
}


def generate(size):
    """Residual blocks: LayerNormalization, MatMul, bias, Relu, MatMul, Add."""
    import numpy as np
    import onnx
    from onnx import helper, numpy_helper

    blocks, width, samples = SIZES[size]
    random, nodes, arrays = np.random.default_rng(0), [], {}
    for index in range(blocks):
        x, y = f"x{index}", f"x{index + 1}"
        for name, shape, scale in (("a", (width, width), 1), ("b", (width, width), blocks**-0.5), ("g", (width,), 1)):
            arrays[f"{y}{name}"] = random.standard_normal(shape, np.float32) * np.float32(scale * width**-0.5)
        arrays[f"{y}n"] = np.ones(width, np.float32)
        steps = [("LayerNormalization", "n"), ("MatMul", "a"), ("Add", "g"), ("Relu", ""), ("MatMul", "b")]
        for step, (op, weight) in enumerate(steps):
            inputs = [f"{y}.{step - 1}" if step else x, *([f"{y}{weight}"] if weight else [])]
            nodes.append(helper.make_node(op, inputs, [f"{y}.{step}"]))
        nodes.append(helper.make_node("Add", [x, f"{y}.{step}"], [y]))
    ends = [[helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["N", TOKENS, width])] for name in ("x0", y)]
    graph = helper.make_graph(
        nodes, "blocks", *ends, [numpy_helper.from_array(each, name) for name, each in arrays.items()]
    )
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 19)], ir_version=10), "model.onnx")
    np.savez("data.npz", x0=random.standard_normal((samples, TOKENS, width), np.float32))


def call(case):
    """The function's own time, once its module is imported."""
    import trtamp

    name, arguments, keywords = CASES[case]
    function, start = getattr(trtamp, name), time.perf_counter()
    function(*arguments, **keywords)
    return time.perf_counter() - start


def command_line(case):
    name, arguments, keywords = CASES[case]
    flags = [
        f"--{key}" if value is True else f"--no-{key}" if value is False else f"--{key}={value}"
        for key, value in keywords.items()
    ]
    return ["trtamp", name.replace("_", "-"), *arguments, *flags]


def in_child(function, argument):
    code = f"import json, sys, scaling; print(json.dumps(scaling.{function}(sys.argv[1])))"
    return json.loads(harness.timed(sys.executable, "-c", code, argument)[1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", default=list(SIZES), choices=SIZES)
    parser.add_argument("--skip", nargs="+", default=[], choices=CASES, help="finetune needs the qat extra")
    given = parser.parse_args()
    harness.prepare_children()
    for title, *command in (
        ("import numpy", sys.executable, "-c", "import numpy"),
        ("import trtamp", sys.executable, "-c", "import trtamp"),
        ("trtamp --help", "trtamp", "--help"),
        ("trtamp doctor", "trtamp", "doctor"),
    ):
        print(f"{title}: {min(harness.timed(*command)[0]['seconds'] for _ in range(5)):.3f} s")
    print("| Input | Command | CLI, s | Python, s | Peak GiB |\n|---|---|---|---|---|")
    for size in given.sizes:
        with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
            in_child("generate", size)
            for case in (case for case in CASES if case not in given.skip):
                cost, own = harness.timed(*command_line(case))[0], in_child("call", case)
                print(f"| {size} | {case} | {cost['seconds']:.2f} | {own:.2f} | {cost['GiB']:.2f} |", flush=True)


if __name__ == "__main__":
    main()
