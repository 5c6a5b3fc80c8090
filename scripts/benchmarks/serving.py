"""Times Engine beside Polygraphy's runners and plain ONNX Runtime, and on a GPU, engines beside each other.

The GPU part prints each target and whether it is met. Its models are those that scripts/benchmark leaves in --work.
"""

import argparse
import math
import os
import statistics
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np
import onnx.parser

import trtamp
from trtamp.numerics import FP32
from trtamp.options import BuildOptions
from trtamp.runtime.gpu import open_gpu
from trtamp.runtime.stream_slot import Port, StreamSlot
from trtamp.runtime.targets import choose_target
from trtamp.serving.io_spec import IoSpec, TensorSpec
from trtamp.serving.timing import time_engine
from trtamp.speed.gpus import estimated_for

ROOT = Path(__file__).resolve().parent.parent.parent
TINY = '<ir_version: 10, opset_import: ["" : 17]> tiny (float[N,32] x) => (float[N,32] y) { y = Relu(x) }'
BATCH, THROUGHPUT_BATCH = 8, 32
OVERHEAD_TARGET, INT8_TARGET, THROUGHPUT_TARGET = 0.5, 1.6, 2.0


def microseconds(contenders, calls, turns=7):
    """For one call of each, the median of several rounds that take turns."""
    rounds = {name: [] for name in contenders}
    for _ in range(turns):
        for name, call in contenders.items():
            start = time.perf_counter()
            for _ in range(calls):
                call()
            rounds[name].append((time.perf_counter() - start) / calls * 1e6)
    return {name: statistics.median(each) for name, each in rounds.items()}


def show(title, figures, unit):
    print(f"{title}: " + "; ".join(f"{name} {value:,.2f} {unit}" for name, value in figures.items()), flush=True)


def verdict(target, met):
    print(f"  {'Met' if met else 'MISSED'}: {target}", flush=True)
    return met


def simulator_overhead(scratch):
    import onnxruntime as ort
    from polygraphy.backend.onnxrt import OnnxrtRunner

    trtamp.compile(onnx.parser.parse_model(TINY), output=scratch / "tiny", precision="fp32", engine=False)
    session = ort.InferenceSession(scratch / "tiny/model.onnx")
    with trtamp.Engine(scratch / "tiny", simulate=True) as engine, OnnxrtRunner(session) as runner:
        feed = engine.example()
        calls = {"Engine": engine.infer, "OnnxrtRunner": runner.infer, "ONNX Runtime": partial(session.run, None)}
        show("One Relu, simulated", microseconds({name: partial(f, feed) for name, f in calls.items()}, 5000), "us")


def simulated_pass(folder, data):
    """From files to saved outputs. The plain loop is faster where it skips rounding, and then gives other answers."""
    import onnxruntime as ort

    def plain():
        ort.set_default_logger_severity(3)
        session, arrays = ort.InferenceSession(folder / "model.onnx"), dict(np.load(data))
        starts = range(0, len(next(iter(arrays.values()))), BATCH)
        found = [session.run(None, {key: each[at : at + BATCH] for key, each in arrays.items()})[0] for at in starts]
        with tempfile.TemporaryFile() as file:
            np.savez(file, np.concatenate(found))

    contenders = {"run": partial(trtamp.run, folder, data=data, simulate=True), "ONNX Runtime loop": plain}
    seconds = {name: took / 1e6 for name, took in microseconds(contenders, calls=1, turns=3).items()}
    show(f"{folder.name} on {data.name}", seconds, "s")


def gpu_overhead(scratch):
    """The kernel is one Relu on 1 KiB, so a call's time is the host's work and CUDA's latency."""
    result = trtamp.compile(onnx.parser.parse_model(TINY), output=scratch / "tiny", precision="fp32")
    if result.manifest.engine.backend == "rtx":
        os.environ["POLYGRAPHY_USE_TENSORRT_RTX"] = "1"
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    with trtamp.Engine(scratch / "tiny") as engine, TrtRunner(EngineFromBytes(result.engine)) as runner:
        feed = engine.example()
        took = microseconds({"Engine": partial(engine.infer, feed), "TrtRunner": partial(runner.infer, feed)}, 2000)
    show(f"One Relu, {engine.runs_on}", took, "us")
    return verdict("at most half of TrtRunner's time", took["Engine"] <= OVERHEAD_TARGET * took["TrtRunner"])


class Copying:
    """Stands where an engine would in a stream slot, and copies its input to its output on the GPU."""

    inputs, outputs = (Port("x", FP32),), (Port("y", FP32),)

    def __init__(self, gpu):
        self.driver = gpu.driver

    def configure(self, profile, shapes, addresses, stream):
        self.source, self.nbytes = addresses[0], math.prod(shapes[0]) * FP32.itemsize
        return shapes

    def bind(self, name, address):
        self.target = address

    def enqueue(self, stream):
        self.driver.cuMemcpyDtoDAsync(self.target, self.source, self.nbytes, stream)
        return {}

    def close(self):
        pass


