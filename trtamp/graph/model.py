"""The in-memory model, and the small edits that every stage shares.

Every stage may rely on these: nodes are in topological order; node and tensor names are unique across all
subgraphs; weights are `gs.Constant`s over NumPy arrays that nobody writes to; and each output of a subgraph is
made by a node of that subgraph.
"""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import numpy as np
import onnx
import onnx_graphsurgeon as gs

KEEP_MARK = "trtamp.keep"
"""The key in a node's `metadata_props` whose value pins the node's type."""
ROUNDING_MARK = "trtamp.rounds"
"""Marks a Round that is part of a spelled-out quantizer."""


class Variable(gs.Variable):
    """`dtype` is None where it is unknown or the value is no tensor."""

    declared: onnx.ValueInfoProto | None = None
    """What the source said of it, for the parts that graphsurgeon drops: doc strings and non-tensor types."""


class Node(gs.Node):
    doc_string = ""
    metadata: tuple[tuple[str, str], ...] = ()
    sources: tuple[str, ...] = ()
    """Names of other source nodes that this one stands for: those folded into it, or the call it came from."""
    origin = ""
    """The operator that it is part of an equivalent for."""

    # graphsurgeon compares nodes field by field, which makes every rewiring slow.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    @property
    def kind(self) -> str:
        """The operator's name, qualified unless it is a standard one."""
        return f"{self.domain}.{self.op}" if self.domain else self.op

    @property
    def operators(self) -> set[str]:
        """The names by which a user may refer to its operator, or to the one that it helps to replace."""
        return {self.op, self.kind, self.origin, self.origin.rpartition(".")[2]} - {""}

    @property
    def is_custom(self) -> bool:
        """TensorRT's plugins are often written in the standard domain."""
        return bool(self.domain) or not _is_standard(self.op)

    @property
    def reads_only_shape(self) -> bool:
        return self.kind in ("Shape", "Size")

    @property
    def bodies(self) -> list[gs.Graph]:
        return [value for value in self.attrs.values() if isinstance(value, gs.Graph)]

    def operand(self, slot: int) -> gs.Tensor | None:
        return self.inputs[slot] if slot < len(self.inputs) and self.inputs[slot].name else None

    def constant(self, slot: int) -> np.ndarray | None:
        operand = self.operand(slot)
        return operand.values if isinstance(operand, gs.Constant) else None

    def set_operand(self, slot: int, tensor: gs.Tensor) -> None:
        self.inputs.extend([Variable("") for _ in range(slot + 1 - len(self.inputs))])
        self.inputs[slot] = tensor

    def inherit(self, other: Node) -> None:
        """Stand for `other` too, so that its marks and the pins on its name apply here."""
        names = (*other.sources, other.name) if other.origin else (other.name, *other.sources)  # the user's node first
        self.sources += tuple(name for name in names if name != self.name)
        self.metadata = tuple((dict(other.metadata) | dict(self.metadata)).items())
        self.doc_string, self.origin = self.doc_string or other.doc_string, self.origin or other.origin


class Names:
    """Hands out names that nothing else has."""

    def __init__(self, taken: Iterable[str] = ()) -> None:
        self._taken = set(taken)
        self._suffixes: dict[str, int] = {}

    def fresh(self, wanted: str) -> str:
        name = wanted
        while name in self._taken:
            self._suffixes[wanted] = self._suffixes.get(wanted, 0) + 1
            name = f"{wanted}_{self._suffixes[wanted]}"
        self._taken.add(name)
        return name


@dataclass(frozen=True, eq=False)
class Model:
    graph: gs.Graph
    header: onnx.ModelProto
    """Everything but the graph's contents: opsets, metadata, doc strings."""
    digest: str = ""
    """SHA-256 of the source and its external data."""
    libraries: tuple[str, ...] = ()
    """ONNX Runtime libraries with its custom operators."""
    opaque: frozenset[str] = frozenset()
    """Custom operators that ONNX Runtime does not have, such as TensorRT plugins."""

    @property
    def opset(self) -> int:
        return next((entry.version for entry in self.header.opset_import if not entry.domain), 0)

    @property
    def inputs(self) -> list[Variable]:
        return self.graph.inputs

    @property
    def outputs(self) -> list[Variable]:
        return self.graph.outputs

    @property
    def metadata(self) -> dict[str, str]:
        return {entry.key: entry.value for entry in self.header.metadata_props}

    def set_metadata(self, key: str, value: str) -> None:
        onnx.helper.set_model_props(self.header, self.metadata | {key: value})

    def graphs(self) -> list[gs.Graph]:
        return [self.graph, *(body for node in self.nodes() for body in node.bodies)]

    def nodes(self) -> list[Node]:
        return list(walk(self.graph))

    def tensors(self) -> dict[str, gs.Tensor]:
        found = [tensor for graph in self.graphs() for tensor in graph.inputs]
        found += [tensor for node in self.nodes() for side in (node.inputs, node.outputs) for tensor in side]
        return {tensor.name: tensor for tensor in found if tensor.name}

    def constants(self) -> list[gs.Constant]:
        return [tensor for tensor in self.tensors().values() if isinstance(tensor, gs.Constant)]

    def weight_bytes(self) -> int:
        return sum(constant.values.nbytes for constant in self.constants())

    def fp32_bytes(self) -> int:
        """What the weights would take if all were FP32."""
        return 4 * sum(constant.values.size for constant in self.constants())

    def exported(self) -> set[str]:
        """Names of the tensors that leave the graph or a subgraph."""
        return {tensor.name for graph in self.graphs() for tensor in graph.outputs}

    def downstream_of(self, kinds: Container[str], stops: Container[str] = ()) -> set[str]:
        """Names of the tensors that depend on a node of one of these kinds.

        Of a node in `stops`, only the first input counts.
        """
        names: set[str] = set()
        for node in self.nodes():
            inner = (each for body in node.bodies for each in body.outputs)
            read = node.inputs[:1] if node.kind in stops else (*node.inputs, *inner)
            if node.kind in kinds or any(each.name in names for each in read):
                names.update(each.name for each in node.outputs if each.name)
        return names

    def become(self, other: Model) -> None:
        """Take another model's graph and header, for an edit that cannot be made in place."""
        graph = other.graph
        self.graph.nodes, self.graph.inputs, self.graph.outputs = graph.nodes, graph.inputs, graph.outputs
        self.header.CopyFrom(other.header)

    def copy(self) -> Model:
        """A model to edit freely. It shares this one's arrays."""
        header = onnx.ModelProto()
        header.CopyFrom(self.header)
        return replace(self, graph=_copy_graph(self.graph, {}), header=header)


