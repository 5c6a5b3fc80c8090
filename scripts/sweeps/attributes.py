"""Looks for settings that TensorRT ignores: two models with different answers must give different engines.

And an attribute that is left out must give the engine of its default value.

It starts from ONNX's own test cases, and changes one attribute or one input at a time. Each model is built as it stands
and through trtamp. The exit status is 1 if one of trtamp's engines fails. Arguments select cases by name.
"""

import hashlib
import itertools
import os
import re
import sys
import tempfile
from collections import Counter, defaultdict

import numpy as np
import onnx
from cases import cases, compiled, engine_of, make_constant, on_all_cores, on_runtime, schema_of
from onnx import AttributeProto, helper, numpy_helper

import trtamp

_MOST_SEEDS = 12
_COUNTS = re.compile("axis|size|num|group|_dim|ratio|height|width|output_mode|ignore_index|^[kp]$")
"""The names of integer attributes that are not switches."""
_ACTIVATIONS = {"LSTM": ["Sigmoid", "Elu", "Tanh"], "GRU": ["HardSigmoid", "Elu"], "RNN": ["Elu"]}


def other_values(formal, node, shape, seen):
    """For one attribute. `seen` has its values in all of the operator's cases."""
    own = next((helper.get_attribute_value(each) for each in node.attribute if each.name == formal.name), None)
    if formal.type == AttributeProto.INT:
        return [0, 1, 2, 3, *[-1] * ("mode" not in formal.name), *shape[1:2]] if _COUNTS.search(formal.name) else [0, 1]
    if formal.type == AttributeProto.FLOAT:
        return [0.25, 1.5]
    if formal.type == AttributeProto.STRING:
        return sorted(
            {*seen, *(each.encode() for each in re.findall(r"[\"'`(]([A-Za-z_]+)[\"'`)]", formal.description))}
            | ({b"SAME_UPPER", b"SAME_LOWER"} if formal.name == "auto_pad" else set())
        )
    if formal.type == AttributeProto.INTS:
        count = (len(shape) - 2) * (2 if formal.name == "pads" else 1)
        start = own or [int(formal.name != "pads")] * count
        return [[each + (at == index) for at, each in enumerate(start)] for index in {0, len(start) - 1} if start]
    if formal.type == AttributeProto.FLOATS:
        return [[0.25] * 2, [0.5] * 2]
    return [_ACTIVATIONS[node.op_type]] if formal.name == "activations" else []


def with_attribute(model, name, value):
    changed = onnx.ModelProto.FromString(model.SerializeToString())
    node = changed.graph.node[0]
    kept = [each for each in node.attribute if each.name != name]
    del node.attribute[:]
    node.attribute.extend([*kept, *([] if value is None else [helper.make_attribute(name, value)])])
    return changed


def variants(model, feed, seen):
    """Each one's setting, a label and the model."""
    node, schema = model.graph.node[0], schema_of(model)
    shape, given = np.shape(next(iter(feed.values()))), {each.name for each in node.attribute}
    for name, formal in schema.attributes.items():
        # These leave the answer open, or are not allowed together.
        if name in ("seed", "sorted") or (name == "auto_pad" and given & {"pads", "dilations"}):
            continue
        for value in other_values(formal, node, shape, seen[name]):
            yield f"{name}={value}", with_attribute(model, name, value)
    for index, tensor in enumerate(model.graph.initializer):
        values = numpy_helper.to_array(tensor)
        formal = schema.inputs[min(list(node.input).index(tensor.name), len(schema.inputs) - 1)].name
        others = [~values] if values.dtype == bool else [values + 1, values - 1, values * 2]
        for count, other in enumerate(others):
            changed = onnx.ModelProto.FromString(model.SerializeToString())
            changed.graph.initializer[index].CopyFrom(
                numpy_helper.from_array(np.asarray(other, values.dtype), tensor.name)
            )
            yield f"input {formal}, change {count}", changed


def seed_of(model, feed):
    """With its optional inputs constant, so that they are in the engine, and with values that show every change."""
    random, schema = np.random.default_rng(0), schema_of(model)
    for name, value in feed.items():
        if value.dtype.kind == "f" and value.size > 4 and name == model.graph.node[0].input[0]:
            feed[name] = (random.standard_normal(value.shape) * (np.nanstd(value) or 1) + 0.25).astype(value.dtype)
    for formal, name in zip(schema.inputs, model.graph.node[0].input, strict=False):
        if name in feed and len(feed) > 1 and formal.option == onnx.defs.OpSchema.FormalParameterOption.Optional:
            make_constant(model, feed, name)
    for output in model.graph.output:
        output.type.tensor_type.ClearField("shape")
    return model


