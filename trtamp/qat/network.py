"""An ONNX graph as a torch.nn.Module, with quantizers where its plan has them."""

from __future__ import annotations

import enum
from collections import defaultdict
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs
import torch
from torch import Tensor

from trtamp import numerics
from trtamp.artifacts.plan import Cause
from trtamp.errors import InputError, MachineError, listed, one_line
from trtamp.graph.model import Node
from trtamp.graph.sparsity import gains_from_sparsity, strongest_pairs, summed_axis
from trtamp.graph.weighted_layer import weighted_layers
from trtamp.numerics import FP16, FP32, QUANTIZED
from trtamp.qat.blueprint import Blueprint, Place, parameter_places
from trtamp.qat.fake_quant import Grid, fake_quantize
from trtamp.qat.operators import OPERATORS
from trtamp.qat.operators.arithmetic import as_tensor
from trtamp.qat.quantizers import Quantizer, Weight

Operands = dict[tuple[str, Place], Tensor]
"""What the parameters come to, by role and place: each "constant", "factors" and activation's "scale"."""

_INT32 = Grid(-(2**31), 2**31 - 1)


class State(enum.IntEnum):
    FLOAT = 0
    RECORDING = 1
    TRAINING = 2


class Network(torch.nn.Module):
    """Call it with the model's inputs, in order or by name. It returns the output, or a tuple of them.

    After `eval()` it is the evaluation graph, which shares the weights, changes no record and has no Dropout.
    """

    def __init__(self, blueprint: Blueprint) -> None:
        super().__init__()
        self.blueprint = blueprint
        self.register_buffer("phase", torch.tensor(State.TRAINING if blueprint.config.post_training else State.FLOAT))
        self.weight_at: dict[Place, Weight] = {}
        self.factors_at: dict[Place, Weight] = {}
        self.quantizer_at: dict[Place, Quantizer] = {}
        self.fixed = torch.nn.Module()
        self._fixed_names: dict[str, str] = {}
        self._add_constants()
        self._add_quantizers()
        self.weights = torch.nn.ModuleList(dict.fromkeys([*self.weight_at.values(), *self.factors_at.values()]))
        self.quantizers = torch.nn.ModuleList(dict.fromkeys(self.quantizer_at.values()))
        last_readers = {each.name: node.name for node in blueprint.student.graph.nodes for each in node.inputs}
        self._done_after = defaultdict(list)
        for name, reader in last_readers.items():
            self._done_after[reader].append(name)

    @property
    def state(self) -> State:
        return State(int(self.phase))

    def enter(self, state: State) -> None:
        """`Scheduler` calls this."""
        if state is State.TRAINING and self.state is not state:
            for quantizer in self.quantizers:
                quantizer.freeze()
        self.phase.fill_(state)
        self.zero_grad()  # an optimizer's momentum must not move weights while they are being recorded

    def sparsify(self) -> int:
        """Prune to 2:4 each layer that gains from it, except pinned ones. Returns how many. Zeros stay zero."""
        plan, count = self.blueprint.plan, 0
        for node, layer in weighted_layers(self.blueprint.student).items():
            decision = plan.nodes[node.name]
            if gains_from_sparsity(layer) and (decision.is_quantized or decision.cause is not Cause.PIN):
                weight = self.weight_at[node.name, layer.weight_slot]
                kept = strongest_pairs(weight().numpy(force=True), summed_axis(node, layer.weight_slot))
                weight.mask = as_tensor(kept).to(weight.values.device)
                count += 1
        return count

    def quantized_nodes(self) -> set[str]:
        """Those that are quantized now. A node stays float while any of its inputs has no record."""
        if self.state is not State.TRAINING:
            return set()
        unset = {name for (name, _), quantizer in self.quantizer_at.items() if not quantizer.is_set}
        return {name for name, _ in self.quantizer_at} - unset

    def forward(self, *ordered: Any, **named: Any) -> Tensor | tuple[Tensor, ...]:
        model = self.blueprint.student
        names = [each.name for each in model.inputs]
        feed = dict(zip(names, ordered, strict=False)) | named
        if len(ordered) + len(named) != len(names) or set(feed) != set(names):
            raise InputError(f"The model takes the inputs {listed(names)}. Give each once, in order or by name.")
        recording, learns = self.state is State.RECORDING, torch.is_grad_enabled()
        with torch.set_grad_enabled(learns and not recording):
            outputs = self.run(feed, self.operands(), [each.name for each in model.outputs])
        if learns and recording:  # the caller's backward() must still work
            outputs = [each.detach().requires_grad_(each.is_floating_point()) for each in outputs]
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def latent(self, place: Place) -> Tensor:
        """A constant before it is rounded. It grows with its scale, so that learning a scale moves no integer."""
        quantizer = self.quantizer_at.get(place)
        return self.weight_at[place](1.0 if quantizer is None else quantizer.growth.exp())

    def operands(self, spread: Callable[..., Iterable[Tensor]] = map) -> Operands:
        """The work that does not depend on the inputs, which several `run`s can share. `spread` is a `map`."""
        active, scale_of = self.quantized_nodes(), cache(Quantizer.scale)

        def constant(place: Place) -> Tensor:
            if place[0] not in active or (quantizer := self.quantizer_at.get(place)) is None:
                return self.latent(place)
            return fake_quantize(self.latent(place), scale_of(quantizer).detach(), quantizer.grid)

        found: Operands = {("factors", place): factors() for place, factors in self.factors_at.items()}
        found |= zip((("constant", place) for place in self.weight_at), spread(constant, self.weight_at), strict=True)
        for place, quantizer in self.quantizer_at.items():
            if place[0] in active and place not in self.weight_at:
                found["scale", place] = scale_of(quantizer)
        for name in () if self.blueprint.config.skip_bias else active:
            operands = [self.quantizer_at.get((name, slot)) for slot in (0, 1)]
            if (name, 2) in self.weight_at and all(operands) and self.blueprint.plan.nodes[name].type == "int8":
                step = (scale_of(operands[0]).flatten() * scale_of(operands[1]).flatten()).detach()
                found["constant", (name, 2)] = fake_quantize(found["constant", (name, 2)], step, _INT32)
        return found

    def run(self, feed: Mapping[str, Any], operands: Operands, wanted: Sequence[str]) -> list[Tensor]:
        """The tensors named in `wanted`. Outside the recording state, many threads may call this at once."""
        values = {name: self.placed(each) for name, each in feed.items()}
        records = self.training and self.state is State.RECORDING
        seen: dict[Place, Tensor] = {}
        for node, inputs in self.walk(values, operands, wanted):
            if records:
                seen |= self._extremes(node, inputs)
            values |= run_node(node, inputs, wanted)
        self._record(seen)
        return [values[name] for name in wanted]

    def walk(
        self, values: dict[str, Tensor], operands: Operands, wanted: Container[str] = ()
    ) -> Iterator[tuple[Node, list[Tensor | None]]]:
        """Each node and its inputs. The caller adds its results to `values`, and loses them once they are spent."""
        forms: dict[str, dict[Hashable, Tensor]] = defaultdict(dict)
        for node in self.blueprint.student.graph.nodes:
            yield node, [self._read(node, slot, values, forms, operands) for slot in range(len(node.inputs))]
            for name in self._done_after.get(node.name, ()):
                forms.pop(name, None)
                if name not in wanted:
                    values.pop(name, None)

    def _extremes(self, node: Node, inputs: Sequence[Tensor | None]) -> dict[Place, Tensor]:
        """All that the node's recorders need: a weight whole, and the two ends of an activation."""
        return {
            place: each if place in self.weight_at else torch.stack(each.aminmax())
            for slot, each in enumerate(inputs)
            if (place := (node.name, slot)) in self.quantizer_at and each is not None and each.numel()
        }

    def _record(self, seen: Mapping[Place, Tensor]) -> None:
        shared = defaultdict(list)
        for place, tensor in seen.items():
            if not tensor.isfinite().all():
                raise InputError(
                    f"An input of {place[0]!r} holds NaN or an infinity. Check this batch, and the learning rate."
                )
            shared[self.quantizer_at[place]].append(tensor)
        for quantizer, tensors in shared.items():
            quantizer.recorder.record(*tensors)

    def placed(self, array: Any) -> Tensor:
        tensor = array if isinstance(array, Tensor) else as_tensor(np.asarray(array))
        return tensor.to(self.phase.device, torch.float32 if tensor.is_floating_point() else None)

    def _read(
        self,
        node: Node,
        slot: int,
        values: Mapping[str, Tensor],
        forms: Mapping[str, dict[Hashable, Tensor]],
        operands: Operands,
    ) -> Tensor | None:
        """One input, as the node sees it. Nodes that see it alike share the work, through `forms`."""
        name, place = node.inputs[slot].name, (node.name, slot)
        if ("constant", place) in operands or not name:
            return operands.get(("constant", place))
        if name in self._fixed_names:
            return getattr(self.fixed, self._fixed_names[name])
        x, made = values[name], forms[name]
        dropout = self.blueprint.dropouts.get(place) if self.training else None
        if dropout:
            x = made[dropout] = made[dropout] if dropout in made else torch.nn.functional.dropout(x, dropout[1])
        factors, scale = operands.get(("factors", place)), operands.get(("scale", place))
        key = (dropout, self.factors_at.get(place), None if scale is None else self.quantizer_at[place])
        if key not in made:
            x = x if factors is None else x * factors
            made[key] = x if scale is None else fake_quantize(x, scale, self.quantizer_at[place].grid)
        return made[key]

    def _add_constants(self) -> None:
        blueprint, nodes = self.blueprint, self.blueprint.student.graph.nodes
        trained, masks = parameter_places(nodes), blueprint.masks()
        edited = {*blueprint.edits("values"), *blueprint.edits("correction")}
        tied: dict[Hashable, Weight] = {}
        for node in nodes:
            for slot, each in enumerate(node.inputs):
                if (place := (node.name, slot)) in trained or place in edited:
                    if each.name not in tied:
                        tied[each.name] = Weight(each.values, masks.get(place)).requires_grad_(place in trained)
                    self.weight_at[place] = tied[each.name]
                elif isinstance(each, gs.Constant) and each.name not in self._fixed_names:
                    self._fixed_names[each.name] = f"constant{len(self._fixed_names)}"
                    self.fixed.register_buffer(self._fixed_names[each.name], as_tensor(each.values), persistent=False)
        inputs = {node.name: node.inputs for node in nodes}
        for (name, slot), factors in blueprint.edits("factors").items():
            key = (inputs[name][slot].name, factors.tobytes())
            self.factors_at[name, slot] = tied.setdefault(key, Weight(factors))

    def _add_quantizers(self) -> None:
        blueprint, config, stored = self.blueprint, self.blueprint.config, self.blueprint.edits("scales")
        groups: dict[Hashable, list[tuple[Place, float]]] = {}
        for node in blueprint.student.graph.nodes:
            decision, keys = blueprint.decision(node.name), []
            for planned in decision.quantizers if decision else ():
                assert decision is not None
                place, to, weight = (
                    (node.name, planned.input),
                    QUANTIZED[decision.format_at(planned.input)],
                    node.constant(planned.input),
                )
                if weight is None:
                    keys.append((node.inputs[planned.input].name, self.factors_at.get(place), to))
                    groups.setdefault(keys[-1], []).append((place, float(np.asarray(planned.scale))))
                    continue
                scale = stored.get(place, planned.scale)
                scale = numerics.weight_scales(weight, to, planned.axis, planned.block) if scale is None else scale
                scale = numerics.along(np.asarray(scale), planned.axis, weight.ndim, planned.block)
                quantizer = Quantizer(scale, to, self._holder([place]), config.recorder_weight, config)
                self.quantizer_at[place] = quantizer
                quantizer.growth.requires_grad_(config.learn_scales and not planned.block)
            if node.kind in config.shared_scales:
                joined = list(dict.fromkeys(member for key in keys for member in groups[key]))
                groups |= {key: joined for key, members in groups.items() if members[0] in joined}
        for members in {id(each): each for each in groups.values()}.values():
            places, scales = zip(*members, strict=True)
            to = QUANTIZED[blueprint.plan.nodes[places[0][0]].format_at(places[0][1])]
            quantizer = Quantizer(np.asarray(max(scales)), to, self._holder(places), config.recorder_activation, config)
            self.quantizer_at |= dict.fromkeys(places, quantizer)

    def _holder(self, places: Sequence[Place]) -> np.dtype:
        return FP32 if all(self.blueprint.plan.nodes[name].float_type == "fp32" for name, _ in places) else FP16


def run_node(node: Node, inputs: Sequence[Tensor | None], wanted: Container[str] = ()) -> dict[str, Tensor]:
    try:
        made = OPERATORS[node.op](node, *inputs)
        made = [made] if isinstance(made, Tensor) else made
        if any(each.name and (each.outputs or each.name in wanted) for each in node.outputs[len(made) :]):
            raise NotImplementedError("its optional outputs")
    except NotImplementedError as error:
        raise InputError(
            f"Training has no {node.op} with {one_line(error, 120)}, which the model uses in {node.name!r}. Cut the "
            "graph before that with --outputs, or use compile."
        ) from error
    except (RuntimeError, IndexError, ValueError) as error:
        if is_out_of_memory(error):
            raise MachineError("There is too little memory to train. Use a smaller --batch-size.") from error
        shapes = [list(each.shape) for each in inputs if each is not None]
        raise InputError(
            f"The {node.op} {node.name!r} fails on the shapes {shapes}: {one_line(error, 240)}. Check the inputs."
        ) from error
    return {output.name: each for output, each in zip(node.outputs, made, strict=False)}


def is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error)