def transfers(shape):
    """A call's checks and copies, from a host array to a new one. It needs no TensorRT."""
    gpu, x = open_gpu(0), np.random.default_rng(0).random(shape, np.float32)
    contract = IoSpec({"x": TensorSpec(FP32, shape)}, {}, ())
    with gpu:
        slots = {name: StreamSlot(gpu, Copying(gpu), name == "graph") for name in ("graph", "no graph")}
        source, target, stream = gpu.cuda.mem_alloc(x.nbytes), gpu.cuda.mem_alloc(x.nbytes), gpu.cuda.Stream()

        def plain():
            gpu.cuda.memcpy_htod_async(source, x, stream)
            gpu.cuda.memcpy_dtod_async(target, source, x.nbytes, stream)
            gpu.cuda.memcpy_dtoh_async(y := np.empty_like(x), target, stream)
            stream.synchronize()
            return y

        calls = {name: lambda slot=slot: slot.run(contract.accept({"x": x}))[0] for name, slot in slots.items()}
        calls["pycuda alone"] = plain
        if not all(np.array_equal(call(), x) for call in calls.values() for _ in range(5)):
            raise SystemExit("A copy through the GPU differs from its source.")
        show(f"{x.nbytes:,} bytes each way, {gpu.name}", microseconds(calls, min(2000, 2**28 // x.nbytes)), "us")
        for each in slots.values():
            each.close()
        source.free()
        target.free()


def estimated(path, feed, target):
    shapes = {key: each.shape for key, each in feed.items()}
    gpu = estimated_for(BuildOptions(), target)[0].name
    return "{:.2f} to {:.2f} ms".format(
        *trtamp.estimate(path, gpu=gpu, shapes=shapes, backend=target.backend)["latency_ms"]
    )


def end_to_end(stem, scratch):
    """From host arrays to host arrays: raw pixels into Engine, and floats into ModelOpt's engine under TrtRunner."""
    ((name, images),) = np.load(f"{stem}.evaluation.npz").items()
    floats = images[:THROUGHPUT_BATCH]
    batch, channels, *size = floats.shape
    scaling = "mean=0.5,std=0.5" if "vit" in stem.name else "imagenet"
    options = {
        "precision": "int8",
        "raw_input": True,
        "preprocess": scaling,
        "shapes": {name: (batch, *size, channels)},
    }
    trtamp.compile(f"{stem}.onnx", scratch / "raw", data=f"{stem}.calibration.npz", **options)
    theirs = trtamp.build(f"{stem}.modelopt-int8.onnx", shapes={name: floats.shape})
    from polygraphy.backend.trt import EngineFromBytes, TrtRunner

    with trtamp.Engine(scratch / "raw", eager=True) as engine, TrtRunner(EngineFromBytes(theirs.engine)) as runner:
        calls = {"trtamp": partial(engine.infer, engine.example()), "ModelOpt": partial(runner.infer, {name: floats})}
        rates = {tool: batch * 1e6 / each for tool, each in microseconds(calls, 30).items()}
    show(f"{stem.name} in INT8, end to end at batch {batch}", rates, "images/s")
    return verdict("twice ModelOpt's throughput", rates["trtamp"] >= THROUGHPUT_TARGET * rates["ModelOpt"])


def engine_speeds(stem, scratch):
    """Each ONNX file is built in the same way, for one batch size, and timed without transfers."""
    feed = {key: each[:BATCH] for key, each in np.load(f"{stem}.evaluation.npz").items()}
    files = {f"trtamp {each}": Path(f"{stem}.{each}/model.onnx") for each in ("fp16", "int8", "fp8")}
    files |= {f"ModelOpt {each}": Path(f"{stem}.modelopt-{each}.onnx") for each in ("fp16", "int8", "fp8")}
    took, estimates = {}, {}
    for name, path in ((name, path) for name, path in files.items() if path.exists()):
        trtamp.build(path, scratch / "engine", shapes={key: each.shape for key, each in feed.items()})
        with trtamp.Engine(scratch / "engine", contexts=1) as engine:
            took[name] = time_engine(engine, feed, seconds=3, transfers=False).p50_ms
        estimates[name] = estimated(path, feed, choose_target(None, ()))
    show(f"{stem.name}, batch {BATCH}", took, "ms")
    print("  Estimated: " + "; ".join(f"{name} {each}" for name, each in estimates.items()), flush=True)
    met = [
        verdict(f"{ours} no slower than {theirs}", took[ours] <= took[theirs])
        for ours, theirs in ((name, name.replace("trtamp", "ModelOpt")) for name in took if "trtamp" in name)
        if theirs in took
    ]
    if stem.name == "resnet50" and {"trtamp fp16", "trtamp int8"} <= took.keys():
        met.append(verdict("INT8 at least 1.6x FP16", took["trtamp fp16"] >= INT8_TARGET * took["trtamp int8"]))
    return all(met)


def on_gpu(work, scratch):
    try:
        for shape in ((BATCH, 32), (1, 3, 224, 224), (THROUGHPUT_BATCH, 3, 224, 224)):
            transfers(shape)
        met = [gpu_overhead(scratch)]
    except trtamp.MachineError as error:
        print(f"Skipped the engine benchmarks: {error}")
        return True
    stems = [work / each.name.removesuffix(".evaluation.npz") for each in sorted(work.glob("*.evaluation.npz"))]
    if work / "resnet50" not in stems:
        print(f"Skipped ResNet-50{'' if stems else ' and ModelOpt'}: run scripts/benchmark first, to fill {work}.")
    met += [engine_speeds(stem, scratch) for stem in stems]
    classifiers = (each for each in stems if "image" in np.load(f"{each}.evaluation.npz"))
    return all(
        [*met, *(end_to_end(each, scratch) for each in classifiers if Path(f"{each}.modelopt-int8.onnx").exists())]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gpu", action="store_true", help="time engines, not the simulator")
    parser.add_argument("--work", type=Path, default=ROOT / "build/benchmark")
    parser.add_argument("--run", nargs=2, type=Path, action="append", default=[], metavar=("DIR", "DATA.npz"))
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if given.gpu:
            raise SystemExit(not on_gpu(given.work, Path(scratch)))
        simulator_overhead(Path(scratch))
    for folder, data in given.run:
        simulated_pass(folder, data)


if __name__ == "__main__":
    main()