def differ(first, second):
    return any(
        a.shape != b.shape or not np.allclose(np.float64(a), np.float64(b), 1e-2, 1e-3, equal_nan=True)
        for a, b in zip(first, second, strict=True)
    )


def engines(model, feed):
    try:
        typed = compiled(
            model, feed, "fp16", engine=False, backend="rtx", tolerance="none", allow=[model.graph.node[0].op_type]
        ).model
    except (trtamp.TrtampError, onnx.checker.ValidationError):
        typed = None
    return {"bare parser": engine_of(model, feed), "trtamp": typed and engine_of(typed, feed)}


def examine(own):
    """All the cases of one operator. A setting is tried until some case shows it."""
    seen, shown, count, found = defaultdict(set), set(), Counter(), []
    for each in (each for _, model, _ in own for each in model.graph.node[0].attribute if each.s):
        seen[each.name].add(each.s)
    forms = {}
    for name, model, feed in own:
        node = model.graph.node[0]
        forms.setdefault(
            (tuple(map(bool, node.input)), len(node.output), next(iter(feed.values())).dtype == np.float16),
            (name, model, feed),
        )
    for name, model, feed in list(forms.values())[:_MOST_SEEDS] + own[-2:]:
        model, built, base = seed_of(model, feed), {}, None
        half = next(iter(feed.values())).dtype == np.float16
        for label, variant in itertools.chain([("as it is", model)], variants(model, feed, seen)):
            if (label, half) in shown:
                continue
            try:
                answers = in_a_fork(on_runtime, variant, feed)
            except Exception:
                continue
            if base is None:
                base = answers
            elif differ(base, answers):
                shown.add((label, half))
            else:
                continue
            for builder, engine in engines(variant, feed).items():
                count[builder] += bool(engine)
                other, theirs = built.setdefault((builder, hashlib.sha256(engine or b"").digest()), (label, answers))
                if engine and differ(answers, theirs):
                    found.append((builder, f"{name}: the same engine with {label} and {other}"))
        for key, formal in schema_of(model).attributes.items():
            if formal.default_value.name and ("default", key, half) not in shown and base is not None:
                default = helper.get_attribute_value(formal.default_value)
                stated, omitted = (engines(with_attribute(model, key, each), feed) for each in (default, None))
                shown |= {("default", key, half)} if all(stated.values()) else set()
                for builder in (each for each in stated if stated[each] and omitted[each]):
                    count[builder] += 2
                    # Now and then a larger graph builds into other bytes, so a difference must last.
                    again = (
                        [engines(with_attribute(model, key, each), feed)[builder] for each in (default, None)]
                        for _ in range(3)
                    )
                    if stated[builder] != omitted[builder] and all(first != second for first, second in again):
                        found.append((builder, f"{name}: another engine when {key} is left at its default, {default}"))
    return count, found


def in_a_fork(function, *arguments):
    """ONNX Runtime crashes on some invalid settings."""
    with tempfile.TemporaryDirectory() as folder:
        if not (child := os.fork()):
            try:
                os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
                np.savez(f"{folder}/outputs.npz", *function(*arguments))
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        with np.load(f"{folder}/outputs.npz") as arrays:
            return list(arrays.values())


def main(wanted):
    by_operator, built, faults = defaultdict(list), Counter(), Counter()
    for name, model, feed in cases(wanted):
        node = model.graph.node[0]
        plain = feed and all(
            isinstance(each, np.ndarray) and each.size and each.dtype.kind in "fiub" for each in feed.values()
        )
        if (
            plain
            and len(model.graph.node) == 1
            and not node.domain
            and not node.op_type.startswith(("Random", "Bernoulli", "Cast"))
        ):
            by_operator[node.op_type].append((name, model, feed))
    for count, found in on_all_cores(examine, by_operator.values()):
        built += count
        for builder, text in found:
            faults[builder] += 1
            print(f"{builder}: {text}", flush=True)
    for builder, count in built.items():
        print(f"{builder}: {count} engines, of which {faults[builder]} fail")
    return bool(faults["trtamp"])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
