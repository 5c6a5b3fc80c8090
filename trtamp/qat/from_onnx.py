"""From an ONNX model to a network. The planner places the quantizers; a `Config` can only take some away."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from typing import Any

import onnx_graphsurgeon as gs

from trtamp import conversions
from trtamp.artifacts.plan import Cause, Plan
from trtamp.compiler.driver import compile_model
from trtamp.conversions.driver import convert_model
from trtamp.errors import InputError
from trtamp.files import Scratch
from trtamp.graph.edit import is_left_in_training, is_training
from trtamp.graph.load import ModelSource, load_model
from trtamp.graph.model import Model, Node, producer
from trtamp.graph.subgraph import cut_at
from trtamp.graph.weighted_layer import as_layer
from trtamp.numerics import CALIBRATED
from trtamp.options import CompileOptions, ConvertOptions
from trtamp.passes.context import Context
from trtamp.passes.standard import prepare_graph
from trtamp.progress import Progress
from trtamp.qat.blueprint import Blueprint, Place, require_trainable
from trtamp.qat.config import Config
from trtamp.qat.network import Network

_SET_BY_THE_CONFIG = {"precision": "dtype", "placement": "placement", "granularity": "channel_wise"}


def prepare(model: ModelSource, config: Config | None = None, **options: Any) -> Network:
    """`options` are those of `compile`, and need `data`: the planner chooses the float layers' types from it."""
    config, source, scratch = config or Config(), load_model(model), None
    if option := next((name for name in options if name in _SET_BY_THE_CONFIG), None):
        raise InputError(f"In training, {option} is set by Config({_SET_BY_THE_CONFIG[option]}=...). Give it there.")
    dropouts, passes = _dropouts(source), []
    passes += [conversions.to_test_mode()] * any(map(is_left_in_training, source.nodes()))
    if any(node.kind == "BatchNormalization" for node in source.nodes()):
        passes += [conversions.fold_bn()] * (config.bn_folding and not config.post_training)
        passes += [conversions.self_fold_bn()] * config.bn_self_folding
    passes += [conversions.channels_last()] * config.channel_last
    if passes:
        scratch = Scratch()
        model = convert_model(model, passes, ConvertOptions(), Progress()).save(scratch.path / "model.onnx")
        source = load_model(model)
    if not config.bn_folding and any(
        node.kind == "BatchNormalization" and not is_training(node) for node in source.nodes()
    ):
        pins = options.get("keep_op", ())
        pins = (
            [pins] if isinstance(pins, str) else [f"{op}={pins[op]}" for op in pins] if isinstance(pins, dict) else pins
        )
        options["keep_op"] = ["BatchNormalization", *pins]
    check_source(source, options.get("outputs", ()))
    settings: dict[str, Any] = {"tolerance": "none", "engine": False, "placement": config.placement}
    settings |= {"precision": config.dtype, "granularity": "channel" if config.channel_wise else "tensor"}
    if not config.post_training and config.dtype in CALIBRATED:
        settings["calibrator"] = "max"  # the recorders choose the scales, so refining them would be wasted
    progress = Progress.of(options.pop("progress", False))
    start = compile_model(model, CompileOptions.of(settings | options), progress).unless_failed()
    assert start.plan is not None
    graph = planned_model(source, start.plan)
    plan = _chosen(start.plan, graph, config)
    return Network(Blueprint(model, graph, plan, config, start.calibration, dropouts, scratch))


def check_source(source: Model, outputs: Collection[str]) -> None:
    """Cuts it at `outputs`, and names what cannot be trained before any data is read."""
    if outputs:
        cut_at(source, [outputs] if isinstance(outputs, str) else list(outputs))
    require_trainable(prepare_graph(source, Context(["fp32"]))[0] if not _surely_trainable(source) else source)


def planned_model(source: Model, plan: Plan) -> Model:
    """The graph that a replay of the plan starts from."""
    model = prepare_graph(source, Context.replaying(plan))[0]
    require_trainable(model)
    for node in model.graph.nodes:
        decision = plan.nodes.get(node.name)
        for each in decision.quantizers if decision and decision.is_quantized else ():
            if each.scale is None and node.constant(each.input) is None:
                raise InputError("Scales that are measured at run time cannot be trained. Drop --calibrator dynamic.")
    return model


def _surely_trainable(source: Model) -> bool:
    """Cleaning up may yet fold or replace an operator that training lacks."""
    try:
        require_trainable(source)
    except InputError:
        return False
    return True


def _dropouts(source: Model) -> dict[Place, tuple[str, float]]:
    found = {}
    for node in (each for each in source.graph.nodes if each.kind == "Dropout" and is_left_in_training(each)):
        ratio = node.constant(1)
        for reader in node.outputs[0].outputs:
            for slot in (slot for slot, each in enumerate(reader.inputs) if each is node.outputs[0]):
                found[reader.name, slot] = (node.name, 0.5 if ratio is None else float(ratio))
    return found


def _chosen(plan: Plan, model: Model, config: Config) -> Plan:
    """The plan without the quantizers that the config does not ask for."""
    nodes = model.graph.nodes
    skipped = _outermost(nodes, config.skip_inputs_layers, True) | _outermost(
        nodes[::-1], config.skip_outputs_layers, False
    )

    def is_recorded(node: Node | None) -> bool:
        if node is None or node in skipped:
            return False
        return node.kind in config.record_layers if config.record_layers else node.kind != "BatchNormalization"

    decisions = dict(plan.nodes)
    for node in (each for each in nodes if each.name in decisions and not is_recorded(each)):
        decision = decisions[node.name]
        # A layer is quantized whole or not at all. Any other reader can take one input through a quantizer.
        passes_on = config.recorder_position == "BOTH" and not as_layer(node)
        kept = tuple(
            each for each in decision.quantizers if passes_on and is_recorded(producer(node.inputs[each.input]))
        )
        if decision.is_quantized and kept:
            decisions[node.name] = decision.replace(quantizers=kept)
        elif decision.is_quantized:
            decisions[node.name] = decision.replace(
                type=decision.float_type, cause=Cause.TRAINING, reason="left float by the training config"
            )
    return plan.replace(nodes=decisions)


def _outermost(nodes: Iterable[Node], kinds: Collection[str], from_inputs: bool) -> set[Node]:
    """Nodes of these kinds with none of them between them and the inputs, or the outputs. `nodes` starts there."""
    behind: set[Node] = set()
    found = set()
    for node in nodes:
        tensors: list[gs.Tensor] = node.inputs if from_inputs else node.outputs
        covered = any(other in behind for each in tensors for other in (each.inputs if from_inputs else each.outputs))
        if covered or node.kind in kinds:
            behind.add(node)
        if node.kind in kinds and not covered:
            found.add(node)
    return found
