"""Runs a model on ONNX Runtime, which reads the weights where they already are."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any

import numpy as np
import onnx.parser
import onnx_graphsurgeon as gs
import onnxruntime as ort

from trtamp.errors import InputError, MachineError, listed, one_line
from trtamp.graph.edit import is_training
from trtamp.graph.exporter import skeleton
from trtamp.graph.external_data import raw_bytes
from trtamp.graph.model import Builder, Model, Node
from trtamp.graph.op_table import Trait, has
from trtamp.graph.same_padding import with_explicit_padding
from trtamp.numerics import FP32, NARROW
from trtamp.parallel import core_count

LARGE_MODEL = 2**30
"""Past this many bytes of weights in FP32, memory counts for more than speed."""

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
# These fusions would skip a rounding, or mix types.
_LOOK_THROUGH_CASTS = (
    *("LayerNormFusionL1", "LayerNormFusionL2", "SimplifiedLayerNormFusion", "SkipLayerNormFusion", "FastGeluFusion"),
    *("MatmulTransposeFusion", "AttentionFusion", "EmbedLayerNormFusion", "DivMulFusion"),
)
_SKIP_A_RELU = ("ReluQuantRewrite", "ClipQuantRewrite")  # wrongly so before an FP8 quantizer
_SLOW_ON_LARGE_GRAPHS = "CommonSubexpressionElimination"
# The inputs that hold the activation's zero point, the weight, and the weight's zero point.
_INTEGER_PRODUCTS = {
    **dict.fromkeys(("QLinearConv", "QLinearMatMul", "QGemm"), (2, 3, 5)),
    "MatMulInteger": (2, 1, 3),
    "MatMulIntegerToFloat": (4, 1, 5),
    "DynamicQuantizeMatMul": (0, 1, 3),
}
_KNOWN_OPSET = 22
_NEWEST_SAFE_IR = 10  # ONNX Runtime refuses a newer number than it knows, whatever the model holds


class RunError(InputError):
    """The model loads, and fails on these inputs."""


class CustomOperatorError(InputError):
    """ONNX Runtime has no implementation of one of the model's custom operators."""

    operators: frozenset[str] = frozenset()


class Session:
    """Safe to run from `workers` threads at once. One call per core beats one call spread over the cores."""

    def __init__(self, model: Model, batches: int = 1, *, optimize: bool = True, gpu: bool = False) -> None:
        """`batches` is how many calls there will be. Unoptimized, it makes no second copy of any weight."""
        proto, weights = skeleton(_with_exact_integer_sums(_with_private_statistics(with_explicit_padding(model))))
        proto.ir_version = min(proto.ir_version, _NEWEST_SAFE_IR)
        for entry in proto.opset_import:
            # ONNX runs ahead of its runtime. An operator that is new since then still fails by name.
            while not entry.domain and not _knows_opset(entry.version):
                entry.version -= 1
        lean = not optimize or model.fp32_bytes() > LARGE_MODEL
        rounds = any(each.dtype in NARROW for each in model.tensors().values())
        gpu = gpu and cuda_loads()
        in_order = any(has(node, Trait.RANDOM) for node in model.nodes())
        self.workers = 1 if lean or in_order else max(1, min(core_count(), batches, 2 if gpu else batches))
        self._buffers = [raw_bytes(constant.values) for constant in weights.values()]
        options = _options(core_count() // self.workers, lean)
        options.add_external_initializers_from_files_in_memory(
            list(weights), self._buffers, [buffer.nbytes for buffer in self._buffers]
        )
        with _loading(model):
            for library in model.libraries:
                options.register_custom_ops_library(library)
            self.native = ort.InferenceSession(
                proto.SerializeToString(),
                options,
                providers=[(CUDA, {"use_tf32": "0"}), CPU] if gpu else [CPU],
                disabled_optimizers=[*_SKIP_A_RELU, _SLOW_ON_LARGE_GRAPHS, *(_LOOK_THROUGH_CASTS if rounds else ())],
            )
        self.provider: str = self.native.get_providers()[0]

    def run(self, feed: Mapping[str, np.ndarray], outputs: Sequence[str] | None = None) -> list[Any]:
        with _running(feed):
            return self.native.run(outputs, feed)


def _with_private_statistics(source: Model) -> Model:
    """In training mode, ONNX Runtime updates a BatchNormalization's mean and variance in the weights' own memory."""

    def updates(node: Node) -> bool:
        return node.kind == "BatchNormalization" and is_training(node)

    if not any(map(updates, source.nodes())):
        return source
    builder = Builder(model := source.copy())
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            for slot in (3, 4) if updates(node) else ():  # an Identity, or a product with 1, would make no copy
                node.inputs[slot] = builder.add("Neg", [builder.add("Neg", [node.inputs[slot]], "negated")], "private")
            nodes += [*builder.take(), node]
        graph.nodes = nodes
    return model


def _with_exact_integer_sums(source: Model) -> Model:
    """Without VNNI, the uint8-by-int8 kernels saturate. The uint8-by-uint8 ones do not.

    The session entry x64quantprecision is meant for this, but it needs the optimizer and breaks int8-by-int8 nodes.
    """

    def saturates(node: Node) -> bool:
        if node.op not in _INTEGER_PRODUCTS or (node.op == "MatMulIntegerToFloat" and sums_integers_exactly()):
            return False
        own_zero, weight, _ = _INTEGER_PRODUCTS[node.op]
        activation = node.operand(own_zero) or node.inputs[0]
        return bool(node.inputs[weight].dtype == np.int8 and activation.dtype != np.int8)

    def unsigned(tensor: gs.Tensor | None) -> gs.Tensor:
        if tensor is None or isinstance(tensor, gs.Constant):
            values = np.int8(0) if tensor is None else tensor.values
            return builder.constant("unsigned", values.view(np.uint8) ^ np.uint8(128))
        wide = builder.compute("Add", [builder.cast(tensor, builder.variable("signed", FP32)), 128.0], "unsigned")
        return builder.cast(wide, builder.variable("unsigned", np.dtype(np.uint8)))

    if not any(map(saturates, source.nodes())):
        return source
    builder = Builder(model := source.copy())
    for graph in model.graphs():
        nodes = []
        for node in graph.nodes:
            for slot in _INTEGER_PRODUCTS[node.op][1:] if saturates(node) else ():
                node.set_operand(slot, unsigned(node.operand(slot)))
            nodes += [*builder.take(), node]
        graph.nodes = nodes
    return model


@cache
def sums_integers_exactly() -> bool:
    """Whether this processor's uint8-by-int8 kernels add up the largest products without saturating."""
    proto = onnx.parser.parse_model(
        f"""<ir_version: 10, opset_import: ["" : {_KNOWN_OPSET}]>
        g (uint8[32,64] a, int8[64,32] b, int8[1,64,4,8] x, uint8[32,64,1,1] w) => (int32[32,32] y, int32[1,32,4,8] z)
        {{ y = MatMulInteger(a, b)  z = ConvInteger(x, w) }}"""
    )
    session = ort.InferenceSession(proto.SerializeToString(), _options(1, True), [CPU])
    fills = {"a": np.uint8(255), "b": np.int8(-128), "x": np.int8(-128), "w": np.uint8(255)}
    sums = session.run(None, {each.name: np.full(each.shape, fills[each.name]) for each in session.get_inputs()})
    return all((each == 64 * 255 * -128).all() for each in sums)


@cache
def cuda_loads() -> bool:
    """onnxruntime-gpu lists CUDA even where it has no GPU or no CUDA libraries, and then falls back to the CPU."""
    if CUDA not in ort.get_available_providers():
        return False
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):  # it prints its failures
        ort.preload_dlls()  # those of NVIDIA's pip packages, which are on no search path
    with contextlib.suppress(Exception), contextlib.redirect_stdout(io.StringIO()):
        return CUDA in ort.InferenceSession(_identity(_KNOWN_OPSET), _options(1, True), [CUDA, CPU]).get_providers()
    return False