class Builder:
    """Makes uniquely named nodes and tensors for a model. The caller puts `take()` where the nodes belong."""

    def __init__(self, model: Model) -> None:
        self.tensor_names = Names(model.tensors())
        self.node_names = Names(node.name for node in model.nodes())
        self._made: list[Node] = []

    def constant(self, name: str, values: Any) -> gs.Constant:
        return gs.Constant(self.tensor_names.fresh(name), np.asarray(values))

    def variable(self, name: str, dtype: np.dtype | None = None, shape: Any = None) -> Variable:
        return Variable(self.tensor_names.fresh(name), dtype, shape)

    def add(self, op: str, inputs: Sequence[gs.Tensor], output: Variable | str, **attrs: Any) -> Variable:
        tensor = self.variable(output) if isinstance(output, str) else output
        self._made.append(Node(op, self.node_names.fresh(f"{tensor.name}/{op}"), attrs, list(inputs), [tensor]))
        return tensor

    def cast(self, tensor: gs.Tensor, output: Variable) -> Variable:
        return self.add("Cast", [tensor], output, to=onnx.helper.np_dtype_to_tensor_dtype(output.dtype))

    def compute(self, op: str, inputs: Iterable[gs.Tensor | float], stem: str, **attrs: Any) -> Variable:
        """A node with an FP32 result. Plain numbers become constants."""
        tensors = [
            each if isinstance(each, gs.Tensor) else self.constant(f"{stem}/number", np.float32(each))
            for each in inputs
        ]
        return self.add(op, tensors, self.variable(f"{stem}/{op}", np.dtype(np.float32)), **attrs)

    def pad_as_conv(self, tensor: gs.Tensor, pads: Sequence[int]) -> Variable:
        """The zeros that a Conv with these `pads` would put around its input."""
        half = len(pads) // 2
        edges = self.constant("pads", np.array([0, 0, *pads[:half], 0, 0, *pads[half:]]))
        return self.add("Pad", [tensor, edges], self.variable(f"{tensor.name}/padded", tensor.dtype))

    def int8_parameters(self, stem: str, scale: Any) -> tuple[gs.Constant, gs.Constant]:
        return self.constant(f"{stem}/scale", scale), self.constant(
            f"{stem}/zero_point", np.zeros(np.shape(scale), np.int8)
        )

    def take(self, exact: bool = False) -> list[Node]:
        """With `exact`, the nodes are marked so that no plan narrows them."""
        made, self._made = self._made, []
        for node in made if exact else ():
            node.metadata += ((KEEP_MARK, "fp32"),)
        return made


@cache
def _is_standard(op: str) -> bool:
    return onnx.defs.has(op)


def walk(graph: gs.Graph) -> Iterator[Node]:
    """Every node in topological order. A control-flow node comes after the nodes of its bodies."""
    for node in graph.nodes:
        for body in node.bodies:
            yield from walk(body)
        yield node


def producer(tensor: gs.Tensor) -> Node | None:
    return tensor.inputs[0] if tensor.inputs else None


def data_readers(tensor: gs.Tensor) -> list[Node]:
    """The nodes that read its values, each once."""
    return [each for each in dict.fromkeys(tensor.outputs) if not each.reads_only_shape]


def only_reader(tensor: gs.Tensor) -> Node | None:
    readers = data_readers(tensor)
    return readers[0] if len(readers) == 1 else None


def redirect(old: gs.Tensor, new: gs.Tensor) -> None:
    """Make every reader of `old` read `new`."""
    for reader in list(old.outputs):
        for slot, operand in enumerate(reader.inputs):
            if operand is old:
                reader.inputs[slot] = new


def _copy_graph(graph: gs.Graph, copies: dict[int, gs.Tensor]) -> gs.Graph:
    def twin(tensor: gs.Tensor) -> gs.Tensor:
        if id(tensor) not in copies:
            if isinstance(tensor, gs.Constant):
                copies[id(tensor)] = gs.Constant(tensor.name, tensor.values)
            else:
                copies[id(tensor)] = Variable(tensor.name, tensor.dtype, tensor.shape)
                copies[id(tensor)].declared = tensor.declared
        return copies[id(tensor)]

    nodes = []
    for node in graph.nodes:
        attrs = {
            key: _copy_graph(value, copies) if isinstance(value, gs.Graph) else value
            for key, value in node.attrs.items()
        }
        inputs, outputs = list(map(twin, node.inputs)), list(map(twin, node.outputs))
        nodes.append(Node(node.op, node.name, attrs, inputs, outputs, node.domain))
        nodes[-1].inherit(node)
    return gs.Graph(nodes, list(map(twin, graph.inputs)), list(map(twin, graph.outputs)), graph.name, graph.doc_string)
