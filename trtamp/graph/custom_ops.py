"""Operators of which ONNX itself knows nothing."""

from __future__ import annotations

import numpy as np
import onnx

from trtamp.errors import InputError
from trtamp.graph.fp4_ops import FP4_QUANTIZE, spell_out_fp4
from trtamp.graph.importer import read_type
from trtamp.graph.model import Builder, Model
from trtamp.graph.ort_session import CustomOperatorError, Session
from trtamp.graph.plugin_ops import expand_plugin_nodes


def spell_out_erfc(model: Model) -> None:
    """TensorFlow's exporter leaves Erfc in Keras's GELU, though ONNX has no such operator."""
    if not any(node.kind == "Erfc" and node.is_custom for node in model.nodes()):
        return
    builder = Builder(model)
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            if node.kind == "Erfc":
                dtype = node.outputs[0].dtype
                one = builder.constant(f"{node.name}/one", np.ones((), np.float32 if dtype is None else dtype))
                node.op, node.inputs = "Sub", [one, builder.add("Erf", list(node.inputs), f"{node.name}/erf")]
            nodes += [*builder.take(), node]
        graph.nodes = nodes


def examine_custom_operators(model: Model) -> frozenset[str]:
    """Type the outputs of those that it has. Returns those that it lacks."""
    if not any(node.is_custom and node.kind != FP4_QUANTIZE for node in model.nodes()):
        return frozenset()
    made = (each for node in model.graph.nodes if node.is_custom for each in node.outputs)
    untyped = {each.name: each for each in made if each.name and each.dtype is None}
    opaque: frozenset[str] = frozenset()
    while True:  # it names one missing operator at a time
        probe = model.copy()
        expand_plugin_nodes(probe)
        spell_out_fp4(probe)
        lost = probe.downstream_of(opaque)
        custom = (each for node in probe.graph.nodes if node.is_custom or node.bodies for each in node.outputs)
        probe.graph.outputs = [each for each in custom if each.name and each.name not in lost]
        probe.graph.cleanup()
        try:
            found = Session(probe, optimize=False).native.get_outputs() if probe.outputs else []
            break
        except CustomOperatorError as error:
            if error.operators <= opaque:
                return opaque
            opaque |= error.operators
        except InputError:
            return opaque  # running the model will say what is wrong
    for output in (each for each in found if each.name in untyped and each.type.startswith("tensor(")):
        code = onnx.TensorProto.DataType.Value(output.type[len("tensor(") : -1].upper())
        variable = untyped[output.name]
        variable.declared = onnx.helper.make_tensor_value_info(output.name, code, output.shape or None)
        read_type(variable, variable.declared)
    return opaque