def cuda_problem() -> str | None:
    if CUDA in ort.get_available_providers() and not cuda_loads():
        return (
            "onnxruntime-gpu cannot load CUDA, so calibration runs on the CPU. Run "
            "`pip install 'onnxruntime-gpu[cuda,cudnn]'`, and check the driver."
        )
    return None


def _identity(opset: int) -> bytes:
    text = f'<ir_version: 10, opset_import: ["" : {opset}]> g (float x) => (float y) {{ y = Identity(x) }}'
    return onnx.parser.parse_model(text).SerializeToString()


@cache
def lacks_kernel(op: str, opset: int) -> bool:
    """Whether it has this standard operator only in other opsets, as it has RoiAlign only before 22."""
    schema = onnx.defs.get_schema(op, opset)
    spans = [
        each.version_range for each in _kernels() if each.op_name == op and not each.domain and each.provider == CPU
    ]
    return bool(spans) and not any(
        low == schema.since_version or low < schema.since_version <= high < 2**30 for low, high in spans
    )


@cache
def _kernels() -> list[Any]:
    return ort.capi.onnxruntime_pybind11_state.get_all_opkernel_def()


@cache
def _knows_opset(opset: int) -> bool:
    try:
        return opset <= _KNOWN_OPSET or bool(ort.InferenceSession(_identity(opset), _options(1, True), [CPU]))
    except Exception:
        return False


@contextmanager
def _running(feed: Mapping[str, np.ndarray]) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # ONNX Runtime's errors share no base class
        shapes = ", ".join(f"{name} {list(array.shape)}" for name, array in feed.items())
        if isinstance(error, MemoryError) or "Failed to allocate" in str(error) or "bad_alloc" in str(error):
            raise MachineError(
                f"There is too little memory to run the model on {shapes}. Use smaller inputs."
            ) from error
        raise RunError(
            f"The model fails on the inputs {shapes}: {one_line(error)}. Check the data's shapes and values."
        ) from error


@contextmanager
def _loading(model: Model) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        custom = sorted({node.kind for node in model.nodes() if node.is_custom and node.op in str(error)})
        if custom:
            missing = CustomOperatorError(
                f"ONNX Runtime cannot run the custom operator {listed(custom)}: {one_line(error)}. Give its library "
                "with --ort-library."
            )
            missing.operators = frozenset(custom)
            raise missing from error
        raise InputError(
            f"ONNX Runtime cannot load the model: {one_line(error)}. Export the model again, or cut the graph "
            "before that node with --outputs."
        ) from error


def _options(threads: int, lean: bool) -> ort.SessionOptions:
    options = ort.SessionOptions()
    options.log_severity_level = 4
    options.intra_op_num_threads = threads
    # In the graph's own order, a tensor is measured or widened right where it is needed and then freed.
    options.execution_order = ort.ExecutionOrder.PRIORITY_BASED
    # Buffers are otherwise shared by the names of their dimensions, which exporters get wrong.
    options.enable_mem_reuse = False
    options.enable_mem_pattern = False
    if lean:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    for key, value in {
        "session.use_external_initializer_file_buffers_directly": True,
        "session.disable_quant_qdq": True,  # fused integer kernels round differently from TensorRT
        "session.intra_op.allow_spinning": False,
        "session.disable_prepacking": lean,
    }.items():
        options.add_session_config_entry(key, str(int(value)))
    return options
