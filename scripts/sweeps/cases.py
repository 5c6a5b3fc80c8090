"""ONNX's own operator test cases, and a quick way to build thousands of small engines."""

import multiprocessing
import os
import signal
import tempfile
import warnings
from pathlib import Path

import trtamp  # isort: skip (before ONNX Runtime starts)
import numpy as np
import onnx
import onnxruntime as ort
import tensorrt_rtx  # noqa: F401 (once, and not in every child)
from onnx.backend.test.case.node import collect_testcases

from trtamp.runtime import builder_process

# The cases feed these at run time. Exporters write them as constants, and most of them set a size.
SETTINGS = {
    *("axes", "axis", "shape", "size", "sizes", "scales", "roi", "pads", "K", "depth", "split", "repeats", "starts"),
    *("ends", "steps", "image_shape", "block_shape", "output_shape", "dft_length", "frame_step", "frame_length"),
    *("training_mode", "ratio"),
}
_LONGEST_BUILD = 120


def on_runtime(model, feed):
    options = ort.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return ort.InferenceSession(model.SerializeToString(), options).run(None, feed)


def schema_of(model):
    node = model.graph.node[0]
    version = next(each.version for each in model.opset_import if each.domain == node.domain)
    return onnx.defs.get_schema(node.op_type, version, node.domain)


def make_constant(model, feed, name):
    model.graph.input.remove(next(each for each in model.graph.input if each.name == name))
    model.graph.initializer.append(onnx.numpy_helper.from_array(feed.pop(name), name))


def cases(wanted):
    """Each one's name, model and inputs. `wanted` are parts of names."""
    warnings.simplefilter("ignore")
    ort.set_default_logger_severity(4)
    for case in collect_testcases(None):
        if "expanded" in case.name or (wanted and not any(part in case.name for part in wanted)):
            continue
        model, feed = case.model, {}
        for each, value in zip(model.graph.input, case.data_sets[0][0], strict=False):
            value = onnx.numpy_helper.to_array(value) if isinstance(value, onnx.TensorProto) else value
            feed[each.name] = np.asarray(value) if isinstance(value, np.generic | int | float) else value
        for formal, name in list(zip(schema_of(model).inputs, model.graph.node[0].input, strict=False))[1:]:
            if name in feed and (formal.name in SETTINGS or formal.name.endswith(("_scale", "_zero_point"))):
                make_constant(model, feed, name)
        yield case.name.removeprefix("test_"), model, feed


def compiled(model, feed, precision, **options):
    # The new first axis says that these arrays are one call's inputs.
    data = [{name: value[None] if isinstance(value, np.ndarray) else value for name, value in feed.items()}]
    return trtamp.compile(model, precision=precision, data=data if feed else None, gpu="sm89", **options)


def engine_of(model, feed):
    """Its bytes, or None. This is trtamp's own builder, in a fork that has TensorRT-RTX loaded already."""
    arrays = {name: each for name, each in feed.items() if isinstance(each, np.ndarray)}
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder, "model.onnx"))
        job = dict.fromkeys(
            ("sparse", "workspace", "version_compatible", "hardware_compatible", "timing_cache", "parses_only")
        )
        job |= {
            "module": "tensorrt_rtx",
            "model": str(path),
            "engine": f"{folder}/engine",
            "capabilities": [89],
            "plugins": [],
        }
        job["profiles"] = [{name: dict.fromkeys(("min", "opt", "max"), each.shape) for name, each in arrays.items()}]
        job["values"] = {name: [each.ravel().tolist()] * 3 for name, each in arrays.items()}
        if not (child := os.fork()):
            try:
                for stream in (1, 2):
                    os.dup2(os.open(os.devnull, os.O_WRONLY), stream)
                signal.alarm(_LONGEST_BUILD)
                builder_process.build(job)
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return engine.read_bytes() if (engine := Path(job["engine"])).exists() else None


def on_all_cores(function, jobs):
    with multiprocessing.get_context("fork").Pool() as pool:
        yield from pool.imap(function, jobs)
