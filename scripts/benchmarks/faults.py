"""Plants one fault at a time in a typed model, and counts how often `trtamp debug` ranks its layer first."""

import argparse
import time

import numpy as np
import onnx
from onnx import numpy_helper

import trtamp

LAYERS = ("Conv", "Gemm", "MatMul")


class Graph:
    def __init__(self, path):
        self.proto = onnx.load(path)
        self.makers = {name: node for node in self.proto.graph.node for name in node.output}
        self.stored = {tensor.name: tensor for tensor in self.proto.graph.initializer}

    def chain(self, name):
        """The quantizers and Casts through which a layer reads a tensor, and what they start from."""
        nodes = []
        while name in self.makers and self.makers[name].op_type in ("DequantizeLinear", "QuantizeLinear", "Cast"):
            nodes.append(self.makers[name])
            name = nodes[-1].input[0]
        return [node for node in nodes if node.op_type != "Cast"], name

    def change(self, name, edit):
        values = numpy_helper.to_array(self.stored[name])
        with np.errstate(over="ignore"):
            self.stored[name].CopyFrom(numpy_helper.from_array(np.asarray(edit(values)).astype(values.dtype), name))

    def scale(self, nodes, factor):
        for name in {node.input[1] for node in nodes}:
            self.change(name, lambda values: values.astype(np.float64) * factor)

    def layers(self):
        found = (node for node in self.proto.graph.node if node.op_type in LAYERS)
        return [node for node in found if self.chain(node.input[1])[1] in self.stored]


def input_scale(factor):
    def plant(graph, layer, random):
        if quantizers := graph.chain(layer.input[0])[0]:
            graph.scale(quantizers, factor)
            # Every reader of that quantizer is as right an answer.
            return {
                node.name
                for node in graph.proto.graph.node
                for name in node.input
                if quantizers[-1] in graph.chain(name)[0]
            }

    return plant


def weight_scale(graph, layer, random):
    if quantizers := graph.chain(layer.input[1])[0]:
        graph.scale(quantizers[:1], 50)
        return {layer.name}


def overflow(graph, layer, random):
    quantizers, weight = graph.chain(layer.input[1])
    if quantizers:
        graph.scale(quantizers[:1], 1e5)
    else:
        graph.change(weight, lambda values: values.astype(np.float64) * 1e5)
    return {layer.name}


def wrong_axis(graph, layer, random):
    axes = [each for node in graph.chain(layer.input[1])[0] for each in node.attribute if each.name == "axis"]
    for axis in axes:
        axis.i = 1 - axis.i
    return {layer.name} if axes else None


def corrupted_weight(graph, layer, random):
    """A quarter of the values are shuffled."""

    def shuffle(values):
        flat, chosen = values.flatten(), random.random(values.size) < 0.25
        flat[chosen] = random.permutation(flat[chosen])
        return flat.reshape(values.shape)

    graph.change(graph.chain(layer.input[1])[1], shuffle)
    return {layer.name}


FAULTS = {
    "input scale x50": input_scale(50),
    "input scale /50": input_scale(1 / 50),
    "weight scale x50": weight_scale,
    "overflow": overflow,
    "wrong weight axis": wrong_axis,
    "corrupted weight": corrupted_weight,
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("source", "candidate", "data"):
        parser.add_argument(name)
    parser.add_argument("--rounds", type=int, default=2, help="how often to plant each kind of fault")
    parser.add_argument("--seed", type=int, default=0)
    given = parser.parse_args()
    random, places = np.random.default_rng(given.seed), []
    for title, plant in list(FAULTS.items()) * given.rounds:
        graph = Graph(given.candidate)
        layers = graph.layers()
        right = next(filter(None, (plant(graph, layers[i], random) for i in random.permutation(len(layers)))), None)
        if right is None:
            continue
        start = time.perf_counter()
        found = trtamp.debug(given.source, graph.proto, given.data, samples=8, cure=False).suspects
        places.append(next((place for place, each in enumerate(found, 1) if each.node in right), np.inf))
        first = f"{found[0].node}: {found[0].cause}"
        print(
            f"{title} in {min(right)}: ranked {places[-1]} in {time.perf_counter() - start:.1f} s; first is {first}",
            flush=True,
        )
    ranks = np.array(places)
    print(f"{len(ranks)} faults: {np.sum(ranks == 1)} ranked first, {np.sum(ranks <= 3)} in the first three")


if __name__ == "__main__":
    main()
