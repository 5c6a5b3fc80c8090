"""Compiles each of ONNX's own operator test cases, checks the result without trtamp, and builds it.

A lone operator is seldom worth its Casts, so each case also runs in FP16 and BF16 with every operator allowed to be
narrow. A result must pass ONNX's full check and give the expected values on ONNX's reference evaluator or on ONNX
Runtime. The exit status is 1 if anything crashed or was wrong. Arguments select cases by parts of their names.
"""

import sys
import traceback
from collections import Counter

import numpy as np
import onnx
from cases import cases, compiled, engine_of, on_all_cores, on_runtime
from onnx.reference import ReferenceEvaluator

import trtamp

RUNS = {"default": ("fp16", False), "FP16, all allowed": ("fp16", True), "BF16, all allowed": ("bf16", True)}
LEAST_DB = {"fp16": 35, "bf16": 20}


def on_reference(model, feed):
    return ReferenceEvaluator(model).run(None, feed)


def on_runtime_widened(model, feed):
    """For BF16, which ONNX Runtime lacks and NumPy sums badly: each Cast to it rounds, and gives FP32 again."""
    model, bf16 = onnx.ModelProto.FromString(model.SerializeToString()), onnx.TensorProto.BFLOAT16
    for index, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type == "Cast" and onnx.helper.get_node_attr_value(node, "to") == bf16:
            name, node.output[0] = node.output[0], f"{node.output[0]}/rounded"
            model.graph.node.insert(
                index + 1, onnx.helper.make_node("Cast", node.output, [name], to=onnx.TensorProto.FLOAT)
            )
    for tensor in (each for each in model.graph.initializer if each.data_type == bf16):
        tensor.CopyFrom(onnx.numpy_helper.from_array(np.float32(onnx.numpy_helper.to_array(tensor)), tensor.name))
    return on_runtime(model, feed)


def matches(expected, actual, least_db):
    if isinstance(expected, list):
        return len(expected) == len(actual) and all(
            matches(*pair, least_db) for pair in zip(expected, actual, strict=True)
        )
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.shape != actual.shape or "float" not in expected.dtype.name:
        return expected.shape == actual.shape and (not expected.size or np.mean(expected == actual) >= 0.99)
    expected, actual = expected.astype(np.float64), actual.astype(np.float64)
    finite = np.isfinite(expected)
    noise = np.sum((expected[finite] - actual[finite]) ** 2)
    same_specials = np.array_equal(expected[~finite], actual[~finite], equal_nan=True)
    return same_specials and noise * 10 ** (least_db / 10) <= np.sum(expected[finite] ** 2) + 1e-12


def is_numeric(value):
    return isinstance(value, np.ndarray) and value.dtype.kind not in "OUS"


def verdict(model, feed, expected, precision, allows):
    def is_close(reference, candidate):
        return matches(list(reference.values()), list(candidate.values()), LEAST_DB[precision] + 3)

    allow = {node.op_type for node in model.graph.node if allows and not node.domain}
    # trtamp does not calibrate on NaN, infinities or nothing at all.
    is_data = all(np.size(each) and np.isfinite(np.float64(each)).all() for each in feed.values() if is_numeric(each))
    data = feed if is_data and all(map(is_numeric, feed.values())) else {}
    options = {"allow": allow, "tolerance": is_close if data else "none", "backend": "rtx"}
    try:
        result = compiled(model, data, precision, engine=False, **options)
        if engine_of(result.model, feed) is None:  # a whole compile lets a refused layer fall back, or says why not
            result = compiled(model, data, precision, **options)
    except trtamp.TrtampError as error:
        return "does not build" if isinstance(error, trtamp.BuildError) else "refused as input", str(error)
    except Exception:
        return "CRASHED", traceback.format_exc(-3)
    try:
        onnx.checker.check_model(result.model, full_check=True)
    except Exception as error:
        return "INVALID", str(error)
    checked = False
    for run in (on_reference, on_runtime, on_runtime_widened):
        try:
            if matches(expected, run(result.model, feed), LEAST_DB[precision]):
                return "builds", ""
            checked |= matches(expected, run(model, feed), LEAST_DB[precision])  # else the runtimes disagree
        except Exception:
            continue
    return "WRONG" if checked else "builds, with no independent runtime", result.summary()


def has_declared_shapes(model, outputs):
    declared = ([dim.dim_value for dim in each.type.tensor_type.shape.dim] for each in model.graph.output)
    pairs = zip(declared, outputs, strict=True)
    return all(list(np.shape(each)) == shape for shape, each in pairs if shape and all(shape))


def examine(case):
    name, model, feed = case
    try:
        expected = on_runtime(model, feed)
    except Exception:
        return name, {}
    if not has_declared_shapes(model, expected):  # ONNX Runtime is wrong, as it is for a dilated pool with SAME padding
        expected = on_reference(model, feed)
    found = {"bare parser": ("builds" if engine_of(model, feed) else "does not build", "")}
    return name, found | {title: verdict(model, feed, expected, *run) for title, run in RUNS.items()}


def main(wanted):
    counts = {}
    for name, found in on_all_cores(examine, cases(wanted)):
        said = set()
        for title, (outcome, detail) in found.items():
            counts.setdefault(title, Counter())[outcome] += 1
            if detail and outcome not in said:
                said.add(outcome)
                print(f"{name} ({title}) {outcome}: {' '.join(detail.split())[:600]}", flush=True)
    for title, count in counts.items():
        print(f"{title}: {count.total()} cases; {dict(count)}")
    return any(outcome.isupper() for count in counts.values() for outcome in count)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
